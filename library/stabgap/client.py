"""The REST API from Python."""

import math
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import httpx
from httpx_sse import EventSource

from stabgap.connection import Answer, Connection, given, outlasting, shown
from stabgap.errors import ServiceError, SpecError, suggest
from stabgap.runs import events
from stabgap.runs.events import ENDED, Event

if TYPE_CHECKING:
    import pandas

    from stabgap.spec.parse import SpecLike

_CODE = ("code", "git_commit", "git_dirty")
_REPORT_OPTIONS = (
    "minima",
    "compare",
    "rows",
    "columns",
    "metrics",
    "classifier",
    "variant",
    "best",
)
_FIGURE_OPTIONS = (
    *("run", "variant", "classifier", "task", "task_aware", "key", "cadence", "reference_run"),
    *("width", "height", "title", "theme"),
)


class Client(Connection):
    """A client of the service, for scripts and notebooks.

    A bad spec or query raises `SpecError`; any other refusal raises `ServiceError`. A request
    that finds the service busy is sent again, for up to two minutes. Wherever an experiment or a
    run is asked for, give its id, or the dictionary that an earlier call returned.

    Args:
        url: The service's address. The default is STABGAP_URL, then the service that runs on the
            home folder. If there is none, one is started until `close` or this process's end.
        token: The default is STABGAP_TOKEN, then STABGAP_READ_TOKEN, then the home folder's.
    """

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
        """
        return self._post(spec, self._stored(code), idempotency_key)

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
        source = self._stored(code) or {key: old[key] for key in _CODE}
        return self._post(with_overrides(spec, overrides), source)

    def _winners(self, experiment: Answer, classifier: str | None) -> Any:
        if experiment["status"] not in ENDED:
            raise SpecError("best", "the experiment has not ended; wait for it, or cancel it.")
        if any(run["split"] != "validation" for run in experiment["runs"]):
            raise SpecError(
                "best",
                "this experiment was scored on test data, which must not choose a variant; "
                "tune with evaluation.split: validation.",
            )
        asked = {"best": True, "classifier": classifier}
        report = self._json("GET", f"/v1/experiments/{experiment['id']}/report", params=asked)
        if not report["best"]:
            raise SpecError("best", "no run of this experiment has succeeded.")
        return report["best"]

    def _stored(self, code: str | Path | None) -> Answer:
        """Upload a folder, and give the parameters that submit a spec with it."""
        if code is None:
            return {}
        from stabgap import stored_code

        folder = Path(code).expanduser()
        archive = stored_code.pack(stored_code.collect(folder))
        stored = self._json("POST", "/v1/code", content=archive)
        return dict(zip(_CODE, (stored["digest"], *stored_code.git_state(folder)), strict=True))

    def _post(self, spec: "SpecLike", parameters: Answer, key: str | None = None) -> Answer:
        from stabgap.spec.parse import read

        sent = {"params": parameters, "headers": {"Idempotency-Key": key or str(uuid.uuid4())}}
        return self._json("POST", "/v1/experiments", json=read(spec), **sent)

    def check(self, spec: "SpecLike", *, code: str | Path | None = None) -> Answer:
        """Return the `runs` that `submit` would queue with these arguments, and an `estimate`."""
        return self._post(spec, self._stored(code) | {"dry_run": True})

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
        limit = time.monotonic() + (math.inf if timeout is None else timeout)

        def ended() -> Answer | None:
            # Its runs, which may be thousands, are fetched only once they have ended.
            if self._json("GET", path, params=brief)["status"] not in ENDED:
                return None
            return found if (found := self.experiment(experiment))["status"] in ENDED else None

        def keep_time(*_: object) -> None:
            if time.monotonic() > limit:
                raise TimeoutError(f"experiment {_id(experiment)} has not ended after {timeout} s")

        while not (found := outlasting(before_sleep=keep_time)(ended)):
            keep_time()
            time.sleep(0.25)
        return found

    def follow(self, run: int | Answer) -> Iterator[Event]:
        """Yield a run's events from its start until it ends, reconnecting where it left off."""
        path, cursor = f"/v1/runs/{_id(run)}/events", "0"
        while True:
            response = outlasting()(self._open, path, headers={"Last-Event-ID": cursor})
            with closing(response), suppress(httpx.TransportError):
                if not response.headers.get("Content-Type", "").startswith("text/event-stream"):
                    raise ServiceError(f"{shown(response.url)} sent no events; is it stabgap?")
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
        """Return the means over seeds, as fractions.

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
            options: The others of `stabgap plot`, such as `classifier="nmc"`.
        """
        asked = _known(options, _FIGURE_OPTIONS)
        asked |= {key: _id(asked[key]) for key in ("run", "reference_run") if key in asked}
        asked["experiment"] = list(map(_id, experiments))
        return self.request("GET", f"/v1/figures/{kind}", params=asked | {"format": format}).content

    def _measured(self, run: int | Answer, table: str, shape: type) -> "pandas.DataFrame":
        found = list(self.pages(f"/v1/runs/{_id(run)}/{table}", limit=10_000))
        return _frame(found, None if found else ["run_id", *shape.__annotations__])


def _known(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Refuse a misspelled option, which the service would pass over."""
    for name in options:
        if name not in names:
            raise SpecError(name, f"unknown option; {suggest(name, names)}")
    return given(options)


def _id(item: int | Answer) -> int:
    return int(item["id"] if isinstance(item, dict) else item)


def _frame(items: Sequence[Any], columns: Sequence[str] | None = None) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(list(items), columns=None if columns is None else list(columns))
