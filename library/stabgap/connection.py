"""Finding a service, and HTTP with it: the token, its refusals as errors, and trying again."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self, cast

import httpx
from tenacity import (
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_delay,
    stop_before_delay,
    wait_exception,
    wait_fixed,
)

from stabgap.errors import ServiceError, SpecError
from stabgap.local_server import LocalServer

Answer = dict[str, Any]
"""A JSON object from the service, whose shape /openapi.json gives."""
SQLITE_FILE = "stabgap.db"
"""The default database, in the home folder."""
_PATIENCE_SECONDS = 120
"""How long a client keeps trying a service that is busy or restarting."""


class _BusyError(ServiceError):
    """A 429: nothing was done, and the same request may be sent again after `pause` seconds."""

    def __init__(self, message: str, pause: float = 1) -> None:
        super().__init__(message, 429)
        self.pause = pause


class _LastingError(ServiceError):
    """A 503 that the service itself does not expect to pass."""


def home_folder() -> Path:
    return Path(os.environ.get("STABGAP_HOME") or ".stabgap").expanduser()


def recorded_url() -> str | None:
    """Return STABGAP_URL, or else the address of a service that runs on the home folder."""
    if stated := os.environ.get("STABGAP_URL"):
        return stated
    import fcntl

    for record in sorted(home_folder().glob("service-*.json")):
        try:
            with record.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # a live service holds this lock; a dead one cannot
                    return str(json.load(file)["url"])
        except (OSError, ValueError):
            continue
    return None


class Connection:
    """The HTTP side of `Client`, which describes the arguments."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._server: LocalServer | None = None
        if not (url := url or recorded_url()):
            self._server = LocalServer()
            url = self._server.url
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        token = token or os.environ.get("STABGAP_TOKEN") or os.environ.get("STABGAP_READ_TOKEN")
        if not token and (file := home_folder() / "token").is_file():
            token = file.read_text()
        try:
            local = httpx.URL(self.url).host in ("127.0.0.1", "localhost", "::1")
        except httpx.InvalidURL as error:
            raise ServiceError(f"{url} is not a service's address: {error}") from None
        self._http = httpx.Client(
            base_url=self.url,
            # A proxy may need `Authorization` for its own login.
            headers={b"Stabgap-Token": token.strip().encode()} if token else {},
            timeout=httpx.Timeout(300, connect=5),
            trust_env=not local,  # no proxy for this machine
            verify=self.url.startswith("https"),  # loading certificates takes a noticeable time
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()
        if self._server:
            self._server.stop()

    def pages(self, path: str, **parameters: Any) -> Iterator[Answer]:
        """Yield every item of the list at `path`, whose query has these `parameters`."""
        while True:
            page = self._json("GET", path, params=parameters)
            yield from page["items"]
            if page["next"] is None:
                return
            parameters["cursor"] = page["next"]

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request to any route, with the token. `options` are those of `httpx.request`."""
        if parameters := options.get("params"):
            options["params"] = given(parameters)
        spent = isinstance(options.get("content"), Iterator)  # it would be sent empty
        with self._reaching():
            return _while_busy(spent=spent)(
                lambda: _checked(self._http.request(method, path, **options))
            )

    def download(self, path: str, **parameters: Any) -> Iterator[bytes]:
        """Yield the body at `path` in pieces, for one that is too large to hold."""
        response = _while_busy()(self._open, path, params=given(parameters))
        with self._reaching(), closing(response):
            yield from response.iter_bytes()

    def _json(self, method: str, path: str, **options: Any) -> Answer:
        return dict(self.request(method, path, **options).json())

    def _open(self, path: str, **options: Any) -> httpx.Response:
        """Send a GET, and leave its body to be read."""
        with self._reaching():
            request = self._http.build_request("GET", path, **options)
            return _checked(self._http.send(request, stream=True))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            where = shown(httpx.URL(self.url))
            raise ServiceError(
                f"the service at {where} does not answer ({error}); is it running?"
            ) from None


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    status, pause = response.status_code, response.headers.get("Retry-After", "")
    try:
        problem = json.loads(response.read())
        detail = problem["detail"]
    except (ValueError, KeyError, TypeError):  # from a proxy
        problem, detail = {}, f"{shown(response.url)} answered {status}"
    if fields := [(item["field"], item["message"]) for item in problem.get("errors", ())]:
        raise SpecError(*fields[0], *fields[1:])
    if status == 429:
        raise _BusyError(detail, float(pause) if pause.isdecimal() else 1)
    lasting = status == 503 and problem and not pause
    raise (_LastingError if lasting else ServiceError)(detail, status)


def _while_busy(*, spent: bool = False) -> Retrying:
    return Retrying(
        retry=retry_if_exception_type(() if spent else _BusyError),
        wait=wait_exception(lambda busy: cast(_BusyError, busy).pause),
        stop=stop_before_delay(_PATIENCE_SECONDS),
        reraise=True,
    )


def outlasting(**options: Any) -> Retrying:
    """Return a retrier that tries again while the service restarts, or a proxy has lost it."""
    return Retrying(
        retry=retry_if_exception(passes),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(_PATIENCE_SECONDS),
        reraise=True,
        **options,
    )


def passes(error: BaseException) -> bool:
    """Tell whether an error may go away by itself."""
    hopeful = isinstance(error, ServiceError) and error.status in (None, 429, 502, 503, 504)
    return hopeful and not isinstance(error, _LastingError)


def shown(url: httpx.URL) -> httpx.URL:
    """Return the URL without a proxy's password."""
    return url.copy_with(userinfo=b"")


def given(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in parameters.items() if value is not None}
