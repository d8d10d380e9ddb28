"""The answers' shapes, for /openapi.json. Routes declare them, and answer with plain `Json`."""

from typing import Any, Generic, Literal, NotRequired, TypeVar

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from stabgap_service.estimate import Estimate
from stabgap_service.reasons import Code
from stabgap_service.store import shapes

Item = TypeVar("Item")


class Page(TypedDict, Generic[Item]):
    items: list[Item]
    next: int | None


class Experiment(shapes.Experiment):
    runs: NotRequired[list[shapes.ListedRun]]


class Submitted(shapes.Experiment):
    runs: list[shapes.ListedRun]


class PlannedRun(TypedDict):
    variant: str
    seed: int
    spec: dict[str, Any]


class DryRun(TypedDict):
    id: None
    status: Literal["valid"]
    runs: list[PlannedRun]
    estimate: Estimate


class Artifacts(Page[shapes.Artifact]):
    root: str


class Answer(TypedDict):
    columns: list[str]
    rows: list[list[bool | int | float | str | None]]
    truncated: bool


@with_config(ConfigDict(extra="allow"))
class Figure(TypedDict):
    """A Vega-Lite spec, whose other keys are Vega-Lite's to define."""

    datasets: dict[str, list[dict[str, Any]]]
    usermeta: dict[str, Any]


@with_config(ConfigDict(extra="allow"))
class Spec(TypedDict):
    """Its other keys are as they were posted."""

    name: str
    tags: list[str]
    seeds: list[int]


class Component(TypedDict):
    name: str
    summary: str
    options: dict[str, dict[str, Any]]
    defaults: dict[str, Any]
    plugin: str | None


class Catalog(TypedDict):
    datasets: list[Component]
    backbones: list[Component]
    methods: list[Component]
    scenarios: list[Component]
    classifiers: list[Component]
    metrics: list[Component]


class Recipe(TypedDict):
    name: str
    summary: str
    text: str


class Resources(TypedDict):
    cpus: int
    gpus: int
    cpus_used: int
    gpus_used: float


class Node(Resources):
    id: str
    host: str


class Cluster(TypedDict):
    ready: bool
    reason: str | None
    reason_code: Code | None
    address: str | None
    nodes: list[Node]
    resources: Resources
    counts: dict[str, dict[str, int]]
    running: list[shapes.ListedRun]
    queue: list[shapes.ListedRun]
