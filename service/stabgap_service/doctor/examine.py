"""Running every check, even if one breaks or hangs."""

import threading
from collections.abc import Iterator

from stabgap.errors import StabgapError
from stabgap_service.doctor import compute, software, storage
from stabgap_service.doctor.findings import Check, Finding
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings, load_settings
from stabgap_workers.text import storable

CHECKS: dict[str, Check] = {
    "CPUs": compute.cpus,
    "memory": compute.memory,
    "disk": storage.disks,
    "database": storage.database,
    "artifacts": storage.artifacts,
    "Ray": software.ray,
    "compiler": software.compiler,
    "torch": software.torch,
    "GPUs": compute.gpus,
    "plug-ins": software.plugins,
}
_SPARE_SECONDS = 30
"""A check may take this much longer than plug-ins may, whose own deadline names the culprit."""


def examine() -> Iterator[tuple[str, Finding]]:
    """Each finding with its topic, as soon as it is known."""
    try:
        settings = load_settings()
    except SetupError as error:
        yield from (("settings", Finding("stop", line)) for line in str(error).splitlines())
        return
    for topic, check in CHECKS.items():
        for level, text in _findings(check, settings):
            yield topic, Finding(level, storable(text))


def _findings(check: Check, settings: Settings) -> list[Finding]:
    found: list[Finding] = []

    def look() -> None:
        try:
            for finding in check(settings):
                found.append(finding)
        except StabgapError as error:
            found.append(Finding("stop", str(error)))
        except Exception as error:
            text = f"{type(error).__name__}: {error}. A run would meet this too; mend it first."
            found.append(Finding("stop", text))

    seconds = settings.plugin_seconds + _SPARE_SECONDS
    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(seconds)
    late = f"no answer in {seconds:g} s; look for a disk, driver or server that hangs."
    return [*found, Finding("stop", late)] if thread.is_alive() else found
