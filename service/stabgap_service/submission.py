"""Checking a posted spec against what is installed, and storing it."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import exc

from stabgap import registry
from stabgap.errors import DataError, SpecError
from stabgap.spec.expand import flatten
from stabgap.spec.parse import Document
from stabgap.spec.sections import WEIGHT_FILES
from stabgap_service.db.database import Database
from stabgap_service.errors import ConflictError, SetupError
from stabgap_service.store import experiments
from stabgap_service.store.experiments import NewRun

if TYPE_CHECKING:
    from types import ModuleType


class Submissions:
    def __init__(self, database: Database, *, confined: bool) -> None:
        """`confined` keeps paths inside the data root, for a service that others can reach."""
        self.database, self.settings, self.confined = database, database.settings, confined
        self._loading = threading.Lock()

    def catalog(self) -> "ModuleType":
        """Loaded on first use, since torch takes seconds to import and reading needs none of it."""
        with self._loading:
            from stabgap.resolve import catalog, runs  # noqa: F401

            if failures := catalog.load_plugins(self.settings.plugin_names):
                raise SetupError(
                    f"{'; '.join(failures)}. Mend it, or take it out of STABGAP_PLUGINS."
                )
        return catalog

    def plan(self, document: Document) -> list[NewRun]:
        self.catalog()
        from stabgap.resolve.runs import resolve

        planned, checked = [], set()
        for run in resolve(document):
            spec = run.spec.model_dump(mode="json")
            if run.variant not in checked:
                checked.add(run.variant)
                self._check(spec)
            cpus = registry.find("backbone", run.spec.model.backbone).component.cpus
            planned.append(NewRun(run.variant, spec, cpus))
        return planned

    def submit(self, document: Document, key: str | None) -> int:
        if key and (earlier := self._earlier(key, document)):
            return earlier
        planned = self.plan(document)
        try:
            with self.database.write() as conn:
                return experiments.create(conn, document, planned, key)
        except exc.IntegrityError:  # the same key, in a request that raced this one
            if key and (earlier := self._earlier(key, document)):
                return earlier
            raise

    def add_seeds(self, experiment_id: int, seeds: list[int]) -> None:
        with self.database.read() as conn:
            variants = experiments.variants(conn, experiment_id)
        self.catalog()
        for variant in variants:
            self._check(variant.spec)
        with self.database.write() as conn:
            experiments.add_seeds(conn, experiment_id, seeds)

    def _earlier(self, key: str, document: Document) -> int | None:
        with self.database.read() as conn:
            return experiments.submitted_before(conn, key, document)

    def _check(self, spec: dict[str, Any]) -> None:
        settings = flatten(spec)
        for kind, field in registry.NAME_FIELDS.items():
            entry = registry.find(kind, settings[field])
            if entry.edited():
                raise ConflictError(
                    f"the plug-in behind the {kind} {entry.name} was edited after the service "
                    "loaded it; restart the service to use the new code."
                )
        if self.confined:
            self._confine("data.path", settings["data.path"] or settings["data.name"])
            if str(weights := settings["model.pretrained"]).lower().endswith(WEIGHT_FILES):
                self._confine("model.pretrained", weights)

    def _confine(self, field: str, path: str) -> None:
        from stabgap.data.prepare import locate

        root = self.settings.data_root
        try:
            # By name: a link inside the root is the administrator's, but `..` could climb out.
            inside = ".." not in Path(path).parts and locate(path, root).is_relative_to(root)
        except DataError:
            inside = False
        if not inside:
            raise SpecError(
                field,
                f"{path} is outside the data root, which a service bound beyond loopback does not "
                f"allow; put it under STABGAP_DATA_ROOT ({root}).",
            )
