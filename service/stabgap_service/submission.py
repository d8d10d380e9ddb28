"""Checking a posted spec against what is installed, and storing it."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, exc

from stabgap import stored_code
from stabgap.errors import DataError, SpecError
from stabgap.spec.command import CommandSpec, check_placeholders, is_command
from stabgap.spec.parse import Document
from stabgap_service import resolving
from stabgap_service.code_process import with_code
from stabgap_service.db.database import Database
from stabgap_service.errors import ConflictError, ForbiddenError
from stabgap_service.plugin_loader import PluginLoader
from stabgap_service.store import adding, code, experiments, runs, schemas

log = logging.getLogger("stabgap.api")
T = TypeVar("T")


class Submissions:
    def __init__(self, database: Database, *, confined: bool) -> None:
        """`confined` keeps paths inside the data root, for a service that others can reach."""
        self.database, self.settings, self.confined = database, database.settings, confined
        self._plugins = PluginLoader(self.settings)

    def catalog(self) -> Mapping[str, Any]:
        """Describe what is installed. Raises `SetupError` for a plug-in that fails or hangs."""
        with self._plugins.loaded():
            from stabgap.resolve.catalog import describe

            return describe()

    def check_takes_code(self) -> None:
        if self.confined and not self.settings.allow_code:
            raise ForbiddenError(
                "this service is bound beyond loopback, and so runs no code that it is sent; "
                "its administrator may set STABGAP_ALLOW_CODE=true."
            )

    def plan(self, document: Document, digest: str | None = None) -> resolving.SubmissionPlan:
        plan = self._resolved(partial(resolving.plan, document, self.settings.data_root), digest)
        self._confine(plan.paths)
        self._check_commands(plan.variants, len(plan.seeds), digest)
        return plan

    def submit(
        self,
        document: Document,
        key: str | None,
        owner: str | None = None,
        source: code.CodeOrigin = code.NONE,
    ) -> int:
        def earlier() -> int | None:
            with self.database.read() as conn:
                return adding.submitted_before(conn, key or "", owner, document, source.code)

        if key and (found := earlier()):
            return found
        plan = self.plan(document, source.code)
        try:
            with self.database.write() as conn:
                return adding.create(conn, document, plan.variants, plan.seeds, key, owner, source)
        except exc.IntegrityError:  # the same key, in a request that raced this one
            if key and (found := earlier()):
                return found
            raise

    def add_seeds(self, experiment_id: int, seeds: list[int]) -> None:
        with self.database.read() as conn:
            posted = _trained_here(conn, experiment_id, "seeds")
            variants = adding.stored_variants(conn, experiment_id)
            all_seeds = adding.seeds_of(conn, experiment_id) | set(seeds)
        self._check_stored([v.spec for v in variants if not is_command(v.spec)], posted["code"])
        self._check_commands(variants, len(all_seeds), posted["code"])
        with self.database.write() as conn:
            adding.add_seeds(conn, experiment_id, seeds)

    def add_variants(self, experiment_id: int, stated: Document) -> None:
        """Queue more variants, each crossed with the experiment's sweep."""
        with self.database.read() as conn:
            posted = _trained_here(conn, experiment_id, "variants")
            whole = adding.whole_spec(conn, experiment_id)
            whole["seeds"] = sorted(adding.seeds_of(conn, experiment_id))
        if twice := stated.keys() & (whole.get("variants") or {}):
            raise ConflictError(f"experiment {experiment_id} has the variant {min(twice)} already.")
        plan = self.plan(whole | {"variants": stated}, posted["code"])
        with self.database.write() as conn:
            adding.add_variants(conn, experiment_id, stated, plan.variants)

    def check_analysable(self, run_id: int) -> None:
        """Refuse to analyse an imported run whose spec this service cannot run."""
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

    def _check_commands(
        self, variants: list[adding.ResolvedVariant], seeds: int, digest: str | None
    ) -> None:
        """Check each command against its stored folder, by which it also needs the right to run."""
        commands = [CommandSpec(**v.spec) for v in variants if is_command(v.spec)]
        if not commands:
            return
        if digest is None:
            raise SpecError(
                "command",
                "a command runs in a stored copy of its folder; submit it with `--code FOLDER`.",
            )
        with self.database.read() as conn:
            files = stored_code.unpack(code.archive(conn, digest))
        for spec in commands:
            check_placeholders(spec, files, seeds)

    def _check_stored(self, specs: list[Document], digest: str | None = None) -> None:
        self._confine(self._resolved(partial(resolving.check_stored, specs), digest))

    def _resolved(self, work: Callable[[], T], digest: str | None) -> T:
        if digest is not None:
            self.check_takes_code()
            with self.database.read() as conn:
                archive = code.archive(conn, digest)
            if stored_code.plugin_modules(stored_code.unpack(archive)):
                return with_code(self.settings, archive, work)
        with self._plugins.loaded():
            return work()

    def _confine(self, paths: resolving.Paths) -> None:
        if self.confined:
            for path, field in paths.items():
                _keep_in_root(field, path, self.settings.data_root)


def _trained_here(conn: Connection, experiment_id: int, new: str) -> schemas.PostedExperiment:
    posted = experiments.require(conn, experiment_id)
    if experiments.is_imported(conn, experiment_id):
        raise ConflictError(
            f"experiment {experiment_id} was imported, so this service does not train it; "
            f"train the new {new} where the others were, and import them."
        )
    return posted


def _keep_in_root(field: str, path: str, root: Path) -> None:
    """Refuse a path outside the data root.

    Links are allowed: only someone who can write in the root can put one there, and on a worker it
    may lead elsewhere.
    """
    from stabgap.data.source import locate

    real_root, place = os.path.realpath(root), None
    with suppress(DataError):
        place = locate(path, root)
    climbs = ".." in Path(path).parts  # after a link, it would lead anywhere
    if climbs or not place or not (place.is_relative_to(root) or place.is_relative_to(real_root)):
        raise SpecError(
            field,
            f"{path} {'holds `..`, and so could be' if climbs else 'is'} outside the data root, "
            "and this service reads nothing there for you; put it, or a link to it, under "
            f"STABGAP_DATA_ROOT ({root}), and give its path from there.",
        )
    if not (target := Path(os.path.realpath(place))).is_relative_to(real_root):
        log.warning("%s: %s follows a link out of the data root, to %s", field, path, target)
