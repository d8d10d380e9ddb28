"""Errors whose message is meant for the user: the value, the rule and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class StabgapError(Exception):
    """A failure with a known cause. Trying again unchanged gives the same failure."""


class SpecError(StabgapError):
    """A spec that cannot run. `problems` lists each offending field with its message."""

    def __init__(self, field: str, message: str, *more: tuple[str, str]) -> None:
        super().__init__(field, message, *more)
        self.problems = [(field, message), *more]

    def __str__(self) -> str:
        return "\n".join(f"{field}: {text}" if field else text for field, text in self.problems)


class DataError(StabgapError):
    """Images or weights that are missing, unreadable or ambiguous."""


class DataChangedError(DataError):
    """The data is no longer what a run's checkpoint or weights were made from."""


class StoreError(StabgapError):
    """A fault of the artifact store that waiting would not mend."""


class NoGpuError(StabgapError):
    """A run that asks for a GPU, where torch sees none."""


class DivergedError(StabgapError):
    """Training produced a value that is not finite."""

    def __init__(self, what: str, task: int, step: int) -> None:
        super().__init__(what, task, step)  # as `args`, so that it survives pickling

    def __str__(self) -> str:
        what, task, step = self.args
        return (
            f"diverged in task {task} at step {step}: {what} is not finite; "
            "lower training.lr or set training.clip_norm."
        )


class ServiceError(StabgapError):
    """The service refused a request (`status` is the HTTP status) or was unreachable (None)."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def how_to_install(extra: str) -> str:
    """Say how to install an optional extra. stabgap is installed from its source, not by name."""
    return f"in stabgap's checkout, run: pip install -c constraints.txt -e '.[{extra}]'"


def suggest(word: str, known: Iterable[str]) -> str:
    """Suggest the known word that is nearest to an unknown one, or else list them all."""
    options = sorted(known)
    if near := get_close_matches(word, options, n=1):
        return f"did you mean {near[0]}?"
    return f"use one of: {some(options, 40)}."


def some(items: Iterable[str], most: int = 10) -> str:
    """Join the first items for a message, and count the rest."""
    listed = list(items)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
