"""Importing plug-ins under a deadline, since their code may never return."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings


class PluginLoader:
    """Keeps the service's registry in step with STABGAP_PLUGINS, one import at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._thread, self._deadline = threading.Thread(), 0.0
        self._failures: list[str] = []

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Load the plug-ins as they are on disk, and keep the registry so for the block."""

        def load() -> None:
            try:
                self._failures = catalog.load_plugins(self._settings.plugin_names)
            except BaseException as error:  # a plug-in can raise anything
                self._failures = [f"a plug-in failed to load: {error!r}"]

        with self._lock:
            # Only now, since torch takes seconds and reading needs none of it; and before the
            # clock starts, since those seconds are no plug-in's fault.
            from stabgap.resolve import catalog, runs  # noqa: F401

            # Python cannot end a thread, so one that is stuck is asked again and never doubled.
            if not self._thread.is_alive():
                self._deadline = time.monotonic() + self._settings.plugin_seconds
                self._thread = threading.Thread(target=load, name="plug-ins", daemon=True)
                self._thread.start()
            self._wait()
            yield

    def _wait(self) -> None:
        self._thread.join(self._deadline - time.monotonic())
        if self._thread.is_alive():
            raise SetupError(
                f"{self._culprit()} is still being imported after "
                f"{self._settings.plugin_seconds:g} s. If it is only slow, try again or raise "
                "STABGAP_PLUGIN_SECONDS. If it hangs, mend it or take it out of STABGAP_PLUGINS, "
                "and restart the service."
            )
        if failures := "; ".join(self._failures):
            raise SetupError(f"{failures}. Mend it, or take it out of STABGAP_PLUGINS.")

    def _culprit(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        for place in traceback.extract_stack(frame) if frame else ():
            if place.name == "<module>":  # the outermost is the plug-in; the rest, its imports
                return f"the plug-in {place.filename}, now at line {place.lineno},"
        return "a plug-in"
