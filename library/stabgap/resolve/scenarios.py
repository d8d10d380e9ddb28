"""Checks that a spec's scenario and `training.online` fit its method and its other settings."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.methods.base import Method, Setting, supports
from stabgap.scenarios.scenario import SPLIT_KEYS, Scenario
from stabgap.spec.schema import RunSpec
from stabgap.spec.split import check_tasks, classes_used

ONLINE_DEFAULTS = {"training.epochs": 1, "training.schedule": "constant"}
_ONE_PASS, _BOUNDARY = "makes one pass", "makes no use of where a task starts"
_ONLINE = {
    "epochs": ((1,), _ONE_PASS),
    "first_task_epochs": ((None, 1), _ONE_PASS),
    "milestones": ((None,), "keeps one learning rate"),
    "schedule": (("constant",), "keeps one learning rate"),
    "warmup_epochs": ((0,), "keeps one learning rate"),
    "head_warmup_epochs": ((0,), _BOUNDARY),
    "softmax": (("seen",), _BOUNDARY),
}
_NEEDS: dict[Setting, tuple[str, str]] = {
    "task_labels": ("scenario.name", "keep an image's loss to the classes of its own task"),
    "shared_classes": ("scenario.name", "work with tasks that share classes"),
    "online": ("training.online", "work in one pass, without the tasks' boundaries"),
}


def scenario_of(spec: RunSpec) -> Scenario:
    scenario: Scenario = registry.find("scenario", spec.scenario.name).component(spec)
    return scenario


def outline(spec: RunSpec, available: int | None) -> list[int] | None:
    """Return and check how many classes each task brings, if that is known without the data."""
    sizes = scenario_of(spec).outline(classes_used(spec, available) if available else None)
    if sizes and available:
        check_tasks(spec, sizes)
    return sizes


def fitting_defaults(
    defaults: Mapping[str, Any], scenario: type[Scenario], *, online: bool
) -> Mapping[str, Any]:
    """Return a method's defaults, without a softmax that this scenario would refuse."""
    if online or scenario.gives_task or scenario.task_classes != "new":
        return {key: value for key, value in defaults.items() if key != "training.softmax"}
    return defaults


def check_support(method: type[Method], name: str, scenario: type[Scenario], online: bool) -> None:
    asked: dict[Setting, bool] = {
        "task_labels": scenario.gives_task,
        "shared_classes": scenario.task_classes != "new",
        "online": online,
    }
    needs = [setting for setting, needed in asked.items() if needed]
    if not (lacking := [setting for setting in needs if not supports(method, [setting])]):
        return
    field, ability = _NEEDS[lacking[0]]
    able = [e.name for e in registry.entries("method") if supports(e.component, needs)]
    reason = f"{name} does not list {lacking[0]!r} in its `supports`, so it cannot {ability}"
    raise SpecError(field, f"{reason}; use one of {', '.join(able)}.")


def check_scenario(spec: RunSpec) -> None:
    scenario, name = scenario_of(spec), spec.scenario.name
    for key in SPLIT_KEYS:
        if key not in scenario.reads and reduce(getattr, key.split("."), spec):
            raise SpecError(key, f"the scenario {name} would ignore this; remove it.")
    if spec.training.softmax != "seen" and (scenario.gives_task or scenario.task_classes != "new"):
        why = "always keeps to a task's own" if scenario.gives_task else "has no task of only new"
        raise SpecError("training.softmax", f"the scenario {name} {why} classes; remove this.")
    if spec.training.head_warmup_epochs and scenario.task_classes != "new":
        raise SpecError(
            "training.head_warmup_epochs",
            f"it trains the rows of a task of new classes, and {name} has none; remove it.",
        )
    scenario.check()
    if spec.training.online:
        _check_online(spec)


def _check_online(spec: RunSpec) -> None:
    for key, (allowed, rule) in _ONLINE.items():
        if (value := getattr(spec.training, key)) not in allowed:
            raise SpecError(
                f"training.{key}",
                f"{value} cannot go with training.online, which {rule}; remove one of them.",
            )
    memory, name = spec.memory, spec.method.name
    if not memory.empty and not registry.find("method", name).component.fills_memory:
        raise SpecError(
            "memory",
            f"{name} fills its memory at a task's end, which training.online has no use of; "
            "remove the memory, or use er.",
        )
    if not memory.empty and not memory.streams:
        raise SpecError(
            "memory.selection",
            f"{memory.selection} chooses at a task's end, which training.online has no use of; "
            "use reservoir or balanced.",
        )
