"""Matching a spec's runs with the run folders that an output folder already holds.

One rule decides everything here: the seeds of a variant in one experiment have the same settings,
plug-in code, data and precision. So a run resumes, and a new seed joins, only where these are the
same. A folder that has nothing to resume is unused: a run of another spec may replace it.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stabgap import registry
from stabgap.data.kinds import kind_of
from stabgap.data.source import locate
from stabgap.errors import DataError, SpecError, some
from stabgap.resolve.catalog import plugin_digests
from stabgap.resolve.runs import resolve, resolve_stored
from stabgap.runs.events import Precision
from stabgap.runs.folder import History, read
from stabgap.runs.schema import (
    EVENTS,
    FORMAT,
    HEADER,
    FolderError,
    RunHeader,
    folder_name,
    read_lines,
)
from stabgap.spec.expand import expand
from stabgap.spec.keys import as_mapping, as_text, flatten, tidy_keys
from stabgap.spec.parse import Document
from stabgap.spec.rewrite import without_seeds

_Folders = list[tuple[Path, RunHeader]]
"""One variant's run folders and their headers, oldest first."""
_VariantFolders = dict[str, _Folders]


@dataclass(frozen=True)
class PlannedRun:
    """One run of a spec, and the folder that it trains in."""

    path: Path
    header: RunHeader
    """What the folder gets if it is new."""
    kept_settings: list[str]
    """How its settings, which are those of its variant's earlier folders, differ from today's."""

    def history(self) -> History | None:
        """Return what the folder holds of this run. If it holds another run, raise FolderError."""
        with _naming(self.path):
            if not (self.path / HEADER).exists():
                if (self.path / EVENTS).exists() and (self.path / EVENTS).stat().st_size:
                    raise FolderError(f"it has events but no {HEADER}; restore or delete it.")
                return None
            history = read(self.path)
            stored, planned = history.header, self.header
            if _identity(stored) != _identity(planned) and _is_unused(history, planned):
                return None
            if (stored.variant, stored.seed) != (planned.variant, planned.seed):
                raise _another_spec([f"its variant is {stored.variant} and its seed {stored.seed}"])
            if conflicts := _conflicts(stored, planned):
                raise _another_spec(conflicts)
            if _has_results(history):
                _check_same_code(history, planned)
            return history

    def kept_precision(self) -> Precision | None:
        """Return the precision of the run's first attempt, or else of another seed's, if any."""
        variant = self.header.variant
        folders = [
            (path, header)
            for experiment in _stored_experiments(self.path.parent, [variant])
            for path, header in experiment[variant]
            if path == self.path or header.experiment == self.header.experiment
        ]
        for path, header in sorted(folders, key=lambda folder: folder[0] != self.path):
            with suppress(FolderError):  # a damaged folder binds no other
                for line in read_lines(path, header):
                    if line.event.kind == "started":
                        started = line.event.data
                        # The first release recorded no precision, and chose fp32 on every CPU.
                        usual: Precision | None = "fp32" if started["device"] == "cpu" else None
                        return started.get("precision") or usual
        return None


def plan(posted: Document, out: Path, data_root: Path) -> list[PlannedRun]:
    """Return a spec's runs, in the order and under the name that the service would give them."""
    variants, seeds = expand(posted)
    stored = _stored_experiments(out, [variant.label for variant in variants])
    try:
        headers = _new_headers(posted, data_root)
    except SpecError:
        # Under an earlier release's defaults the same text may have been valid.
        if not (headers := _stored_headers(posted, stored, len(variants))):
            raise
    earlier = _experiment_to_join(headers, stored)
    firsts = {label: folders[0][1] for label, folders in earlier.items()}
    shared: dict[str, Any] = {"format": FORMAT}
    if firsts:
        oldest = min(firsts.values(), key=lambda header: header.created_at)
        shared |= {"experiment": oldest.experiment, "name": oldest.name}

    templates = []
    sources: dict[str, str] = {}
    for variant in variants:
        header, kept_settings = headers[variant.label].model_copy(update=shared), []
        if first := firsts.get(variant.label):
            _check_same_inputs(earlier[variant.label], header, data_root, sources)
            kept_settings = _differences(first.spec, header.spec)
            header = header.model_copy(update={"spec": first.spec})
            if without_seeds(first.posted or {}) == without_seeds(posted):
                header = header.model_copy(update={"spec_format": first.spec_format})
        templates.append((header, kept_settings))

    runs: list[PlannedRun] = []
    for seed in seeds:
        for header, kept_settings in templates:
            keys = {"seed": seed, "index": len(runs), "spec": header.spec | {"seeds": [seed]}}
            path = out / folder_name(header.variant, seed)
            runs.append(PlannedRun(path, header.model_copy(update=keys), kept_settings))
    return runs


def _new_headers(posted: Document, data_root: Path) -> dict[str, RunHeader]:
    """Make each variant's header, as it would be in an empty output folder."""
    runs = {run.variant: run for run in resolve(posted, data_root)}
    specs = {label: run.spec.model_dump(mode="json") for label, run in runs.items()}
    # Seeds do not count, so that those trained later or elsewhere join the same experiment.
    identity = {
        label: [without_seeds(specs[label]), plugin_digests(run.spec)]
        for label, run in runs.items()
    }
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    first = next(iter(runs.values())).spec
    methods = list(dict.fromkeys(run.spec.method.name for run in runs.values()))
    return {
        label: RunHeader.new(
            experiment=f"spec:{digest[:32]}",
            name=first.name or "-".join([first.data.name, *methods[:3]]),
            variant=label,
            seed=run.spec.seed,
            spec=specs[label],
            posted=posted,
            overrides=dict(run.overrides),
        )
        for label, run in runs.items()
    }


def _stored_headers(
    posted: Document, stored: list[_VariantFolders], variants: int
) -> dict[str, RunHeader]:
    """Return each variant's header from folders of this very spec, or {} if one is missing."""
    headers = {
        label: folders[0][1]
        for experiment in stored
        for label, folders in experiment.items()
        if without_seeds(folders[0][1].posted or {}) == without_seeds(posted)
    }
    return headers if len(headers) == variants else {}


def _stored_experiments(out: Path, labels: list[str]) -> list[_VariantFolders]:
    """Find the folders that `train` wrote for these variants, grouped by their experiment."""
    stems = {folder_name(label, 0).removesuffix("0") for label in labels}
    found = []
    for path in out.glob("*seed*"):
        if path.name.rstrip("0123456789") in stems:
            with suppress(FolderError):  # if the spec needs this folder, its `history` says so
                found.append((path, RunHeader.read(path)))
    experiments: dict[str, _VariantFolders] = defaultdict(dict)
    for path, header in sorted(found, key=lambda pair: pair[1].created_at):
        if header.posted and header.variant in labels:
            experiments[header.experiment].setdefault(header.variant, []).append((path, header))
    return list(experiments.values())


def _experiment_to_join(
    headers: dict[str, RunHeader], stored: list[_VariantFolders]
) -> _VariantFolders:
    """Choose the stored experiment that has most of these variants, or {} if none has any."""
    best: _VariantFolders = {}
    refusal = None
    for experiment in stored:
        alike, clash = {}, None
        for label, folders in experiment.items():
            (path, header), planned = folders[0], headers[label]
            conflicts = _conflicts(header, planned)
            # Reading events is slow, so it is left out where the headers settle the matter.
            if (conflicts or _plugins(planned)) and all(
                _is_unused(history, planned) for history in _histories(folders)
            ):
                continue
            if conflicts:
                clash = FolderError(f"{path}: {_another_spec(conflicts)}")
            else:
                alike[label] = folders
        if alike and clash:  # to join it would mix one variant, and to stay out would split another
            refusal = clash
        elif len(alike) > len(best):
            best = alike
    if refusal and not best:
        raise refusal
    return best


def _identity(header: RunHeader) -> tuple[str, str, Document]:
    return header.experiment, header.variant, header.spec


def _is_unused(history: History, planned: RunHeader) -> bool:
    """Tell whether a run never started, or saved nothing before its plug-in was edited."""
    if not history.attempts:  # as with a wrong data.path
        return True
    if _has_results(history) or not history.header.posted:
        return False
    edited = history.attempts[-1].started["plugins"] != _plugins(planned)
    return edited and not _conflicts(history.header, planned)


def _conflicts(stored: RunHeader, planned: RunHeader) -> list[str]:
    """List what makes two runs unlike. The same text is the same run, even if a default changed."""
    if stored.posted and _stated(stored) == _stated(planned):
        return []
    return _differences(stored.spec, planned.spec)


def _stated(header: RunHeader) -> list[Any]:
    """Return the parts of the posted spec that apply to the header's variant."""
    overrides = header.overrides or {}
    shared = tidy_keys(without_seeds(header.posted or {}), "")
    shared.pop("sweep", None)
    variants = as_mapping(shared.pop("variants", None), "variants")
    variant = tidy_keys(as_mapping(variants.get(overrides.get("name") or ""), ""), "variants")
    variant.pop("sweep", None)
    return [shared, variant, overrides.get("sweep")]


def _differences(stored: Document, planned: Document) -> list[str]:
    if without_seeds(stored) == without_seeds(planned):
        return []
    there, here = _settings(stored), _settings(planned)
    return [
        f"{key} is {as_text(there.get(key))[:60]} there and {as_text(here.get(key))[:60]} here"
        for key in here | there
        if there.get(key) != here.get(key)
    ]


def _settings(spec: Document) -> dict[str, Any]:
    """Return a resolved spec's dotted keys, with any that were added since it was stored."""
    with suppress(SpecError):  # it may name a plug-in that is not loaded
        spec = resolve_stored(spec).model_dump(mode="json")
    return flatten(without_seeds(spec))


def _another_spec(conflicts: list[str]) -> FolderError:
    return FolderError(
        f"it holds a run of another spec ({some(conflicts, 5)}); use another --out, or delete "
        "that folder."
    )


def _check_same_inputs(
    folders: _Folders, planned: RunHeader, data_root: Path, sources: dict[str, str]
) -> None:
    """Refuse a variant whose plug-in or data has changed since its folders were trained.

    `sources` remembers the hash of each data set, since variants mostly share one.
    """
    spec = resolve_stored(planned.spec)
    if not (spec.data.path or plugin_digests(spec)):
        return
    history = next(filter(_has_results, _histories(folders)), None)
    if history is None:
        return
    with _naming(history.path):
        _check_same_code(history, planned)
        data, then = resolve_stored(history.header.spec).data, history.attempts[-1].started
        if not (data.path and then.get("source")):
            return
        key = data.model_dump_json()
        if key not in sources:
            dataset = registry.find("dataset", data.name).component(data)
            try:
                source = dataset.load(locate(data.path, data_root))
            except DataError:  # a finished run needs no data, and any other will report this
                return
            sources[key] = kind_of(data).content_of(source, published=dataset.published)
        if sources[key] != then["source"]:
            raise FolderError(
                f"the data in {data.path} has changed since this run was trained. To train "
                "on the new data, use another --out and another `name`."
            )


def _check_same_code(history: History, planned: RunHeader) -> None:
    then, now = history.attempts[-1].started["plugins"], _plugins(planned)
    for component in then | now:
        if then.get(component) == now.get(component):
            continue
        kind, _, name = component.partition(" ")
        if file := registry.find(kind, name).file:
            change = f"{file}, or a file that it imports, has changed"
        else:
            change = "it was then a plug-in's file, which is not loaded now"
        raise FolderError(
            f"this run was trained with other code for the {component}: {change}. To train the "
            "new code, use another --out, or delete this variant's folders. To keep these "
            "results, restore the code."
        )


def _plugins(header: RunHeader) -> dict[str, str]:
    """Return today's hash of each plug-in that the header's spec uses."""
    return plugin_digests(resolve_stored(header.spec))


def _has_results(history: History) -> bool:
    """Tell whether anything of the run would count after another attempt has started."""
    return bool(history.finished or history.halved_because or history.state.checkpoints)


def _histories(folders: _Folders) -> Iterator[History]:
    for path, _ in folders:
        with _naming(path):
            history = read(path, rows="skip")
        yield history


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except FolderError as error:
        raise FolderError(f"{path}: {error}") from None
