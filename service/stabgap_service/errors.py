"""The service's own errors; the API maps each to a status."""

from stabgap.errors import StabgapError


class NotFoundError(StabgapError):
    """The experiment, run or file that was asked for does not exist."""


class ConflictError(StabgapError):
    """The request is fine, but not in the present state."""


class ForbiddenError(StabgapError):
    """The token is known, but may not do this."""


class SetupError(StabgapError):
    """A setting or the database needs an administrator."""
