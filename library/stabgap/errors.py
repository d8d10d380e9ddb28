"""Errors whose message is meant for the user: the value, the rule and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from http import HTTPStatus


class StabgapError(Exception):
    """A failure with a known cause, which its message explains with no need of a traceback."""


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


class UnsupportedGpuError(NoGpuError):
    """A driver or a card that the installed build of torch cannot use."""


class GpuFaultError(StabgapError):
    """An error of CUDA or one of its libraries, after which this process cannot trust the GPU."""


class GpuAssertionError(GpuFaultError):
    """A GPU's error that the run's own code caused, and would cause again."""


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


def causes(error: BaseException) -> list[BaseException]:
    """List an error and those that led to it, even ones that `from None` hides, newest first."""
    found: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in found:
        found.append(cause)
        cause = cause.__cause__ or cause.__context__
    return found


def is_rate_limit(error: BaseException) -> bool:
    """Tell whether an error comes from a server's answer "too many requests"."""
    for cause in causes(error):
        answer = getattr(cause, "response", cause)  # urllib's error is itself the answer
        statuses = getattr(answer, "status_code", None), getattr(answer, "status", None)
        if HTTPStatus.TOO_MANY_REQUESTS in statuses:
            return True
    return False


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
