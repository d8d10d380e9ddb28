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

from stabgap import rows
from stabgap.connection import Answer, Connection, given, outlasting, shown
from stabgap.errors import ServiceError, SpecError, suggest
from stabgap.events import ENDED, Event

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
    """By default it finds the service and its token as the command line does.

    With none running it starts one on the home folder, until `close` or this process's end.

    A bad spec or query raises `SpecError`; any other refusal raises `ServiceError`. A request
    that finds the service busy is sent again, for up to two minutes.
    """

    def submit(
        self,
        spec: "SpecLike",
        *,
        idempotency_key: str | None = None,
        code: str | Path | None = None,
    ) -> Answer:
        """Queue a mapping, JSON or YAML text, or a file. Returns the experiment, with its runs.

        `code` is a folder whose Python files are stored with the experiment; it runs that copy.
        """
        return self._post(spec, self._stored(code), idempotency_key)

    def rerun(
        self,
        experiment: int | Answer,
        *overrides: str,
        code: str | Path | None = None,
        best: bool | str = False,
    ) -> Answer:
        """A new experiment with an old one's spec, seeds and stored code, unless given new code.

        Each override reads as on the command line: `"training.lr=0.01"`. With `best`, only each
        sweep's best variant is trained, for the test split. It may name the deciding classifier.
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
        """The `runs` that `submit` would queue, and their `estimate`. Nothing is queued."""
        return self._post(spec, self._stored(code) | {"dry_run": True})

    def experiment(self, experiment: int | Answer) -> Answer:
        return self._json("GET", f"/v1/experiments/{_id(experiment)}")

    def run(self, run: int | Answer) -> Answer:
        return self._json("GET", f"/v1/runs/{_id(run)}")

    def cancel(self, experiment: int | Answer) -> Answer:
        return self._json("POST", f"/v1/experiments/{_id(experiment)}/cancel")

    def wait(self, experiment: int | Answer, timeout: float | None = None) -> Answer:
        """The experiment once all its runs have ended; see its `status`. May raise TimeoutError."""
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
        """A run's events from its start until it ends, reconnecting where it left off."""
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
        """The final figures: a row for each succeeded run and classifier."""
        return _frame(self._json("GET", f"/v1/experiments/{_id(experiment)}/results")["items"])

    def metrics(self, run: int | Answer) -> "pandas.DataFrame":
        """A row for each of a run's evaluations and classifiers."""
        return self._measured(run, "metrics", rows.MetricsRow)

    def scalars(self, run: int | Answer) -> "pandas.DataFrame":
        """What a run's `evaluation.metrics` measured, and what its method logged."""
        return self._measured(run, "scalars", rows.ScalarRow)

    def class_metrics(self, run: int | Answer) -> "pandas.DataFrame":
        """A row for each class, classifier and task's end."""
        return self._measured(run, "class_metrics", rows.ClassMetricsRow)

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
        """Means over seeds, as fractions; or the text in a `format` such as latex.

        `options` are those of `stabgap report`, such as `rows="method"`.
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
        """The content of an SVG, PNG or PDF file. `options` are those of `stabgap plot`."""
        asked = _known(options, _FIGURE_OPTIONS)
        asked |= {key: _id(asked[key]) for key in ("run", "reference_run") if key in asked}
        asked["experiment"] = list(map(_id, experiments))
        return self.request("GET", f"/v1/figures/{kind}", params=asked | {"format": format}).content

    def _measured(self, run: int | Answer, table: str, shape: type) -> "pandas.DataFrame":
        found = list(self.pages(f"/v1/runs/{_id(run)}/{table}", limit=10_000))
        return _frame(found, None if found else ["run_id", *shape.__annotations__])


def _known(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The service would pass over a misspelled one."""
    for name in options:
        if name not in names:
            raise SpecError(name, f"unknown option; {suggest(name, names)}")
    return given(options)


def _id(item: int | Answer) -> int:
    return int(item["id"] if isinstance(item, dict) else item)


def _frame(items: Sequence[Any], columns: Sequence[str] | None = None) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(list(items), columns=None if columns is None else list(columns))
