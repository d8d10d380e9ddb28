"""Every reading of a form that an earlier release stored. Each is applied once, on load."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from stabgap.errors import SpecError
from stabgap.spec.expand import Variant, expand, tuning_of
from stabgap.spec.keys import MEMORY_SIZES, FlatSpec, as_mapping, flatten, nest, tidy_keys
from stabgap.spec.parse import Document
from stabgap.spec.schema import SECTIONS

if TYPE_CHECKING:
    from stabgap.runs.schema import EventLine, RunHeader

SPEC_FORMAT = 2
"""Of a posted spec. In format 1, sections did not merge and some defaults were others."""
_NAMED_NO_PHASE = {
    *("agem", "aper", "coda_prompt", "derpp", "dualprompt", "er", "er_ace", "ewc", "exploit"),
    *("fetril", "finetune", "gdumb", "gem", "icarl", "inflora", "joint", "l2p", "lucir", "lwf"),
    *("mas", "mir", "pass", "ranpac", "retrain", "sgm", "si", "simplecil", "slca", "ssil", "wa"),
}
"""The methods whose batches are the same under either `training.seed_by`."""
_FORMER_PREDICTORS = {"icarl": "nmc", "slca": "aligned"}
_FORMER_METHOD_OPTIONS: dict[str, FlatSpec] = {
    "derpp": {"model.head_classes": "seen"},
    "dualprompt": {"method.init": "wide"},
    "l2p": {"method.init": "wide"},
    "sgm": {"method.adamw": False},
}
_PROMPT_DEFAULTS = ("model.head_init", "method.pull", "training.clip_norm")
_CHANGED_METHOD_DEFAULTS = {
    **dict.fromkeys(("agem", "derpp", "er", "ewc", "lwf", "mas", "mir", "si"), MEMORY_SIZES),
    "coda_prompt": ("model.head_init",),
    "dualprompt": (*_PROMPT_DEFAULTS, "training.lr"),
    "er_ace": (*MEMORY_SIZES, "model.head", "method.stream_weight"),
    "inflora": ("model.head_init",),
    "l2p": (*_PROMPT_DEFAULTS, "method.length", "method.chosen"),
}
"""For each method, the fields that it fills in otherwise than release 0.1 did."""
_NULL_WAS_THE_DEFAULT = {"training.clip_norm"}
_HAD_A_PADDED_CROP = {
    *("aper", "coda_prompt", "dualprompt", "inflora", "l2p", "ranpac", "simplecil", "slca"),
}
_FILE_READERS = ("image_folder", "image_list", "parquet")
_NAMED_SETS = {
    *("aircraft", "cars", "cifar10", "cifar100", "cub200", "digits", "domainnet", "fashion_mnist"),
    *("imagenet", "imagenet100", "imagenet_a", "imagenet_r", "mnist", "tiny_imagenet"),
}
_RENAMED_SUBSETS = {"lucir": "icarl", "lucir_paper": "lucir"}


def resolved_spec(spec: Document) -> Document:
    """Return a run's stored spec, with each field that it lacks at the value then in force."""
    settings = flatten(spec)
    # A user's own loop stores only part of a spec, and only today's specs have `keep_overlap`.
    if "analysis_options" not in spec or "data.keep_overlap" in settings:
        return spec
    settings.setdefault("training.softmax", "seen")
    settings.setdefault("data.interpolation", "bilinear")
    settings |= _former_options(settings)
    settings["data.keep_overlap"] = True
    dataset = settings.get("data.name")
    settings["data.legacy_reading"] = dataset not in _NAMED_SETS
    if dataset == "image_folder":
        settings.setdefault("data.class_sort", "text")
    if dataset == "imagenet100" and settings.get("data.subset") in _RENAMED_SUBSETS:
        settings["data.subset"] = _RENAMED_SUBSETS[settings["data.subset"]]
    if str(settings.get("model.backbone")).startswith("timm/"):
        settings["model.strict"] = False
    return nest(settings)


def _former_options(settings: FlatSpec) -> FlatSpec:
    """Return the newer options under which today's code computes what a stored run's did."""
    if "method.name" not in settings:  # a variant that has no stored run
        return {}
    method, scenario = settings["method.name"], settings.get("scenario.name", "class")
    former = dict(_FORMER_METHOD_OPTIONS.get(method, {}))
    if method not in _NAMED_NO_PHASE:
        former["training.seed_by"] = "phase"
    if settings.get("data.name") in ("mnist", "fashion_mnist"):
        former["data.grey"] = False
    if method in ("ewc", "si", "mas") and scenario not in ("class", "task"):
        former["method.anchor_head"] = False
    if settings.get("training.softmax") == "new":
        former["training.freeze_old_rows"] = False
    if settings.get("training.schedule") == "restarts":
        former["training.finish_restarts"] = False
    if method in _FORMER_PREDICTORS:
        # It must be one that the run scores already.
        listed = settings["evaluation.classifiers"]
        labels = [entry if isinstance(entry, str) else entry["label"] for entry in listed]
        wanted = _FORMER_PREDICTORS[method]
        former["evaluation.predictor"] = wanted if wanted in labels else labels[0]
    return former


def posted_spec(document: Document, resolved: Mapping[str, Document]) -> Document:
    """Rewrite a posted spec of format 1, so that it asks for the same settings as it did.

    Args:
        document: The spec, with any variants that were added to it.
        resolved: The spec that a run of each variant stored, by the variant's label.
    """
    top = tidy_keys(document, "")
    stated_sections = {key.partition(".")[0] for key in top}
    shared_grid = tidy_keys(as_mapping(top.get("sweep"), "sweep"), "sweep")
    bodies = {
        name: _replacing_sections(body, stated_sections, shared_grid)
        for name, body in (top.get("variants") or {"": {}}).items()
    }
    variants = expand(top | {"variants": bodies})[0]
    stored = {label: flatten(resolved_spec(spec)) for label, spec in resolved.items()}
    changed = {key for v in variants for key in _changed_defaults(v, stored.get(v.label, {}))}
    former = {v.label: _former_values(v, stored.get(v.label, {}), changed) for v in variants}

    by_name: dict[str, list[FlatSpec]] = defaultdict(list)
    for variant in variants:
        if variant.label in stored:
            by_name[variant.overrides["name"] or ""].append(former[variant.label])
    alike = all(values == listed[0] for listed in by_name.values() for values in listed)
    swept = any(_is_swept(key, v) for v in variants for key in former[v.label])
    if alike and not swept:
        bodies |= {name: bodies[name] | listed[0] for name, listed in by_name.items()}
        return top if bodies == {"": {}} else top | {"variants": bodies}

    # A sweep cannot give each of its points other values, so each point becomes a variant.
    if len(bodies) > 1 and tuning_of(top).halve_after:
        raise SpecError(
            "tuning.halve_after",
            "this spec relies on defaults that have changed, and cannot be rewritten with the same "
            "groups for halving; state the memory in it, and submit it as a new experiment.",
        )
    written_out = {}
    for variant in variants:
        body = bodies[variant.overrides["name"] or ""]
        body = {key: value for key, value in body.items() if key != "sweep"}
        written_out[variant.label] = (
            body | flatten(variant.overrides["sweep"]) | former[variant.label]
        )
    return {key: value for key, value in top.items() if key != "sweep"} | {"variants": written_out}


def _is_swept(key: str, variant: Variant) -> bool:
    """Return whether the variant's sweep sets this key, or its whole section."""
    return not variant.overrides["sweep"].keys().isdisjoint({key, key.partition(".")[0]})


def _replacing_sections(body: Any, stated_sections: set[str], shared_grid: FlatSpec) -> Document:
    """Rewrite a variant so that its sections, and the swept ones, start from the defaults."""
    changes = tidy_keys(as_mapping(body, "variants"), "variants")
    grid = shared_grid | tidy_keys(as_mapping(changes.get("sweep"), "sweep"), "sweep")
    for section in SECTIONS:
        if section in grid:
            changes = {k: v for k, v in changes.items() if k.partition(".")[0] != section}
        if section in stated_sections and (section in grid or section in changes):
            changes = flatten({section: changes.get(section)}) | changes | {section: {}}
    return changes


def _changed_defaults(variant: Variant, stored: FlatSpec) -> set[str]:
    """Return the keys that today's defaults might fill in otherwise than this run has them."""
    method = stored.get("method.name", "")
    keys = {"data.class_sort", "evaluation.first_steps"} & stored.keys()
    keys.update(_former_options(stored), _CHANGED_METHOD_DEFAULTS.get(method, ()))
    if stored.get("model.pretrained"):
        keys |= {"data.interpolation", "model.strict"} & stored.keys()
        if method in _HAD_A_PADDED_CROP and stored.get("data.pad"):
            keys |= {"data.augment", "data.pad"}
    if stored.get("data.name") in _FILE_READERS:
        keys.add("data.name")
    keys -= variant.settings.keys()
    if stored.get("data.subset") in _RENAMED_SUBSETS.values():  # even a stated name has changed
        keys.add("data.subset")
    return keys


def _former_values(variant: Variant, stored: FlatSpec, keys: set[str]) -> FlatSpec:
    """Return the stored values of those keys, where the variant does not state them."""
    nulls = _NULL_WAS_THE_DEFAULT & stored.keys()
    values = {k: stored[k] for k in sorted(keys) if stored.get(k) is not None or k in nulls}
    return {
        key: value
        for key, value in values.items()
        if key not in variant.settings or (key == "data.subset" and variant.settings[key] != value)
    }


def tensor_file(tensors: dict[str, Any], header: dict[str, Any]) -> None:
    """Bring the content of a file of format 1 or 2 up to date, in place."""
    # A fingerprint that was not recorded cannot be checked.
    header.setdefault("data", None)
    header.setdefault("content", None)
    if "place" not in header:  # weights, not a checkpoint
        return
    header.setdefault("logbook", {"names": [], "sums": {}})
    header["place"].setdefault("seconds", {})
    for name in [name for name in tensors if name.startswith("evaluator/ema/")]:
        tensors[name.removeprefix("evaluator/")] = tensors.pop(name)

    means = tensors.pop("means")
    if len(means):
        tensors["evaluator/exported/means"] = means
        if "evaluator" not in header and "nmc/epoch" in header["series"]:
            # The first release kept no other state of a classifier. nmc follows only the head.
            tensors[f"evaluator/classifiers/{int('head/epoch' in header['series'])}/means"] = means

    for series in header["series"].values():
        if "anytime" in series:  # the mean, where there is now the sum
            series["area"] = series.pop("anytime") * (series["step"] or series["evaluations"])
        # The first release remembered only baselines and minima, and so only the last task's
        # accuracy at its own end.
        series.setdefault("whole", False)
        series.setdefault("learned", series["baseline"][-1:])
        # Inside a task the switch's history is only in the stored rows, which fill `switches`.
        if header["place"]["ended"]:
            series.setdefault("switch_step", header["place"]["step"])


def format_1_header(header: "RunHeader") -> "RunHeader":
    """Mark the posted spec as older text. It stays as typed, so `train` knows the same command."""
    return header.model_copy(update={"spec_format": 1})


def format_1_lines(lines: Iterable["EventLine"]) -> Iterator["EventLine"]:
    """Leave out the `finished` that a Monitor wrote when it was closed in the middle of a task."""
    task_ended = False
    for line in lines:
        if line.event.kind in ("classes", "evaluation", "stage"):
            task_ended = line.event.kind == "stage"
        if task_ended or line.event.kind != "finished":
            yield line


def wandb_record(stored: dict[str, Any], run_key: str) -> dict[str, Any]:
    """Return what `sync` noted of a W&B run. It used to note only each curve's length."""
    if "curves" in stored:
        return stored
    return {"id": run_key, "curves": {name: [points, None] for name, points in stored.items()}}
