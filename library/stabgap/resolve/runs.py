"""From a posted spec to its runs, each with every default filled in and checked."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stabgap import registry
from stabgap.data.readers import reader_for
from stabgap.errors import SpecError
from stabgap.evaluation.entries import as_stored, metric_entries, with_predictor
from stabgap.formats import upgrade
from stabgap.methods.softmax import refuse_one_class_tasks
from stabgap.optimizers import optimizer_config, resolved_optimizer
from stabgap.resolve import catalog  # noqa: F401 (it registers the built-ins)
from stabgap.resolve.checks import check_method as check_method
from stabgap.resolve.checks import check_run, check_support, outline
from stabgap.resolve.input_kinds import fill_first_defaults
from stabgap.resolve.weights import located_backbone
from stabgap.spec.command import COMMAND_KEYS, TRAINING_KEYS, CommandSpec, as_words, is_command
from stabgap.spec.expand import Overrides, Variant, check_size, expand
from stabgap.spec.keys import KIND_OF, MEMORY_SIZES, FlatSpec, flatten, nest
from stabgap.spec.parse import Document
from stabgap.spec.schema import SECTIONS, Evaluation, Resources, RunSpec, Training
from stabgap.spec.section import Section, build

_ONLINE_DEFAULTS = {
    "training.epochs": 1,
    "training.schedule": "constant",
    "training.optimizer_state": "keep",
}
_YES_OR_NO = dict.fromkeys(("true", "yes", "on", "1"), True)
_YES_OR_NO |= dict.fromkeys(("false", "no", "off", "0", "none", ""), False)


class _Switch(Section):
    on: bool


@dataclass(frozen=True)
class Run:
    variant: str
    spec: RunSpec
    overrides: Overrides


def resolve(document: Document, root: Path | None = None) -> list[Run]:
    """Return a posted spec's runs, seed by seed, so that the first results cover all variants."""
    variants, seeds = resolve_variants(document, root)
    runs = []
    for seed in seeds:
        for variant, spec in variants:
            if isinstance(spec, CommandSpec):
                raise SpecError(
                    "command",
                    "a command runs through the queue, with `stabgap run SPEC --code FOLDER`. To "
                    "run it here, use `stabgap measure --out runs -- COMMAND`.",
                )
            seeded = spec.model_copy(update={"seeds": [seed]})
            runs.append(Run(variant.label, seeded, variant.overrides))
    return runs


def resolve_variants(
    document: Document, root: Path | None
) -> tuple[list[tuple[Variant, RunSpec | CommandSpec]], list[int]]:
    """Return each variant with its resolved spec, which has no seed yet, and the seeds."""
    variants, seeds = expand(document)
    resolved, spec_bytes = [], 0
    for variant in variants:
        try:
            spec = _resolve_new(variant.settings, root)
        except SpecError as error:
            if len(variants) == 1:
                raise
            named = [(field, f"{text} (variant {variant.label})") for field, text in error.problems]
            raise SpecError(*named[0], *named[1:]) from None
        resolved.append((variant, spec))
        spec_bytes += len(seeds) * len(spec.model_dump_json())
        check_size(len(seeds) * len(variants), spec_bytes)
    return resolved, seeds


def _resolve_new(settings: FlatSpec, root: Path | None) -> RunSpec | CommandSpec:
    if is_command(settings):
        return _resolve_command(settings)
    settings = {key: value for key, value in settings.items() if key != "command"}
    if stray := [key for key in settings if key.partition(".")[0] in COMMAND_KEYS]:
        raise SpecError(stray[0], "this needs a `command`; state it in the variants with one.")
    spec = _resolve(settings, root)
    # Only a new run is refused for this, so that a stored one still resumes.
    classes = registry.find("dataset", spec.data.name).component.classes
    refuse_one_class_tasks(spec, outline(spec, classes))
    return spec


def _resolve_command(settings: FlatSpec) -> CommandSpec:
    if stray := [key for key in settings if key.partition(".")[0] in TRAINING_KEYS]:
        raise SpecError(
            stray[0],
            "a command trains by its own settings, so this would have no effect; pass it in "
            "`arguments`, or set `command: null` for a variant that stabgap trains.",
        )
    document = nest(settings)
    evaluation = build(Evaluation, document.get("evaluation", {}), "evaluation")
    document["evaluation"] = _with_full_entries(evaluation)
    document["resources"] = build(Resources, document.get("resources", {}), "resources")
    document["command"] = as_words(document["command"])
    return build(CommandSpec, document)


def resolve_one(document: Document, root: Path | None = None) -> RunSpec:
    runs = resolve(document, root)
    if len(runs) > 1:
        raise SpecError(
            "seeds",
            f"this spec has {len(runs)} runs; give one variant and seed, or use the service.",
        )
    return runs[0].spec


def resolve_stored(spec: Document) -> RunSpec:
    """Check a run's stored spec, which an earlier release may have resolved."""
    return _resolve(flatten(upgrade.resolved_spec(spec)), None)


def _resolve(stated: FlatSpec, root: Path | None) -> RunSpec:
    settings = dict(stated)
    if "data.name" not in settings:
        if not (path := settings.get("data.path")):
            raise SpecError("data", "name a data set, as in `data: digits`, or give data.path.")
        settings["data.name"] = reader_for(str(path), root, settings)
    settings.setdefault("method.name", "finetune")
    settings.setdefault("scenario.name", "class")
    # Any other text names weights, and the defaults below already depend on which it is.
    if (word := str(settings.get("model.pretrained", "unstated")).lower()) in _YES_OR_NO:
        settings["model.pretrained"] = _YES_OR_NO[word]
    if settings.get("training.milestones") or settings.get("training.first_task_milestones"):
        # Any other schedule would ignore them.
        settings.setdefault("training.schedule", "step")
    dataset, method, scenario = (
        _find(kind, settings) for kind in ("dataset", "method", "scenario")
    )
    online = _settle(settings, "training.online", Training) is True
    for option in scenario.Config.model_fields:
        _settle(settings, f"scenario.{option}", scenario.Config)
    check_support(method, settings["method.name"], scenario, online)
    _fill(settings, _ONLINE_DEFAULTS if online else {})
    fill_first_defaults(settings, dataset, method)
    published = dict(method.defaults_for(settings))
    if online or scenario.gives_task or scenario.task_classes != "new":
        published.pop("training.softmax", None)  # these refuse any softmax but the usual one
    if str(settings.get("training.schedule", "step")).lower() != "step":
        published.pop("training.milestones", None)
    _fill(settings, published)
    _fill(settings, scenario.defaults_for(settings))
    if settings.get("model.pretrained"):  # a data set's tiny default has no such weights
        settings.setdefault("model.backbone", "resnet18")
    # The data set may choose the model, but pretrained weights set the input before it does.
    usual = dataset.defaults_for(settings)
    _fill(settings, {key: value for key, value in usual.items() if key.startswith("model.")})
    settings.setdefault("model.backbone", "resnet18")
    backbone = _find("backbone", settings)
    located = {"model.backbone": located_backbone(settings["model.backbone"], root)}
    _fill(settings, backbone.defaults_for(settings | located))
    _fill(settings, dataset.defaults_for(settings))
    _fill(settings, {"data.keep_overlap": dataset.published})
    _fill(settings, {"memory.per_class": 0 if online else 20})

    document, problems = nest(settings), []
    for name, shared in SECTIONS.items():
        model = _find(KIND_OF[name], settings).Config if name in KIND_OF else shared
        try:
            document[name] = build(model, document.get(name, {}), name)
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(*problems[0], *problems[1:])
    document["evaluation"] = _with_full_entries(document["evaluation"])
    training, usual_optimizer = document["training"], published.get("training.optimizer")
    optimizer = resolved_optimizer(optimizer_config(training.optimizer, usual=usual_optimizer))
    document["training"] = training.model_copy(update={"optimizer": optimizer})
    spec = build(RunSpec, document)
    check_run(spec)
    return spec


def _find(kind: str, settings: FlatSpec) -> Any:
    """Look a component up, and write its name back in the registry's spelling."""
    field = registry.NAME_FIELDS[kind]
    if not isinstance(name := settings[field], str):
        raise SpecError(field, f"give the {kind}'s name as text.")
    entry = registry.find(kind, name)
    settings[field] = entry.name + name.partition("/")[2]
    return entry.component


def _settle(settings: FlatSpec, key: str, section: type[Section]) -> Any:
    """Read a yes or no before defaults depend on it, since "false" is true to Python."""
    option = key.partition(".")[2]
    if key in settings and section.model_fields[option].annotation is bool:
        with suppress(SpecError):  # reported with the spec's other problems
            settings[key] = build(_Switch, {"on": settings[key]}).on
    return settings.get(key)


def _fill(settings: FlatSpec, defaults: Mapping[str, Any]) -> None:
    sized = any(settings.get(key) is not None for key in MEMORY_SIZES)
    for key, value in defaults.items():
        if key not in MEMORY_SIZES:
            settings.setdefault(key, value)
        elif not sized:
            settings[key] = value


def _with_full_entries(evaluation: Evaluation) -> Evaluation:
    """Return the section with the defaults of every classifier and metric filled in."""
    entries, predictor = with_predictor(evaluation.classifiers, evaluation.predictor)
    classifiers = [as_stored(config) for config in entries]
    metrics = [as_stored(config) for config in metric_entries(evaluation.metrics)]
    filled = {"classifiers": classifiers, "predictor": predictor, "metrics": metrics}
    return evaluation.model_copy(update=filled)
