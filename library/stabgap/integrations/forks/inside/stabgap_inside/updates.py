"""Seeing a loop's updates, losses and epochs through torch, whatever the loop looks like."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Generator

import torch
from torch.utils.data import DataLoader, SequentialSampler

from .hooks import wrap
from .startup import tell_unrecognised

if TYPE_CHECKING:
    from .run import Run

Watcher = Generator[None, Any, None]


class _State:
    run: Run | None = None
    """The run that is being measured."""
    has_told = False
    """Whether stabgap's process has heard from this one."""


state = _State()


def watch_optimizers() -> None:
    """Wrap the `step` of each class of optimiser. torch has a hook for this only from 2.0."""
    wrap(torch.optim.Optimizer, "__init__", _optimizer_made, fault)
    os.register_at_fork(after_in_child=_leave_run)


def watch_loop(run: Run) -> None:
    state.run, state.has_told = run, True
    wrap(torch.Tensor, "backward", _backward, fault)
    wrap(DataLoader, "__iter__", _pass_begins, fault)
    scaler = getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
    wrap(scaler, "scale", _scaled, fault)


def fault(error: Exception) -> None:
    """Stop measuring after an error of stabgap's or of an adapter's. Training goes on."""
    if state.run:
        state.run.fail(error)
    else:
        state.has_told = True
        tell_unrecognised(f"{type(error).__name__}: {error}")


def _leave_run() -> None:
    """In a forked process, such as a loader's worker, the run is the parent's."""
    if state.run:
        state.run.close()


def _training_run() -> Run | None:
    return state.run if state.run and state.run.is_training else None


def _optimizer_made(optimizer: Any, *_: Any, **__: Any) -> Watcher:
    yield
    wrap(type(optimizer), "step", _step, fault)


def _step(optimizer: Any, *_: Any, **__: Any) -> Watcher:
    yield
    run = _training_run()
    if run:
        run.optimizer_stepped(optimizer)
    elif not state.has_told:
        state.has_told = True
        tell_unrecognised("it trains, but no adapter has recognised it")


def _backward(loss: torch.Tensor, *_: Any, **__: Any) -> Watcher:
    run = _training_run()
    if run:
        run.backward_losses.append(getattr(loss, "stabgap_unscaled", loss).detach())
        del run.backward_losses[:-2]  # it only matters whether there was one, or more
    yield


def _scaled(_: Any, outputs: Any) -> Watcher:
    scaled = yield
    if isinstance(scaled, torch.Tensor):
        scaled.stabgap_unscaled = outputs.detach()  # type: ignore[attr-defined]


def _pass_begins(loader: DataLoader[Any]) -> Watcher:
    run = _training_run()
    if run and not isinstance(loader.sampler, SequentialSampler):
        run.pass_begins(loader)
    yield
