"""A report's opening sentences: how far old accuracy falls at a task switch, and why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import (
    HEAD,
    ListedClassifier,
    deciding_classifier,
    scored,
    shown_names,
)
from stabgap_service.results.conditions import Setup, evaluation_text, setup_of
from stabgap_service.results.falls import FallRows, fall_values
from stabgap_service.results.labels import MOST_NAMED, counted, few, in_a_row
from stabgap_service.results.measures import PARTS, RunValues, Spread, View, spread

if TYPE_CHECKING:
    from stabgap.runs.folder import History

_WORTH_NAMING = 10
"""Tenths of a point. In a smaller fall, which part is the largest is a matter of chance."""
_QUESTIONS: dict[View, str] = {
    "repair": "What would bring it back (the view repair)",
    "cause": "Which change did it (the view cause)",
}


class _Wording(NamedTuple):
    many: str
    """Follows a number of points, as `one` follows "the largest part"."""
    one: str
    negative: str


def _is(rest: str, negative: str) -> _Wording:
    return _Wording(f"are {rest}", f"is {rest}", negative)


def _comes_back(how: str, negative: str) -> _Wording:
    return _Wording(f"come back {how}", f"comes back {how}", negative)


def _due_to(change: str) -> _Wording:
    return _is(f"due to {change}", f"won back by {change}")


_WORDINGS = {
    "repair_head": _comes_back(
        "when the classifier is refitted", "that a refitted classifier would lose besides"
    ),
    "repair_competition": _is("the price of the new task", "won back by fitting the new task too"),
    "repair_statistics": _comes_back(
        "with fresh normalisation statistics", "that fresh statistics would lose besides"
    ),
    "repair_features": _is("gone from the features", "that the features gained"),
    "cause_weights": _due_to("the backbone's weights"),
    "cause_statistics": _due_to("the normalisation statistics"),
    "cause_old_rows": _due_to("the head's rows for old classes"),
    "cause_new_classes": _due_to("the new classes' competition"),
}
_MORE_CLASSES = _is("the price of more classes", "won back by fitting the new classes too")


@dataclass(frozen=True)
class Fall:
    """What one variant's runs show at their task switches."""

    variant: str
    setup: Setup
    runs: Sequence[RunValues]
    classifier: str
    """The label of the one to speak of."""
    series: Cadence
    evaluated: str
    """When that series was scored, as in `evaluated every epoch`."""
    scored_by: str = "accuracy"

    def of(self, measure: str, classifier: str | None = None) -> Spread:
        label = classifier or self.classifier
        return spread(run.get(label, {}).get(measure) for run in self.runs)

    def tenths(self, measure: str, classifier: str | None = None) -> int:
        """Return a mean as it is printed, in tenths of a point."""
        return round(10 * round(100 * (self.of(measure, classifier)["mean"] or 0), 1))

    def drop(self, classifier: str | None = None) -> int:
        return self.tenths("before", classifier) - self.tenths("lowest", classifier)

    @cached_property
    def scored(self) -> list[ListedClassifier]:
        return scored(self.setup.classifiers, (label for run in self.runs for label in run))

    @cached_property
    def head(self) -> str | None:
        return next((entry.label for entry in self.scored if entry.is_head), None)

    @property
    def name(self) -> str:
        return shown_names(entry.label for entry in self.scored)[self.classifier]

    def wording(self, part: str) -> _Wording:
        adds_classes = self.setup.scenario in (None, "class", "blurry")
        return _MORE_CLASSES if part == "repair_competition" and adds_classes else _WORDINGS[part]

    def parts(self, view: View) -> dict[str, float]:
        """Return the head's mean parts, largest first, or none unless every run has them."""
        if self.head is None:
            return {}
        found = {name: self.of(name, self.head) for name in PARTS[view]}
        if {part["n"] for part in found.values()} - {0, self.of("drop", self.head)["n"]}:
            return {}
        means = {name: part["mean"] for name, part in found.items() if part["mean"] is not None}
        return dict(sorted(means.items(), key=lambda item: -item[1]))


def fall_in_folders(variant: str, histories: Sequence["History"]) -> Fall:
    """Read a variant's fall from the folders of its runs, which `stabgap train` has finished."""
    setup = setup_of(histories[0].header.spec)
    series: Cadence = "step" if setup.evaluated("step") else "epoch"
    head = next((entry.label for entry in setup.classifiers if entry.is_head), None)
    rows = [FallRows(history.switches, history.drop_parts) for history in histories]
    values = fall_values(rows, series, setup.from_task, head)
    classifier = deciding_classifier(setup.classifiers, setup.predictor)
    return Fall(variant, setup, values, classifier, series, evaluation_text(setup, series))


def opening(falls: Sequence[Fall], *, named: bool) -> list[str]:
    """Return a few short paragraphs, or none if no run has passed a task switch.

    Args:
        falls: One for each variant.
        named: Whether the report has several variants, so that even a lone one must be named.
    """
    falls = [fall for fall in falls if fall.of("drop")["n"]]
    if len(falls) > 1:
        return [*_several_falls(falls), *_largest_parts(falls)]
    return [text for fall in falls for text in (_one_fall(fall, named=named), *_all_parts(fall))]


def _points(tenths: int) -> str:
    return f"{tenths / 10:.1f}"


def _name(fall: Fall) -> str:
    """A paragraph is one line, whatever a user's label holds."""
    return " ".join(fall.variant.split())


def _one_fall(fall: Fall, *, named: bool) -> str:
    before, lowest, after = (_points(fall.tenths(name)) for name in ("before", "lowest", "after"))
    whose = "" if fall.name == HEAD else f" under {' '.join(fall.name.split())}"
    lead = f"At a task switch{f' in {_name(fall)}' if named else ''}, "
    lead += f"{fall.scored_by} on old tasks{whose}"
    if fall.drop():
        updates = round(fall.of("lowest_step")["mean"] or 0)
        soon = f" in {counted(updates, 'update')}" if updates and fall.series == "step" else ""
        text = f"{lead} falls from {before}% to {lowest}%{soon}"
    else:
        falls = "falls by under 0.1 points" if fall.of("lowest_step")["n"] else "does not fall"
        text = f"{lead} {falls} from {before}%"
    drop, switches = fall.of("drop"), round(fall.of("switches")["mean"] or 0)
    over = f"{counted(switches, 'switch', 'switches')} and {counted(drop['n'], 'seed')}"
    text += f", and is {after}% when the new task ends. "
    text += f"That is {'a mean over ' if switches * drop['n'] > 1 else ''}{over}"
    if fall.drop() and drop["std"] is not None:
        text += f", whose falls have a standard deviation of {100 * drop['std']:.1f} points"
    return f"{text}.{_caution(fall)}"


def _caution(fall: Fall) -> str:
    if fall.series == "step" and (fall.setup.has_default_schedule or fall.setup.every_steps == 1):
        return ""
    return f" It was {fall.evaluated or 'evaluated seldom'}, so a deeper fall may have been missed."


def _all_parts(fall: Fall) -> Iterator[str]:
    """Split the head's fall by each view, and say why a view is missing."""
    if fall.head is None or not (total := fall.drop(fall.head)):
        return
    whole = f"those {_points(total)} points"
    if fall.classifier != fall.head:
        whole = f"the head's fall of {_points(total)} points"
    for view, question in _QUESTIONS.items():
        if not (parts := fall.parts(view)):
            yield _sentence(_why_missing(fall, view))
            if not (fall.parts("repair") or fall.parts("cause")):
                return  # the first reason is the one to act on
            continue
        shares = _rounded(parts, total)
        lost = [f"{_points(n)} {fall.wording(name).many}" for name, n in shares.items() if n > 0]
        lost[1:] = [words.replace("are due ", "") for words in lost[1:]]
        if shares.get("repair_features") == 0:
            lost.append(f"none {fall.wording('repair_features').many}")
        won = [
            f"{_points(-n)} {fall.wording(name).negative}" for name, n in shares.items() if n < 0
        ]
        if won:
            yield f"{question}: in {whole}, {in_a_row(lost)}, less {in_a_row(won)}."
        else:
            yield f"{question}: of {whole}, {in_a_row(lost)}."


def _rounded(parts: Mapping[str, float], total: int) -> dict[str, int]:
    """Round parts to tenths of a point that add up to `total`. A part of exactly 0 stays so."""
    tenths = {name: round(1000 * value) for name, value in parts.items()}
    movable = [name for name, value in parts.items() if value]
    while missing := total - sum(tenths.values()):
        step = 1 if missing > 0 else -1
        tenths[max(movable, key=lambda name: step * (1000 * parts[name] - tenths[name]))] += step
    return tenths


def _why_missing(fall: Fall, view: View) -> str:
    if any(fall.of(name, fall.head)["n"] for name in PARTS[view]):
        return f"the view {view} is left out, since only some of the runs have it"
    if view == "repair":
        if any(entry.is_oracle for entry in fall.scored):
            advice = "" if fall.setup.is_foreign else "; a new run would explain it"
            return f"the runs stored no parts of the fall{advice}"
        if fall.setup.is_foreign:
            return "the fall is not explained, since that takes features for the oracle NMC"
        return "the view repair would need nmc_oracle among evaluation.classifiers"
    if fall.setup.settings.get("evaluation.explain"):
        return (
            "there is no view cause, since the network's parts could not be swapped at a switch, "
            "as when its backbone grows"
        )
    setting = "the option explain" if fall.setup.is_foreign else "setting evaluation.explain: true"
    return (
        f"{setting} would tell the normalisation statistics from the features, and add the view "
        "cause: which change did it"
    )


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _several_falls(falls: Sequence[Fall]) -> Iterator[str]:
    """Give each cadence a paragraph, since more evaluations find deeper falls."""
    by_cadence = defaultdict(list)
    for fall in falls:
        by_cadence[fall.evaluated, fall.scored_by].append(fall)
    for (evaluated, scored_by), alike in by_cadence.items():
        if len(alike) > MOST_NAMED:
            least, most = (pick(alike, key=lambda f: f.tenths("drop")) for pick in (min, max))
            sizes = f"{_size(least)} at least and by {_size(most)} at most"
        else:
            sizes = in_a_row([_size(alike[0]), *(f"by {_size(fall)}" for fall in alike[1:])])
        seeds = sorted({fall.of("drop")["n"] for fall in alike})
        over = (f"{seeds[0]} to " if len(seeds) > 1 else "") + counted(seeds[-1], "seed")
        text = f"At a task switch, {scored_by} on old tasks falls by {sizes}. "
        text += f"That is a mean over switches and {over}"
        text += ", ± the seeds' standard deviation." if seeds[-1] > 1 else "."
        if caution := _caution(alike[0]):
            yield text + caution
        else:
            yield f"{text} It was {evaluated}." if len(by_cadence) > 1 else text


def _size(fall: Fall) -> str:
    std = fall.of("drop")["std"]
    size = _points(fall.tenths("drop")) + ("" if std is None else f" ± {100 * std:.1f}")
    whose = "" if fall.name == HEAD else f" (under {' '.join(fall.name.split())})"
    return f"{size} points in {_name(fall)}{whose}"


def _largest_parts(falls: Sequence[Fall]) -> Iterator[str]:
    """Name each variant's largest part, with its size where the variants are few."""
    fell = [fall for fall in falls if fall.head and fall.drop(fall.head) >= _WORTH_NAMING]
    for view, question in _QUESTIONS.items():
        leading, reasons = defaultdict(list), defaultdict(list)
        for fall in fell:
            if parts := fall.parts(view):
                name, size = next(iter(parts.items()))
                sized = f" ({100 * size:.1f} points)" if len(falls) <= MOST_NAMED else ""
                leading[fall.wording(name).one].append(_name(fall) + sized)
            elif view == "repair" or fall.parts("repair"):
                reasons[_why_missing(fall, view)].append(_name(fall))
        subject, clauses = "the largest part of the head's fall", list[str]()
        for wording, names in leading.items():
            clauses.append(f"in {_which(names, falls)}, {'it' if clauses else subject} {wording}")
        if clauses:
            yield f"{question}: {'; '.join(clauses)}."
        for reason, names in reasons.items():
            whose = "" if len(names) == len(fell) else f"in {_which(names, falls)}, "
            yield _sentence(whose + reason)


def _which(names: Sequence[str], falls: Sequence[Fall]) -> str:
    return f"all {len(names):,} variants" if len(names) == len(falls) > MOST_NAMED else few(names)
