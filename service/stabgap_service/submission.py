"""Checking a posted spec against what is installed, and storing it."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sqlalchemy import exc

from stabgap import registry
from stabgap.errors import DataError, SpecError
from stabgap.spec.expand import SpecWarning, expand
from stabgap.spec.parse import Document
from stabgap.spec.sections import RunSpec
from stabgap_service.db.database import Database
from stabgap_service.errors import ConflictError
from stabgap_service.plugin_loader import PluginLoader
from stabgap_service.store import experiments, runs
from stabgap_service.store.experiments import Variant

log = logging.getLogger("stabgap.api")


@dataclass(frozen=True)
class Plan:
    """A run for each seed and variant."""

    variants: list[Variant]
    seeds: list[int]


def in_words(warning: SpecWarning) -> str:
    return f"{warning['field']}: {warning['message']}"


class Submissions:
    def __init__(self, database: Database, *, confined: bool) -> None:
        """`confined` keeps paths inside the data root, for a service that others can reach."""
        self.database, self.settings, self.confined = database, database.settings, confined
        self._plugins = PluginLoader(self.settings)

    def catalog(self) -> Mapping[str, Any]:
        """What is installed. Raises `SetupError` for a plug-in that fails or hangs."""
        with self._plugins.loaded():
            from stabgap.resolve.catalog import describe

            return describe()

    def plan(self, document: Document) -> Plan:
        with self._plugins.loaded():
            from stabgap.resolve.runs import resolve

            resolved, warnings = resolve(document, self.settings.data_root), _warnings(document)
            variants = [
                Variant(
                    label,
                    run.spec.model_dump(mode="json"),
                    registry.find("backbone", run.spec.model.backbone).component.cpus,
                    run.overrides,
                    warnings[label],
                )
                for label, run in {run.variant: run for run in resolved}.items()
            ]
        self._confine([run.spec for run in resolved[: len(variants)]])
        return Plan(variants, list(dict.fromkeys(run.spec.seed for run in resolved)))

    def submit(self, document: Document, key: str | None, owner: str | None = None) -> int:
        if key and (earlier := self._earlier(key, owner, document)):
            return earlier
        plan = self.plan(document)
        try:
            with self.database.write() as conn:
                return experiments.create(conn, document, plan.variants, plan.seeds, key, owner)
        except exc.IntegrityError:  # the same key, in a request that raced this one
            if key and (earlier := self._earlier(key, owner, document)):
                return earlier
            raise

    def add_seeds(self, experiment_id: int, seeds: list[int]) -> None:
        with self.database.read() as conn:
            posted = experiments.require(conn, experiment_id)["spec"]
            if experiments.is_imported(conn, experiment_id):
                raise ConflictError(
                    f"experiment {experiment_id} was imported, so this service does not train it; "
                    "train the new seeds where the others were, and import them."
                )
            variants = experiments.stored_variants(conn, experiment_id)
        self._check_stored([variant.spec for variant in variants])
        with suppress(SpecError):  # an earlier release took it, and its stored runs are sound
            warnings = _warnings(posted)
            variants = [replace(v, warnings=warnings.get(v.label, ())) for v in variants]
        with self.database.write() as conn:
            experiments.add_seeds(conn, experiment_id, variants, seeds)

    def check_analysable(self, run_id: int) -> None:
        """An imported run's spec comes from elsewhere, and has passed no check here."""
        with self.database.read() as conn:
            if not (run := runs.get(conn, run_id))["imported"]:
                return
            runs.stored_weights(conn, run_id, None)
        try:
            self._check_stored([run["spec"]])
        except SpecError as error:
            raise ConflictError(
                f"run {run_id} was imported, and this service cannot run its spec: {error}"
            ) from None

    def _earlier(self, key: str, owner: str | None, document: Document) -> int | None:
        with self.database.read() as conn:
            return experiments.submitted_before(conn, key, owner, document)

    def _check_stored(self, specs: list[Document]) -> None:
        with self._plugins.loaded():
            from stabgap.resolve.runs import resolve_stored

            self._confine([resolve_stored(spec) for spec in specs])

    def _confine(self, specs: list[RunSpec]) -> None:
        if self.confined:
            paths = {spec.data.path or spec.data.name: "data.path" for spec in specs}
            paths |= {f: "model.pretrained" for spec in specs if (f := spec.model.weights_file)}
            for path, field in paths.items():
                _keep_in_root(field, path, self.settings.data_root)


def _warnings(document: Document) -> dict[str, list[str]]:
    return {v.label: list(map(in_words, v.warnings)) for v in expand(document)[0]}


def _keep_in_root(field: str, path: str, root: Path) -> None:
    """By name. Only who can write in the root can put a link there, and workers may see others."""
    from stabgap.data.source import locate

    real_root, place = os.path.realpath(root), None
    with suppress(DataError):
        place = locate(path, root)
    climbs = ".." in Path(path).parts  # after a link, it would lead anywhere
    if climbs or not place or not (place.is_relative_to(root) or place.is_relative_to(real_root)):
        raise SpecError(
            field,
            f"{path} {'holds `..`, and so could be' if climbs else 'is'} outside the data root, "
            "which a service bound beyond loopback does not allow; put it, or a link to it, under "
            f"STABGAP_DATA_ROOT ({root}), and give its path from there.",
        )
    if not (target := Path(os.path.realpath(place))).is_relative_to(real_root):
        log.warning("%s: %s follows a link out of the data root, to %s", field, path, target)
