"""Which classes fall in which task. Runs at submission when the class count is known."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from stabgap import seeds
from stabgap.errors import SpecError, suggest
from stabgap.spec.schema import RunSpec, ScenarioConfig

ICARL_SEED = 1993


def classes_used(spec: RunSpec, available: int) -> int:
    scenario = spec.scenario
    if isinstance(order := scenario.class_order, list):
        _check_numbers(order, available)
        available = len(order)
    classes = scenario.classes or available
    if classes > available:
        raise SpecError(
            "scenario.classes", f"{classes} exceeds the {available} classes at hand; lower it."
        )
    return classes


def split_classes(spec: RunSpec, classes: int) -> list[int]:
    """Return how many classes each task has, with the tasks after `stop_after_task`."""
    sizes = _split(spec.scenario, classes)
    if sizes[0] < 2:
        raise SpecError(
            "scenario.tasks",
            "a first task of one class has zero loss and learns nothing; "
            "use fewer tasks or set scenario.first_task_classes to 2 or more.",
        )
    if spec.data.corruptions and len(spec.data.corruptions) != len(sizes) - 1:
        raise SpecError(
            "data.corruptions", f"list one for each task after the first: {len(sizes) - 1} in all."
        )
    return sizes


def check_tasks(spec: RunSpec, sizes: Sequence[int]) -> None:
    """Check the rest of the spec against the number of classes that each task brings."""
    scenario = spec.scenario
    if sizes[0] < 2:
        raise SpecError(
            "scenario", "a first task of one class has zero loss and learns nothing; give it two."
        )
    if (scenario.stop_after_task or 0) > len(sizes):
        raise SpecError("scenario.stop_after_task", f"there are {len(sizes)} tasks; lower it.")
    trained = sizes[: scenario.stop_after_task]
    if spec.evaluation.from_task > len(trained):
        raise SpecError("evaluation.from_task", f"the run has {len(trained)} tasks; lower it.")
    if (total := spec.memory.total) and total < sum(trained):
        raise SpecError(
            "memory.total",
            f"{total} cannot cover {sum(trained)} classes; use {sum(trained)} or more, or 0.",
        )


def class_order(spec: RunSpec, names: Sequence[str]) -> list[int]:
    """Return the data set's class numbers, in the order in which the run meets them."""
    match spec.scenario.class_order:
        case "natural":
            order = list(range(len(names)))
        case "shuffled":
            order = seeds.generator(spec.seed, "class order").permutation(len(names)).tolist()
        case "icarl":
            order = np.random.RandomState(ICARL_SEED).permutation(len(names)).tolist()
        case listed:
            order = [_number(item, names) for item in listed]
            _check_numbers(order, len(names))
    return order[: spec.scenario.classes]


def _split(scenario: ScenarioConfig, classes: int) -> list[int]:
    if scenario.sizes:
        if sum(scenario.sizes) != classes:
            raise SpecError(
                "scenario.sizes",
                f"they add up to {sum(scenario.sizes)} but there are {classes} classes; "
                "change them, or use fewer classes with scenario.classes.",
            )
        return scenario.sizes
    first = [scenario.first_task_classes] if scenario.first_task_classes else []
    rest = classes - sum(first)
    if first and (rest < 1 or scenario.tasks == 1):
        raise SpecError(
            "scenario.first_task_classes",
            f"it must leave a later task some of the {classes} classes; lower it or add tasks.",
        )
    tasks = scenario.tasks or min(5, len(first) + (rest + 1) // 2)
    later = tasks - len(first)
    if later > rest:
        most = rest + len(first)
        raise SpecError(
            "scenario.tasks", f"{classes} classes cannot fill {tasks} tasks; use {most} or fewer."
        )
    return first + [rest // later + (i < rest % later) for i in range(later)]


def _number(item: int | str, names: Sequence[str]) -> int:
    if isinstance(item, int):
        if str(item) in names and names.index(str(item)) != item:
            raise SpecError(
                "scenario.class_order",
                f"{item} could be a position or the class named {item}; "
                f'list names, in quotes, as in "{item}".',
            )
        return item
    for name in (item, unicodedata.normalize("NFC", item)):
        if name in names:
            return names.index(name)
    raise SpecError("scenario.class_order", f"no class is named {item!r}; {suggest(item, names)}")


def _check_numbers(order: Sequence[int | str], available: int) -> None:
    if len(order) < 2 or len(set(order)) < len(order):
        raise SpecError("scenario.class_order", "list two or more classes, each once.")
    if bad := [item for item in order if isinstance(item, int) and not 0 <= item < available]:
        raise SpecError(
            "scenario.class_order",
            f"there is no class {bad[0]}; use 0 to {available - 1}, or a name in quotes.",
        )
