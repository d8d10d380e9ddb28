"""Notice that this process is about to be ended, so that a checkpoint is due at once."""

_given = False


def give() -> None:
    """Safe in a signal handler."""
    global _given
    _given = True


def withdraw() -> None:
    global _given
    _given = False


def given() -> bool:
    return _given
