"""A count of work done in this process, by which a watcher tells slow from stuck."""

_beats = 0


def beat() -> None:
    global _beats
    _beats += 1


def count() -> int:
    return _beats
