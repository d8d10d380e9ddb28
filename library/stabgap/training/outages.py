"""Faults of the artifact store: which of them pass, and waiting until they have."""

import errno
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from stabgap import pulse
from stabgap.errors import StabgapError, StoreError
from stabgap.events import Event, typed

T = TypeVar("T")
_RETRY_SECONDS = 2.0
_PASSING_ERRNOS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.EBUSY),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENOTCONN, errno.ESTALE),  # a network mount whose server went away
}
# By name, since each driver is installed only with its store.
_PASSING_CLASSES = {
    ("builtins", "ConnectionError"),
    ("builtins", "TimeoutError"),
    ("socket", "gaierror"),
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("botocore", "ConnectionError"),
    ("botocore", "HTTPClientError"),
    ("botocore", "IncompleteReadError"),
    ("azure", "ServiceRequestError"),
    ("azure", "ServiceResponseError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
}
_BAD_CERTIFICATE = {("ssl", "SSLCertVerificationError"), ("botocore", "SSLError")}


def patiently(action: Callable[[], T]) -> Generator[Event, None, T]:
    """Outlast a full disk or an unreachable store, saying why the run waits.

    A retry library calls back between tries, and this must yield events there.
    """
    said = None
    while True:
        try:
            result = action()
        except StabgapError:
            raise
        except Exception as error:  # each fsspec back end has errors of its own
            if not passes(error):
                raise StoreError(
                    f"the artifact store failed in a way that waiting will not mend "
                    f"({type(error).__name__}: {error}). Mend the store, then retry the run."
                ) from error
            cause = getattr(error, "strerror", None) or type(error).__name__
            if said != (reason := f"waiting for the artifact store: {cause}"):
                yield typed("waiting", {"reason": (said := reason)})
            pulse.beat()
            time.sleep(_RETRY_SECONDS)
        else:
            if said:
                yield typed("waiting", {"reason": None})
            return result


def passes(error: BaseException) -> bool:
    """Whether the same call may succeed later, with nothing changed but the store's load."""
    # s3fs turns a reply into an OSError with a rough errno, and keeps the reply as its cause.
    cause = error.__cause__
    if (verdict := _by_reply(error)) is not None:
        return verdict
    if cause is not None and (verdict := _by_reply(cause)) is not None:
        return verdict
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    if classes & _BAD_CERTIFICATE:
        return False
    if classes & _PASSING_CLASSES or getattr(error, "errno", None) in _PASSING_ERRNOS:
        return True
    return cause is not None and passes(cause)


def _by_reply(error: BaseException) -> bool | None:
    """None if the error carries no HTTP reply."""
    statuses = [getattr(error, name, None) for name in ("status", "status_code", "code")]
    if isinstance(reply := getattr(error, "response", None), dict):
        if reply.get("Error", {}).get("Code") in ("RequestTimeout", "OperationAborted"):
            return True  # S3 asks for these to be tried again, though their status is 4xx
        statuses.append(reply.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    status = next((own for own in statuses if isinstance(own, int) and own >= 300), None)
    if status is None:
        return None
    return status in (408, 429) or (status >= 500 and status not in (501, 505))
