"""Running a command with stabgap inside it, and listening to the runs that it makes."""

import json
import os
import selectors
import signal
import socket
import subprocess
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from stabgap import heartbeat
from stabgap.errors import StabgapError
from stabgap.integrations.forks.inside.stabgap_inside import wire
from stabgap.integrations.forks.plan import (
    INSIDE,
    find_adapters,
    looked_for,
    make_plan,
    require_known_files,
)
from stabgap.integrations.forks.reader import MeasuredRun, RunReader
from stabgap.runs.events import Event, log
from stabgap.spec.schema import Evaluation

_POLL_SECONDS = 0.1
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class CommandError(StabgapError):
    """A command that could not start or did not succeed. `status` is negative for a signal."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)  # as `args`, so that it survives pickling
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


def measure(
    command: Sequence[str],
    *,
    evaluation: Evaluation,
    adapter: str | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    output: int | None = None,
    wrapper: Sequence[str] = (),
) -> Generator[MeasuredRun | Event]:
    """Run a command, and yield each of its runs and then that run's events.

    Closing the generator terminates the command. It raises CommandError if the command fails, and
    StabgapError if it makes no run that stabgap recognises.

    Args:
        command: The program and its arguments. No shell reads them.
        evaluation: What is scored, and when.
        adapter: A file of adapters, or the name of a built-in one. By default, all built-in ones.
        cwd: The folder in which the command runs.
        env: Its environment, if not this process's.
        output: A file descriptor that takes its standard output and standard error.
        wrapper: Words to put before the command, such as a program that supervises it.
    """
    with MeasuredCommand(command, evaluation, adapter, cwd, env) as measured:
        process = measured.start(output=output, wrapper=wrapper)
        try:
            yield from measured.listen()
        finally:
            process.terminate()
        measured.check()


class MeasuredCommand:
    """A command, and the socket on which its processes report. `measure` has the arguments.

    Leaving the `with` block stops the measuring, and not the command.
    """

    def __init__(
        self,
        command: Sequence[str],
        evaluation: Evaluation,
        adapter: str | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        if not command:
            raise StabgapError("the command is empty; give a program and its arguments.")
        self._command, self._evaluation = list(command), evaluation
        self._cwd = Path(cwd or ".").absolute()
        self._env = dict(os.environ if env is None else env)
        self._adapters = find_adapters(adapter, self._cwd)
        if adapter is None:
            require_known_files(command, self._adapters, self._cwd, self._env)
        self._plan = make_plan(evaluation, self._adapters)
        self._last_run: MeasuredRun | None = None
        self._unrecognised: str | None = None
        self._process: subprocess.Popen[bytes]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            try:
                # Only this user can enter the folder, and so reach the socket.
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stabgap-"))
                Path(folder, wire.PLAN).write_text(json.dumps(self._plan))
                self._server = stack.enter_context(socket.socket(socket.AF_UNIX))
                self._server.bind(os.fspath(Path(folder, wire.SOCKET)))
            except OSError as error:
                raise StabgapError(
                    f"cannot make a socket in {tempfile.gettempdir()}: {error}; set TMPDIR to a "
                    "local folder with a short path."
                ) from None
            self._server.listen()
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._server, selectors.EVENT_READ)
            self._held = stack.pop_all()
        paths = filter(None, [os.fspath(INSIDE), self._env.get("PYTHONPATH")])
        self._env |= {"PYTHONPATH": os.pathsep.join(paths), wire.FOLDER_VARIABLE: folder}
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def start(
        self, *, output: int | None = None, wrapper: Sequence[str] = (), new_group: bool = False
    ) -> subprocess.Popen[bytes]:
        """Start the command, with `new_group` in a process group of its own."""
        words = [*wrapper, *self._command]
        try:
            self._process = subprocess.Popen(
                words,
                cwd=self._cwd,
                env=self._env,
                stdout=output,
                stderr=output,
                close_fds=output is not None,  # a shell's <(...) is an inherited descriptor
                process_group=0 if new_group else None,
            )
        except OSError as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126  # as a shell's
            raise CommandError(f"cannot run {words[0]}: {error.strerror}.", status) from None
        return self._process

    def listen(self) -> Iterator[MeasuredRun | Event]:
        """Yield events until the command has ended, and their run whenever that changes."""
        cut_short: list[RunReader] = []
        while True:
            has_exited = self._process.poll() is not None
            ready = self._selector.select(0 if has_exited and self._is_alone else _POLL_SECONDS)
            if has_exited and self._is_alone and not ready:
                break
            for key, _ in ready:
                if key.fileobj is self._server:
                    connection = self._held.enter_context(self._server.accept()[0])
                    reader = RunReader(self._command, self._evaluation)
                    self._selector.register(connection, selectors.EVENT_READ, reader)
                    continue
                assert isinstance(key.fileobj, socket.socket)
                if not (yield from self._read(key.fileobj, key.data)):
                    self._selector.unregister(key.fileobj)
                    key.fileobj.close()
                    cut_short += [key.data] if key.data.is_open else []
        status = self._process.returncode
        interrupted = any(status in (-number, 128 + number) for number in _INTERRUPTS)
        for reader in cut_short:
            events = reader.cut_short(_ending(status) if status else None, interrupted)
            yield from self._of_run(reader, events)

    def check(self) -> None:
        """Raise an error if the command, which has ended, failed or made no run."""
        if status := self._process.returncode:
            raise CommandError(f"{_ending(status)}.", status)
        if self._last_run is None:
            reason = self._unrecognised or (
                "it made no run, or its Python did not load stabgap from PYTHONPATH, as under "
                "`python -I` or in a container"
            )
            raise StabgapError(f"nothing was measured: {reason}. {looked_for(self._adapters)}")

    @property
    def _is_alone(self) -> bool:
        """Whether no process is connected."""
        return len(self._selector.get_map()) == 1

    def _read(
        self, connection: socket.socket, reader: RunReader
    ) -> Generator[MeasuredRun | Event, None, bool]:
        """Yield the events of the next message, and return whether more are wanted."""
        try:
            message = wire.receive(connection)
        except (EOFError, OSError):
            return False
        heartbeat.beat()
        if message["kind"] == "schedule":
            with suppress(OSError):  # the next read finds that the process has gone
                wire.send(connection, reader.schedule(message["from"], message["epoch_scored"]))
            return True
        if message["kind"] != "unrecognised":
            yield from self._of_run(reader, reader.read(message))
            return reader.is_open
        reason = message["reason"].strip()
        if self._unrecognised is None:
            self._unrecognised = reason
            said = f"the command is not being measured: {reason}. {looked_for(self._adapters)}"
            yield log(said, "warning")
        return False

    def _of_run(self, reader: RunReader, events: list[Event]) -> Iterator[MeasuredRun | Event]:
        if reader.run and reader.run is not self._last_run:
            self._last_run = reader.run
            yield reader.run
        yield from events


def _ending(status: int) -> str:
    if status < 0:
        return f"the command was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the command exited with status {status}"
