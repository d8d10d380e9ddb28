"""`training.compile`: the whole step as one CUDA graph.

A graph is made in a stretch of like batches within an epoch:

1. The first step is eager, and makes what is made lazily, such as the optimiser's state.
2. The second is eager too, and its operations are recorded. Those are what CUDA captures, so no
   hook ever runs during a capture. Other devices run the same operations from Python.
3. If the phase has not replayed these operations yet, the next steps are made both ways.
4. The rest are replayed.

The Python state that the step can reach is constant to the graph. So it serves the next stretches
of such batches too, until that state has changed.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from stabgap.methods.base import Sums
from stabgap.methods.gradients import flat
from stabgap.methods.task import Batch, Draw, Phase, RawBatch
from stabgap.runs.events import Event, log
from stabgap.runtime import random_state
from stabgap.training.optimizers import PhaseOptimizer
from stabgap.training.python_state import (
    first_change,
    global_generators,
    noting_reads,
    python_state,
)
from stabgap.training.recording import Recording
from stabgap.training.step import Learner, Terms

LEAST_STEPS = 8
"""A shorter stretch would have hardly a step left to replay."""
_CHECKED_STEPS = 2
_TOLERANCE = 0.05
"""Of an update's length. A GPU's kernels add up in no fixed order, and bf16 rounds coarsely."""
_BY_EPOCH = ("epoch", "lr")
"""What the trainer changes in the task between epochs. Only a step that reads it depends on it."""
_Outputs = tuple[Terms, Sums]
"""A step's loss terms, and what it logged."""
Step = Callable[[Phase, PhaseOptimizer, Batch], Terms]
"""Makes one eager step."""
MadeStep = tuple[RawBatch, Terms]
"""A step that has been made."""
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
"""Streams are used again, since older torch keeps cuBLAS's workspace for each for good. Two live
graphs never share one, since newer torch frees that workspace together with either graph."""


@dataclass(frozen=True)
class _Graph:
    """A step that has passed its checks, and the conditions in which it was recorded."""

    replay: Callable[[], _Outputs]
    inputs: RawBatch
    """Each batch is copied into these tensors."""
    recording: Recording
    kind: object
    """Of the stretch's draws."""
    reads: set[str]
    state: dict[str, Any]


class Replayer:
    """Makes the steps of one phase of a task, by replaying them where that is right."""

    def __init__(self, learner: Learner, optimizer: PhaseOptimizer) -> None:
        self._learner, self._optimizer = learner, optimizer
        self._checked: list[Any] = []
        """The kinds of operation in the last recording that passed its checks."""
        self._obstacle: str | None = None
        """What the step does that keeps the phase eager, as a clause."""
        if learner.net.loss_scale.needed:
            self._obstacle = "looks on the host for an overflow of fp16"
        self._last_note: str | None = None
        self._graph: _Graph | None = None

    def steps(
        self, step: Step, phase: Phase, draws: Sequence[Draw], batches: Iterator[RawBatch]
    ) -> Iterator[MadeStep]:
        """Make the step of each draw, whose batch is the next of `batches`."""
        for _, group in groupby(draws, _shapes):
            alike = list(group)
            stretch = islice(batches, len(alike))
            if len(alike) >= LEAST_STEPS and not self._obstacle:
                if not self._graph_serves(phase, alike):
                    self.free_graph()
                    self._obstacle = yield from self._make_graph(step, phase, alike, stretch)
                yield from self._replayed(stretch)
            for batch in stretch:
                yield batch, step(phase, self._optimizer, batch.augmented())

    def free_graph(self) -> None:
        self._graph = None

    def notes(self, phase: Phase) -> Iterator[Event]:
        """Say how the phase's steps are made, unless that has been said."""
        method = self._learner.method
        where = f"training.compile: in task {method.task.number}, the phase {phase.name!r}"
        if self._obstacle:
            note = log(f"{where} runs eagerly, since its step {self._obstacle}.", "warning")
        elif self._checked:
            how = "as one CUDA graph" if method.net.device.type == "cuda" else "from a recording"
            note = log(f"{where} replays its step {how}.")
        else:
            few = f"an epoch has no {LEAST_STEPS} batches of one shape in a row"
            note = log(f"{where} runs eagerly, since {few}.")
        if note.data["message"] != self._last_note:
            self._last_note = note.data["message"]
            yield note

    def _graph_serves(self, phase: Phase, draws: Sequence[Draw]) -> bool:
        """Tell whether a step that was recorded now would be the graph's."""
        graph = self._graph
        if graph is None or graph.kind != _kind(draws) or graph.recording.reads_host_tensors:
            return False
        return first_change(graph.state, self._lasting_state(phase, graph.reads)) is None

    def _replayed(self, stretch: Iterator[RawBatch]) -> Iterator[MadeStep]:
        if graph := self._graph:
            for batch in stretch:
                graph.inputs.copy_from(batch)
                yield batch, self._report(graph.replay())

    def _make_graph(
        self, step: Step, phase: Phase, draws: Sequence[Draw], stretch: Iterator[RawBatch]
    ) -> Generator[MadeStep, None, str | None]:
        """Make a stretch's first steps, and a graph of them. Return any obstacle to that."""
        batch = next(stretch)
        yield batch, step(phase, self._optimizer, batch.augmented())

        batch = next(stretch)
        inputs = batch.cloned()
        recording, outputs, reads = self._record(step, phase, draws, inputs)
        state = self._lasting_state(phase, reads)
        yield batch, self._report(outputs)
        if recording.obstacle:
            return recording.obstacle
        try:
            replay = _captured(recording)
        except RuntimeError as error:  # a broken device will fail the next eager step too
            cause = str(error).partition("\n")[0]
            return f"could not be captured ({cause})"

        kinds = [operation.function for operation in recording.operations]
        for batch in islice(stretch, 0 if kinds == self._checked else _CHECKED_STEPS):
            inputs.copy_from(batch)
            start = self._weights()
            with recording.undone():
                replayed = self._outcome(replay(), start)
            again, outputs, _ = self._record(step, phase, draws, replace(inputs, draw=batch.draw))
            eager = self._outcome(outputs, start)
            yield batch, self._report(outputs)
            if again.obstacle or not again.is_like(recording):
                return again.obstacle or "does other operations, or uses other numbers, each time"
            if not _agree(replayed, eager):
                return "gave another result when it was replayed"
        self._checked = kinds
        self._graph = _Graph(replay, inputs, recording, _kind(draws), reads, state)
        return None

    def _record(
        self, step: Step, phase: Phase, draws: Sequence[Draw], inputs: RawBatch
    ) -> tuple[Recording, _Outputs, set[str]]:
        """Make an eager step, and record it. What differs between `draws` must go unread.

        It also returns the names of what the step read of `_BY_EPOCH`.
        """
        method, task = self._learner.method, self._learner.method.task
        recording = Recording(inputs.y.device)
        reads: list[str] = []
        epoch_reads: list[str] = []

        def whole_step() -> _Outputs:
            batch = inputs.augmented()
            varying: list[tuple[str, Any, str]] = [("task", task, "step")]
            if any(draw.note is not None for draw in draws):
                varying += [("batch", batch, "note")]
            if any(draw.offer is not None for draw in draws):
                varying += [("batch", batch, "offer")]
                varying += [("task.memory", task.memory, name) for name in ("indices", "offered")]
            with ExitStack() as stack, method.logbook.apart() as logged:
                for name, owner, attribute in varying:
                    stack.enter_context(noting_reads(name, owner, attribute, reads))
                for attribute in _BY_EPOCH:
                    stack.enter_context(noting_reads("task", task, attribute, epoch_reads))
                return step(phase, self._optimizer, batch), logged

        def state() -> dict[str, Any]:
            return global_generators() | self._python_state(phase, {"batch.rng": inputs.rng})

        before = state()
        outputs: _Outputs = recording.record(whole_step)
        if reads:
            recording.obstacle = f"reads {reads[0]}, which differs from step to step"
        elif name := first_change(before, state()):
            recording.obstacle = f"changes {name}, which a replay would not"
        return recording, outputs, set(epoch_reads)

    def _lasting_state(self, phase: Phase, reads: set[str]) -> dict[str, Any]:
        """Describe the Python state, without the counts and the rate that the step left unread."""
        unread = {"task.step", "optimizer.lr", *(f"task.{name}" for name in _BY_EPOCH)} - reads
        state = self._python_state(phase, {})
        return {name: value for name, value in state.items() if name not in unread}

    def _python_state(self, phase: Phase, others: dict[str, Any]) -> dict[str, Any]:
        learner, method = self._learner, self._learner.method
        roots = others | {"task": method.task, "self": method, "teacher": learner.teacher}
        roots |= {"optimizer": self._optimizer, "phase.loss": phase.loss}
        return python_state(roots, skipped=[method.logbook, method.task.images])

    def _report(self, outputs: _Outputs) -> Terms:
        """Log what a step logged, and copy its terms, which a graph's next replay overwrites."""
        terms, logged = outputs
        self._learner.method.logbook.merge(logged)
        return {name: term.clone() for name, term in terms.items()}

    def _weights(self) -> Tensor:
        return flat(parameter.detach() for parameter in self._optimizer.parameters)

    def _outcome(self, outputs: _Outputs, start: Tensor) -> list[Tensor]:
        """Return a step's update, its loss terms, and the random states that it left."""
        states = random_state(start.device).values()
        return [self._weights() - start, flat(outputs[0].values()).float(), *states]


def _agree(replayed: list[Tensor], eager: list[Tensor]) -> bool:
    """Compare two outcomes: numbers up to rounding, and random states exactly."""
    return all(
        (one - other).norm() <= _TOLERANCE * other.norm()
        if one.is_floating_point()
        else one.equal(other)
        for one, other in zip(replayed, eager, strict=True)
    )


def _shapes(draw: Draw) -> Hashable:
    arrays = [(name, array.shape, array.dtype) for name, array in draw.arrays.items()]
    return len(draw.indices), *draw.parts.items(), *arrays


def _kind(draws: Sequence[Draw]) -> object:
    """Return a stretch's shapes, and whether its draws have notes and offers."""
    return _shapes(draws[0]), {(draw.note is None, draw.offer is None) for draw in draws}


def _captured(recording: Recording) -> Callable[[], _Outputs]:
    """Return a function that runs the recording: on CUDA as a graph, which is freed with it.

    The graph reads the recording's tensors by their addresses, so keep the recording too.
    """
    device = recording.device
    if device.type != "cuda":
        return recording.run
    graph, idle = torch.cuda.CUDAGraph(), _idle_streams[device]
    side = idle.pop() if idle else torch.cuda.Stream(device)
    weakref.finalize(graph, idle.append, side)
    usual = torch.cuda.current_stream(device)
    # cuDNN chooses its kernels anew in each thread, and cuBLAS has a workspace for each stream.
    # Neither can be set up during a capture, so the operations first run where they are captured.
    with recording.undone():
        side.wait_stream(usual)
        try:
            with torch.cuda.stream(side):
                recording.run()
        finally:
            usual.wait_stream(side)
    # After a failed capture `torch.cuda.graph` leaves its stream current; the outer block does not.
    with (
        torch.cuda.stream(side),
        torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
    ):
        outputs: _Outputs = recording.run()

    def replay() -> _Outputs:
        graph.replay()
        return outputs

    return replay
