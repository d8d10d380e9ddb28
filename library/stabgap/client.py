"""The REST API from Python."""

import json
import math
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast, overload

import httpx
from httpx_sse import EventSource
from tenacity import (
    Retrying,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_delay,
    stop_before_delay,
    wait_exception,
    wait_fixed,
)

from stabgap.errors import ServiceError, SpecError, suggest
from stabgap.local_server import LocalServer, home_folder, recorded_url
from stabgap.runs import events
from stabgap.runs.events import ENDED, Event

if TYPE_CHECKING:
    import pandas

    from stabgap.spec.parse import SpecLike

Answer = dict[str, Any]
"""A JSON object from the service, whose shape /openapi.json gives."""
_PATIENCE_SECONDS = 120
"""How long a client keeps trying a service that is busy or restarting."""
_LONGEST_PAUSE_SECONDS = 5
_CODE = ("code", "git_commit", "git_dirty")
_PIVOT_OPTIONS = ("rows", "columns", "metrics")
_REPORT_OPTIONS = ("minima", "compare", "against", "classifier", "variant", "best", *_PIVOT_OPTIONS)
_FIGURE_OPTIONS = (
    *("run", "variant", "classifier", "task", "task_aware", "key", "cadence", "reference_run"),
    *("view", "best", "width", "height", "title", "theme", "legend", "label", "x_label", "y_label"),
    "y_range",
)


class _BusyError(ServiceError):
    """A 429: nothing was done, and the same request may be sent again after `pause` seconds."""

    def __init__(self, message: str, pause: float = 1) -> None:
        super().__init__(message, 429)
        self.pause = pause


class _LastingError(ServiceError):
    """A 503 that the service itself does not expect to pass."""


class Client:
    """A client of the service, for scripts and notebooks.

    A bad spec or query raises `SpecError`; any other refusal raises `ServiceError`. A request
    that finds the service busy is sent again, for up to two minutes. Wherever an experiment or a
    run is asked for, give its id, or the dictionary that an earlier call returned.

    Args:
        url: The service's address. The default is STABGAP_URL, then the service that runs on the
            home folder. If there is none, one is started until `close` or this process's end.
        token: The default is STABGAP_TOKEN, then STABGAP_READ_TOKEN, then the home folder's.
    """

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
        """Close the connection, and stop the service if this client started it."""
        self._http.close()
        if self._server:
            self._server.stop()

    def submit(
        self,
        spec: "SpecLike",
        *,
        idempotency_key: str | None = None,
        code: str | Path | None = None,
    ) -> Answer:
        """Queue a spec, and return the experiment with its runs.

        Args:
            spec: A mapping, JSON or YAML text, or a file.
            idempotency_key: Submitting the same spec with the same key gives the same experiment.
            code: A folder whose Python files are stored with the experiment, which runs that copy.
                A spec with a `command` needs it, and gets the folder's configuration files too.
        """
        return self._post(spec, code, {}, idempotency_key)

    def rerun(
        self,
        experiment: int | Answer,
        *overrides: str,
        code: str | Path | None = None,
        best: bool | str = False,
    ) -> Answer:
        """Queue a new experiment with an old one's spec, seeds and stored code.

        Args:
            experiment: The old experiment.
            overrides: Changes to its spec, as on the command line: `"training.lr=0.01"`.
            code: A folder of code to use in place of the stored one.
            best: Train only each sweep's best variant, for the test split. It may name the
                classifier that decides.
        """
        from stabgap.spec.rewrite import narrowed, with_overrides

        old = self.experiment(experiment)
        spec = self._json("GET", f"/v1/experiments/{old['id']}/spec")
        if best:
            spec = narrowed(spec, self._winners(old, None if best is True else best))
            overrides = ("evaluation.split=test", *overrides)
        return self._post(with_overrides(spec, overrides), code, {key: old[key] for key in _CODE})

    def _winners(self, experiment: Answer, classifier: str | None) -> Any:
        if experiment["status"] not in ENDED:
            raise SpecError("best", "the experiment has not ended; wait for it, or cancel it.")
        asked = {"best": True, "classifier": classifier}
        report = self._json("GET", f"/v1/experiments/{experiment['id']}/report", params=asked)
        if not report["best"]:
            raise SpecError("best", "no run of this experiment has succeeded.")
        return report["best"]

    def _stored(self, folder: Path, document: Answer) -> Answer:
        """Upload a folder, and give the parameters that submit the spec with it."""
        from stabgap import stored_code
        from stabgap.spec.keys import states_command

        kinds = stored_code.COMMAND_FILES if states_command(document) else stored_code.PYTHON_FILES
        archive = stored_code.pack(stored_code.collect(folder, kinds))
        digest = self._json("POST", "/v1/code", content=archive)["digest"]
        return dict(zip(_CODE, (digest, *stored_code.git_state(folder, kinds)), strict=True))

    def _post(
        self, spec: "SpecLike", code: str | Path | None, parameters: Answer, key: str | None = None
    ) -> Answer:
        from stabgap.spec.extends import load

        document = load(spec)
        if code is not None:
            parameters = parameters | self._stored(Path(code).expanduser(), document)
        sent = {"params": parameters, "headers": {"Idempotency-Key": key or str(uuid.uuid4())}}
        return self._json("POST", "/v1/experiments", json=document, **sent)

    def check(self, spec: "SpecLike", *, code: str | Path | None = None) -> Answer:
        """Return the `runs` that `submit` would queue with these arguments, and an `estimate`."""
        return self._post(spec, code, {"dry_run": True})

    def experiment(self, experiment: int | Answer) -> Answer:
        """Return an experiment as it is now, with its runs."""
        return self._json("GET", f"/v1/experiments/{_id(experiment)}")

    def run(self, run: int | Answer) -> Answer:
        """Return a run as it is now, with its resolved spec and its attempts."""
        return self._json("GET", f"/v1/runs/{_id(run)}")

    def cancel(self, experiment: int | Answer) -> Answer:
        """Stop an experiment's waiting and running runs. Their rows and checkpoints stay."""
        return self._json("POST", f"/v1/experiments/{_id(experiment)}/cancel")

    def wait(self, experiment: int | Answer, timeout: float | None = None) -> Answer:
        """Return the experiment once all its runs have ended; its `status` says how.

        Raises `TimeoutError` if that takes more than `timeout` seconds.
        """
        path, brief = f"/v1/experiments/{_id(experiment)}", {"with_runs": False}
        began = time.monotonic()
        limit = began + (math.inf if timeout is None else timeout)

        def ended() -> Answer | None:
            # Its runs, which may be thousands, are fetched only once they have ended.
            if self._json("GET", path, params=brief)["status"] not in ENDED:
                return None
            return found if (found := self.experiment(experiment))["status"] in ENDED else None

        def keep_time(*_: object) -> None:
            if time.monotonic() >= limit:
                raise TimeoutError(f"experiment {_id(experiment)} has not ended after {timeout} s")

        while not (found := _while_away(before_sleep=keep_time)(ended)):
            keep_time()
            pause = _while_away(before_sleep=keep_time)(
                self._pause, experiment, time.monotonic() - began
            )
            time.sleep(max(0, min(pause, limit - time.monotonic())))
        return found

    def _pause(self, experiment: int | Answer, waited: float) -> float:
        """Return how long to wait before asking again. Each question slows a local run."""
        if waited < _LONGEST_PAUSE_SECONDS:
            return 0.1 + waited / 10
        wanted = {"experiment_id": _id(experiment), "status": "running", "limit": 1}
        runs = self._json("GET", "/v1/runs", params=wanted)["items"]
        left: float | None = (runs[0]["progress"] or {}).get("seconds_left") if runs else None
        return 1 if left is None else min(max(left / 2, 0.25), _LONGEST_PAUSE_SECONDS)

    def follow(self, run: int | Answer) -> Iterator[Event]:
        """Yield a run's events from its start until it ends, reconnecting where it left off."""
        path, cursor = f"/v1/runs/{_id(run)}/events", "0"
        while True:
            response = _while_away()(self._open, path, headers={"Last-Event-ID": cursor})
            with closing(response), suppress(httpx.TransportError):
                if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
                    raise ServiceError(
                        f"{_without_login(response.url)} sent no events; is it stabgap?"
                    )
                for sent in EventSource(response).iter_sse():
                    cursor = sent.id or cursor
                    if sent.event == "end":
                        return
                    if sent.data:
                        yield Event(sent.event, sent.json())  # type: ignore[arg-type]
            time.sleep(0.5)

    def results(self, experiment: int | Answer) -> "pandas.DataFrame":
        """Return the final figures: a row for each succeeded run and classifier."""
        return _frame(self._json("GET", f"/v1/experiments/{_id(experiment)}/results")["items"])

    def metrics(self, run: int | Answer) -> "pandas.DataFrame":
        """Return a row for each of a run's evaluations and classifiers."""
        return self._measured(run, "metrics", events.MetricsRow)

    def scalars(self, run: int | Answer) -> "pandas.DataFrame":
        """Return what a run's `evaluation.metrics` measured, and what its method logged."""
        return self._measured(run, "scalars", events.ScalarRow)

    def class_metrics(self, run: int | Answer) -> "pandas.DataFrame":
        """Return a row for each class, classifier and task's end."""
        return self._measured(run, "class_metrics", events.ClassMetricsRow)

    def switches(self, run: int | Answer) -> "pandas.DataFrame":
        """Return how far accuracy on the old tasks fell in each later task, and when it came back.

        There is a row for each ended task from the second, classifier and cadence.
        """
        return self._measured(run, "switches", events.SwitchRow)

    def drop_parts(self, run: int | Answer) -> "pandas.DataFrame":
        """Return the parts of the head's fall: a row for each evaluation, view and part."""
        return self._measured(run, "drop_parts", events.DropPartRow)

    def sql(self, query: str) -> "pandas.DataFrame":
        """Run one SELECT, and return all of its rows.

        Raises `SpecError` if the answer would pass the service's limit on rows or bytes.
        """
        answer = self._json("POST", "/v1/sql", json={"query": query})
        return _frame(answer["rows"], answer["columns"])

    @overload
    def report(
        self, *experiments: int | Answer, format: None = None, **options: Any
    ) -> "pandas.DataFrame": ...
    @overload
    def report(self, *experiments: int | Answer, format: str, **options: Any) -> str: ...
    def report(
        self, *experiments: int | Answer, format: str | None = None, **options: Any
    ) -> "pandas.DataFrame | str":
        """Return the means over seeds or, with `against`, the paired differences, as fractions.

        Args:
            experiments: One or more experiments.
            format: Return text in this format, such as "latex", in place of a data frame.
            options: Those of `stabgap report`, such as `rows="method"`.
        """
        if not experiments:
            raise SpecError("experiments", "say which experiments to report on.")
        first, *also = map(_id, experiments)
        asked = _known(options, _REPORT_OPTIONS) | {"also": also, "format": format}
        response = self.request("GET", f"/v1/experiments/{first}/report", params=asked)
        if format:
            return response.text
        found = response.json()
        if options.get("against"):
            return _frame([row for pair in found["differences"] for row in _by_measure(pair)])
        pivot = found["pivot"]
        return _frame(pivot["rows"], pivot["columns"]) if pivot else _frame(found["summary"])

    def figure(
        self,
        *experiments: int | Answer,
        kind: str = "accuracy",
        format: str = "svg",
        **options: Any,
    ) -> bytes:
        """Draw a figure, and return the content of its file.

        Args:
            experiments: The experiments to draw, unless `options` name a `run`.
            kind: Which figure, as in `stabgap plot --kind`.
            format: "svg", "png" or "pdf".
            options: The others of `stabgap plot`, such as `width="column"` or `y_range=(0, 100)`.
                `label` may be a mapping from names to their labels.
        """
        asked = _known(options, _FIGURE_OPTIONS)
        if isinstance(labels := asked.get("label"), Mapping):
            asked["label"] = [f"{name}={label}" for name, label in labels.items()]
        asked |= {key: _id(asked[key]) for key in ("run", "reference_run") if key in asked}
        asked["experiment"] = list(map(_id, experiments))
        return self.request("GET", f"/v1/figures/{kind}", params=asked | {"format": format}).content

    def _measured(self, run: int | Answer, table: str, shape: type) -> "pandas.DataFrame":
        found = list(self.pages(f"/v1/runs/{_id(run)}/{table}", limit=10_000))
        return _frame(found, None if found else ["run_id", *shape.__annotations__])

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
            options["params"] = _without_none(parameters)
        spent = isinstance(options.get("content"), Iterator)  # it would be sent empty
        with self._reaching():
            return _while_busy(spent=spent)(
                lambda: _checked(self._http.request(method, path, **options))
            )

    def download(self, path: str, **parameters: Any) -> Iterator[bytes]:
        """Yield the body at `path` in pieces, for one that is too large to hold."""
        response = _while_busy()(self._open, path, params=_without_none(parameters))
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
            where = _without_login(httpx.URL(self.url))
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
        problem, detail = {}, f"{_without_login(response.url)} answered {status}"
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


def _while_away(**options: Any) -> Retrying:
    """Return a retrier that tries again while the service restarts, or a proxy has lost it."""
    return Retrying(
        retry=retry_if_exception(may_pass),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(_PATIENCE_SECONDS),
        reraise=True,
        **options,
    )


def may_pass(error: BaseException) -> bool:
    """Tell whether an error may go away by itself."""
    hopeful = isinstance(error, ServiceError) and error.status in (None, 429, 502, 503, 504)
    return hopeful and not isinstance(error, _LastingError)


def _without_login(url: httpx.URL) -> httpx.URL:
    return url.copy_with(userinfo=b"")


def _without_none(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in parameters.items() if value is not None}


def _known(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Refuse a misspelled option, which the service would pass over."""
    for name in options:
        if name not in names:
            raise SpecError(name, f"unknown option; {suggest(name, names)}")
    return _without_none(options)


def _id(item: int | Answer) -> int:
    return int(item["id"] if isinstance(item, dict) else item)


def _by_measure(difference: Answer) -> Iterator[Answer]:
    """Yield a row for each measure of a report's difference, with the names of its two sides."""
    sides = {key: value for key, value in difference.items() if isinstance(value, str)}
    for measure, interval in difference.items():
        if measure not in sides and interval["n"]:
            yield sides | {"measure": measure} | interval


def _frame(items: Sequence[Any], columns: Sequence[str] | None = None) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(list(items), columns=None if columns is None else list(columns))
