"""A scheduler's signals, each answered by one more checkpoint and then an exit."""

import os
import signal
import sys
from contextlib import ExitStack
from typing import Self

from stabgap.runs.events import Event
from stabgap.training.job import give_notice, withdraw_notice
from stabgap_api.cli.output import complain

_TERM_SECONDS = 20
"""Slurm and Kubernetes kill 30 s after SIGTERM, unless told otherwise."""


class StopSignals:
    """SIGUSR1 is a warning, and waits for the checkpoint. SIGTERM waits only briefly."""

    def __enter__(self) -> Self:
        self._signal, self._undo = 0, ExitStack()
        for number in (signal.SIGUSR1, signal.SIGTERM):
            self._undo.callback(signal.signal, number, signal.signal(number, self._handle))
        self._undo.callback(withdraw_notice)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def exit_after(self, event: Event) -> None:
        """Exit if a signal has come and this event, which is stored, announces a checkpoint."""
        if self._signal and event.kind == "artifact" and event.data["kind"] == "checkpoint":
            complain("a checkpoint is stored; the same command resumes from it.", "stopped")
            self._exit()

    def _handle(self, number: int, _: object) -> None:
        if self._signal == signal.SIGTERM:
            return
        if number == signal.SIGTERM:
            self._undo.callback(
                signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self._exit)
            )
            self._undo.callback(signal.alarm, 0)
            signal.alarm(_TERM_SECONDS)
        self._signal = number
        give_notice()
        # Not print, which may be what the signal interrupted.
        os.write(2, f"{signal.Signals(number).name}: stopping at the next checkpoint.\n".encode())

    def _exit(self, *_: object) -> None:
        sys.exit(128 + self._signal)
