"""Importing plug-ins under a deadline, since their code may never return."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings


class PluginLoader:
    """Keeps the service's registry in step with STABGAP_PLUGINS, one import at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._latest: _Import | None = None

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Load the plug-ins as they are on disk, and keep the registry so for the block."""
        with self._lock:
            # Python cannot end a thread, so one that is stuck is asked again and never doubled.
            if self._latest is None or self._latest.failures.done():
                self._latest = _Import(self._settings)
            self._latest.finish()
            yield


class _Import:
    """One load of the plug-ins, in a thread of its own."""

    def __init__(self, settings: Settings) -> None:
        # Only now, since torch takes seconds and reading needs none of it; and before the clock
        # starts, since those seconds are no plug-in's fault.
        from stabgap.resolve import catalog, runs  # noqa: F401

        def work() -> None:
            try:
                self.failures.set_result(catalog.load_plugins(settings.plugin_names))
            except BaseException as error:  # a plug-in can raise anything
                self.failures.set_result([f"a plug-in failed to load: {error!r}"])

        self.failures: Future[list[str]] = Future()
        self._seconds, self._started = settings.plugin_seconds, time.monotonic()
        self._thread = threading.Thread(target=work, name="plug-ins", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        if not wait([self.failures], self._started + self._seconds - time.monotonic()).done:
            raise SetupError(
                f"{self._culprit()} is still being imported after {self._seconds:g} s. If it is "
                "only slow, try again or raise STABGAP_PLUGIN_SECONDS. If it hangs, mend it or "
                "take it out of STABGAP_PLUGINS, and restart the service."
            )
        if failures := self.failures.result():
            raise SetupError(f"{'; '.join(failures)}. Mend it, or take it out of STABGAP_PLUGINS.")

    def _culprit(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        for place in traceback.extract_stack(frame) if frame else ():
            if place.name == "<module>":  # the outermost is the plug-in; the rest, its imports
                return f"the plug-in {place.filename}, now at line {place.lineno},"
        return "a plug-in"
