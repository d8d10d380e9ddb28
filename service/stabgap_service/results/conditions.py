"""The conditions under which a run was made, which decide what it may be averaged or paired with.

A run's conditions are a mapping of facts: its settings, its counts of tasks and classes, the hashes
of its data and plug-ins, its precision, and how often it was evaluated. Two runs are unlike if they
disagree on a fact that both have. A missing fact is no difference, since a Monitor or an early
release records few.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Text, cast, func, select

from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import ListedClassifier, entries
from stabgap_service.results.labels import counted, in_a_row, value_text
from stabgap_service.results.reading import of_runs
from stabgap_service.tables import attempts, metrics, run_classes, runs, stages

Facts = dict[str, Any]
"""A fact that can be compared only in some context has a key such as `data @ CONTEXT`."""

AT_TASK_ENDS = "at each task's end"
_SECTIONS = ("scenario", "data", "model", "method", "memory", "training", "evaluation")
_NO_EFFECT = {"data.download", "training.checkpoint_seconds", "training.precision"}
"""Settings that change no result. The precision that counts is the one that was really used."""
_FRAMING = ("data.size", "data.resize", "data.interpolation", "data.loading")
_TREATMENTS = {
    *_FRAMING,
    *("data.augment", "data.randaugment", "data.pad", "data.mean", "data.std"),
    *("data.skip_unreadable", "data.keep_overlap", "data.legacy_reading"),
}
"""Settings of `data` that say how the images are handled, and not which they are."""
_SCENARIOS = {name: f"{name}-incremental" for name in ("class", "task", "domain")}
_SAME_SPACING = 1.25
_HASH_LETTERS = 8


@dataclass(frozen=True)
class Setup:
    """What a run's stored spec says. That of an imported run may say little."""

    settings: Facts
    classifiers: list[ListedClassifier]
    scenario: str | None

    @property
    def online(self) -> bool:
        return bool(self.settings.get("training.online"))

    @property
    def regime(self) -> str:
        """Words such as `online class-incremental`, or none."""
        scenario = _SCENARIOS.get(self.scenario or "", self.scenario or "")
        return f"online {scenario}".strip() if self.online else scenario

    @property
    def default_steps(self) -> bool:
        """Whether the step series follows the default schedule, which has no hole."""
        return self.settings.get("evaluation.first_steps") == "auto"

    @property
    def first_steps(self) -> int:
        return 0 if self.default_steps else int(self.settings.get("evaluation.first_steps", 0))

    @property
    def every_steps(self) -> int:
        """Above 0, the step series is whole: it runs through all of training."""
        return int(self.settings.get("evaluation.every_steps", 0))

    @property
    def from_task(self) -> int:
        return int(self.settings.get("evaluation.from_task", 1))

    def evaluated(self, series: Cadence) -> str | None:
        """Say when a series has its evaluations, if the spec tells."""
        if series == "step":
            first = f"after each task's first {counted(self.first_steps, 'update')}"
            if not self.every_steps:
                return first
            every = _every(self.every_steps, "update")
            return f"{first}, then {every}" if self.first_steps and self.every_steps > 1 else every
        if self.online:
            return AT_TASK_ENDS
        epochs = self.settings.get("evaluation.every_epochs")
        return _every(epochs, "epoch") if epochs else None


def read_setups(conn: Connection, ids: list[int]) -> dict[int, Setup]:
    @cache  # the thousands of variants in a sweep share most sections
    def section(name: str, text: str | None) -> Facts:
        stated = json.loads(text or "null")
        if not isinstance(stated, dict):
            return {}
        settings = {f"{name}.{key}": value for key, value in stated.items()}
        return {key: value for key, value in settings.items() if key not in _NO_EFFECT}

    @cache
    def classifiers(evaluation: str | None) -> list[ListedClassifier]:
        return entries(section("evaluation", evaluation).get("evaluation.classifiers"))

    found = {}
    query = select(runs.c.id, *(cast(runs.c.spec[name], Text).label(name) for name in _SECTIONS))
    for row in of_runs(conn, query, runs.c.id, ids):
        settings = {"scenario.name": "class"}  # which a Monitor leaves unsaid
        for name, text in zip(_SECTIONS, row[1:], strict=True):
            settings |= section(name, text)
        scenario = settings["scenario.name"] if section("scenario", row.scenario) else None
        found[row.id] = Setup(settings, classifiers(row.evaluation), scenario)
    return found


def regimes(setups: Iterable[Setup]) -> list[str]:
    return list(dict.fromkeys(filter(None, (setup.regime for setup in setups))))


def evaluation_text(setups: Sequence[Setup], series: Cadence) -> str | None:
    """Return words such as `evaluated every update, on up to 50 images a class`."""
    if not (times := list(dict.fromkeys(filter(None, (s.evaluated(series) for s in setups))))):
        return None
    text = f"evaluated {' or '.join(times)}"
    sizes = {setup.settings.get("evaluation.step_test_per_class") for setup in setups}
    if series == "step" and (known := sorted(filter(None, sizes))):
        text += f", on up to {in_a_row([f'{size:,}' for size in known])} images a class"
    return text


def read_facts(
    conn: Connection, setups: Mapping[int, Setup], seeds: Mapping[int, int], succeeded: list[int]
) -> dict[int, Facts]:
    """Return the conditions of each run in `setups`. Some are known only once it has succeeded."""
    found: dict[int, Facts] = {
        run: {"scenario.name": setup.settings["scenario.name"]} for run, setup in setups.items()
    }
    for name, table, amount in (
        ("tasks", stages, func.max(stages.c.task)),
        ("classes", run_classes, func.count()),
    ):
        query = select(table.c.run_id, amount).group_by(table.c.run_id)
        for run, number in of_runs(conn, query, table.c.run_id, succeeded):
            found[run][name] = number
    for run, setup in setups.items():
        found[run] |= setup.settings
    _add_attempts(conn, found, seeds)
    if not all(setups[run].evaluated("epoch") for run in succeeded):
        _add_observed_cadences(conn, found, {run: setups[run] for run in succeeded})
    return found


def _add_attempts(conn: Connection, found: dict[int, Facts], seeds: Mapping[int, int]) -> None:
    tried = attempts.c
    query = select(tried.run_id, tried.source, tried.data, tried.precision, tried.plugins)
    rows = of_runs(conn, query.order_by(tried.number), tried.run_id, list(found))
    for run, source, content, precision, plugins in rows:
        facts = found[run]
        if source:
            facts["data"] = source[:_HASH_LETTERS]
        if content:
            facts.pop("data.path", None)  # the same images may lie anywhere
            # This hash is of the images as they were framed and dealt to the tasks.
            context = [facts.get(key) for key in _FRAMING]
            if _dealt_by_seed(facts):
                context.append(seeds[run])
            facts[f"data @ {context}"] = content[:_HASH_LETTERS]
        used = {name: digest[:_HASH_LETTERS] for name, digest in (plugins or {}).items()}
        if precision:
            used["precision"] = precision
        for name, value in used.items():  # a run that resumed may have had several
            facts[name] = facts.get(name, frozenset()) | {value}


def _dealt_by_seed(facts: Facts) -> bool:
    by_class = facts["scenario.name"] in ("class", "task")
    return not by_class or facts.get("scenario.class_order") == "shuffled"


class _Rhythm(NamedTuple):
    """How a run's last task was evaluated."""

    evaluations: int
    updates_between: float

    def matches(self, other: "_Rhythm") -> bool:
        """Loops that evaluate each epoch agree in the count; those that count updates, in those."""
        least, most = sorted((self.updates_between, other.updates_between))
        both_watch = min(self.evaluations, other.evaluations) > 1
        return self.evaluations == other.evaluations or (
            both_watch and most <= _SAME_SPACING * least
        )

    @property
    def words(self) -> str:
        if self.evaluations == 1:
            return AT_TASK_ENDS
        return f"about {_every(max(1, round(self.updates_between)), 'update')}"


def _add_observed_cadences(
    conn: Connection, found: dict[int, Facts], setups: Mapping[int, Setup]
) -> None:
    """A Monitor's spec has no cadence, so read it from the rows, and name like ones alike."""
    row = metrics.c
    query = select(row.run_id, func.count(row.step.distinct()), func.max(row.step))
    query = query.where(row.cadence == "epoch").group_by(row.run_id, row.task).order_by(row.task)
    rhythms, ends = {}, defaultdict[int, int](int)
    for run, evaluations, end in of_runs(conn, query, row.run_id, list(setups)):
        rhythms[run], ends[run] = _Rhythm(evaluations, (end - ends[run]) / evaluations), end
    named = {
        rhythms[run]: stated
        for run in sorted(rhythms)
        if (stated := setups[run].evaluated("epoch"))
    }
    for run, rhythm in sorted(rhythms.items()):
        if not setups[run].evaluated("epoch"):
            like = next((other for other in named if rhythm.matches(other)), rhythm)
            found[run]["evaluated"] = named.setdefault(like, rhythm.words)


def about_data(facts: Facts) -> Facts:
    """Return the facts that say which images were trained on and scored, and in which tasks."""
    return {key: value for key, value in facts.items() if _is_about_data(key)}


@lru_cache(maxsize=4096)
def _is_about_data(key: str) -> bool:
    if key in ("tasks", "classes", "data", "evaluation.split"):
        return True
    return key.startswith(("data.", "data @", "scenario.")) and key not in _TREATMENTS


def are_alike(first: Facts, second: Facts) -> bool:
    return all(second.get(key, value) == value for key, value in first.items())


def join_alike(groups: list[Facts], facts: Facts) -> int:
    """Add `facts` to the first group that is like them, or else to a new one; return its place."""
    for place, group in enumerate(groups):
        if are_alike(facts, group):
            group.update(facts)
            return place
    groups.append(dict(facts))
    return len(groups) - 1


def differences(groups: Sequence[Facts]) -> list[str]:
    """Return the names of the facts on which some of the groups disagree."""
    return list(dict.fromkeys(map(_name, _disputed(groups))))


def qualifiers(groups: Sequence[Facts]) -> list[str]:
    """Return words such as `tasks=2` for each group: as few as tell all of them apart."""
    said: list[tuple[str, ...]] = [()] * len(groups)
    for key in _disputed(groups):
        longer = [
            (*words, f"{_name(key)}={_fact_text(facts[key])}") if key in facts else words
            for words, facts in zip(said, groups, strict=True)
        ]
        if len(set(longer)) > len(set(said)):
            said = longer
    return [", ".join(words) for words in said]


def changed_on_resuming(facts: Facts) -> list[str]:
    return [key for key, value in facts.items() if isinstance(value, frozenset) and len(value) > 1]


def _disputed(groups: Sequence[Facts]) -> list[str]:
    first: Facts = {}
    disputed = set()
    for facts in groups:
        disputed |= {key for key, value in facts.items() if first.setdefault(key, value) != value}
    return [key for key in first if key in disputed]


def _name(key: str) -> str:
    return key.partition(" @ ")[0]


def _fact_text(value: Any) -> str:
    return "+".join(sorted(value)) if isinstance(value, frozenset) else value_text(value)


def _every(n: int, noun: str) -> str:
    return f"every {noun if n == 1 else counted(n, noun)}"
