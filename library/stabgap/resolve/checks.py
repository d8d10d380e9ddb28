"""Refusing a spec whose data, backbone, method, scenario and classifiers do not fit each other."""

from collections.abc import Sequence
from operator import attrgetter

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.evaluation.entries import classifier_entries
from stabgap.evaluation.explainer import check_explainable
from stabgap.methods.base import Method, Support, supports
from stabgap.methods.softmax import refuse_other_softmax
from stabgap.resolve.input_kinds import check_inputs
from stabgap.scenarios.scenario import SPLIT_KEYS, Scenario
from stabgap.spec.schema import RunSpec
from stabgap.spec.split import check_tasks, classes_used

_ONE_PASS, _BOUNDARY = "makes one pass", "makes no use of where a task starts"
_ONLINE = {
    "epochs": ((1,), _ONE_PASS),
    "first_task_epochs": ((None, 1), _ONE_PASS),
    "first_task_milestones": ((None,), "keeps one learning rate"),
    "first_task_weight_decay": ((None,), _BOUNDARY),
    "milestones": ((None,), "keeps one learning rate"),
    "schedule": (("constant",), "keeps one learning rate"),
    "warmup_epochs": ((0,), "keeps one learning rate"),
    "head_warmup_epochs": ((0,), _BOUNDARY),
    "softmax": (("seen",), _BOUNDARY),
    "optimizer_state": (("keep",), _BOUNDARY),
    "shrink": ((1,), _BOUNDARY),
    "perturb": ((0,), _BOUNDARY),
}
_NEEDS: dict[Support, tuple[str, str]] = {
    "task_labels": ("scenario.name", "keep an example's loss to the classes of its own task"),
    "shared_classes": ("scenario.name", "work with tasks that share classes"),
    "online": ("training.online", "work in one pass, without the tasks' boundaries"),
}


def check_run(spec: RunSpec) -> None:
    """Refuse a spec whose sections do not fit each other."""
    data, model = spec.data, spec.model
    dataset = registry.find("dataset", data.name).component
    backbone = registry.find("backbone", model.backbone).component
    if dataset.needs_path and not data.path:
        raise SpecError("data.path", f"{data.name} reads your own files; say where they are.")
    lacks_validation = dataset.classes and not (data.validation or dataset.has_validation)
    if spec.evaluation.split == "validation" and lacks_validation:
        raise SpecError("evaluation.split", "there is no validation split; set data.validation.")
    if (side := data.size or dataset.side) and side < backbone.least_size:
        least = backbone.least_size
        raise SpecError("data.size", f"{model.backbone} needs {least} pixels or more; set it.")
    if model.pretrained and not backbone.can_be_pretrained:
        raise SpecError("model.pretrained", f"{model.backbone} has no such weights; remove this.")
    if model.pretrained and getattr(model, "stem", None) == "cifar":
        raise SpecError("model.stem", "pretrained weights fit the imagenet stem; remove this.")
    for saving in ("micro_batch_size", "activation_checkpointing"):
        if spec.training.compile and getattr(spec.training, saving):
            raise SpecError(
                f"training.{saving}", "this cannot go with training.compile; remove one of them."
            )
    if spec.evaluation.explain:
        check_explainable(classifier_entries(spec.evaluation.classifiers), "evaluation.explain")
    check_inputs(spec)
    _check_scenario(spec)
    check_method(spec, outline(spec, dataset.classes))


def check_method(spec: RunSpec, sizes: Sequence[int] | None) -> None:
    """Refuse a spec that its method cannot run.

    The worker calls this again with the tasks' `sizes`, since only it can see a user's data.
    """
    name, method = spec.method.name, registry.find("method", spec.method.name).component
    backbone = registry.find("backbone", spec.model.backbone).component(spec.model)
    if method.needs_memory and spec.memory.empty:
        raise SpecError("memory", f"{name} needs exemplars; set memory.per_class or memory.total.")
    if spec.model.head not in method.heads:
        raise SpecError(
            "model.head", f"{name} cannot use {spec.model.head}; use {method.heads[0]}."
        )
    if backbone.stages < method.least_stages:
        raise SpecError(
            "model.backbone",
            f"{name} works on a backbone's stages, and {spec.model.backbone} has none; "
            "use a ResNet or small, or on vectors mlp.",
        )
    if spec.memory.streams and method.needs_memory and not method.fills_memory:
        raise SpecError(
            "memory.selection",
            f"a reservoir can lose a class, and {name} needs exemplars of each; "
            "use random or herding.",
        )
    if method.ignores_softmax:
        refuse_other_softmax(spec, method.ignores_softmax)
    method.check(spec, sizes)
    _check_classifiers(spec, sizes)


def _check_classifiers(spec: RunSpec, sizes: Sequence[int] | None) -> None:
    """Refuse a classifier that the backbone or the memory cannot serve."""
    backbone, scenario = spec.model.backbone, spec.scenario
    stages = registry.find("backbone", backbone).component(spec.model).layers
    one_task = 1 in (scenario.stop_after_task, len(sizes) if sizes else scenario.tasks)
    task_classes = registry.find("scenario", scenario.name).component.task_classes
    all_at_hand = one_task or task_classes == "same"
    for config in classifier_entries(spec.evaluation.classifiers):
        field = f"{registry.LIST_FIELDS['classifier']}.{config.name}"
        if config.layer and config.layer > stages:
            raise SpecError(
                f"{field}.layer",
                f"{backbone} has no stage {config.layer}; its last is {stages}. "
                "Lower it, or remove it for the final features.",
            )
        copes = all_at_hand or registry.find("classifier", config.name).component.keeps_classes
        if config.fit_on == "memory" and spec.memory.empty:
            raise SpecError(
                f"{field}.fit_on",
                f"{config.label} is fitted on the exemplars, and this run keeps none; "
                "give it a memory, or use nmc.",
            )
        if config.fit_on == "available" and spec.memory.empty and not copes:
            raise SpecError(
                f"{field}.fit_on",
                f"without a memory, {config.label} would have no features of earlier classes; "
                f"write {{name: {config.name}, fit_on: stored}}, or `seen` for an oracle.",
            )


def _scenario_of(spec: RunSpec) -> Scenario:
    scenario: Scenario = registry.find("scenario", spec.scenario.name).component(spec)
    return scenario


def outline(spec: RunSpec, available: int | None) -> list[int] | None:
    """Return and check how many classes each task brings, if that is known without the data."""
    sizes = _scenario_of(spec).outline(classes_used(spec, available) if available else None)
    if sizes and available:
        check_tasks(spec, sizes)
    return sizes


def check_support(method: type[Method], name: str, scenario: type[Scenario], online: bool) -> None:
    asked: dict[Support, bool] = {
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


def _check_scenario(spec: RunSpec) -> None:
    scenario, name = _scenario_of(spec), spec.scenario.name
    for key in SPLIT_KEYS:
        if key not in scenario.reads and attrgetter(key)(spec):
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
