"""A count of the work done in this process, which tells a slow run from a stuck one."""

_beats = 0


def beat() -> None:
    """Record that some work has been done."""
    global _beats
    _beats += 1


def count() -> int:
    """Return how many beats there have been in this process."""
    return _beats
