"""A run's classifiers, as its stored spec lists them. Reading one needs no plug-in or torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stabgap.errors import SpecError, suggest

HEAD, NMC, ORACLE = "head", "NMC", "oracle NMC"
_SPELLED = {"nmc": NMC, "nmc_oracle": ORACLE, "nme": "NME"}


@dataclass(frozen=True)
class Rule:
    """How a classifier decides, whatever layer it reads."""

    name: str
    fit_on: str = "available"
    weights: str = "live"
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ListedClassifier:
    label: str
    rule: Rule
    layer: int | None

    @property
    def is_head(self) -> bool:
        return (self.rule.name, self.rule.weights) == ("head", "live")

    @property
    def is_oracle(self) -> bool:
        """The oracle NMC on the very features that the head reads."""
        return self.rule == Rule("nmc", "seen") and self.layer is None


def entries(listed: Sequence[str | Mapping[str, Any]] | None) -> list[ListedClassifier]:
    """Read `evaluation.classifiers`, which an imported run's spec may lack."""
    return [_entry({"name": one} if isinstance(one, str) else one) for one in listed or ()]


def deciding_classifier(
    listed: Sequence[ListedClassifier], predictor: str | None, chosen: str | None = None
) -> str:
    """Return the label of the classifier whose figures stand for a variant.

    Reports, halving and `--best` all use this rule, so that they cannot disagree.

    Args:
        listed: The variant's classifiers, in the spec's order.
        predictor: Its `evaluation.predictor`, which a method that does not use its head declares.
        chosen: The classifier that the user named, by `--classifier` or `tuning.classifier`.
    """
    return chosen or predictor or (listed[0].label if listed else HEAD)


def scored(listed: Sequence[ListedClassifier], labels: Iterable[str]) -> list[ListedClassifier]:
    """Return the entries with these labels, in order. An unlisted label is taken for a name."""
    known, found = {entry.label for entry in listed}, set(labels)
    return [entry for entry in listed if entry.label in found] + entries(sorted(found - known))


def shown_names(labels: Iterable[str]) -> dict[str, str]:
    """Spell classifiers as the paper does, unless a user has taken that for another's label."""
    names = {label: _SPELLED.get(label, label) for label in labels}
    return names if len(set(names.values())) == len(names) else {label: label for label in names}


def labels_of(asked: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """Return the labels of the classifiers that were asked for by label or by shown name."""
    known = {name: label for label, name in names.items()} | {label: label for label in names}
    for name in asked:
        if name not in known:
            raise SpecError("classifier", f"no classifier is {name!r}; {suggest(name, names)}")
    return [known[name] for name in asked]


def _entry(stated: Mapping[str, Any]) -> ListedClassifier:
    options = {key: value for key, value in stated.items() if value is not None}
    label, layer = options.pop("label", stated["name"]), options.pop("layer", None)
    if options["name"] == "nmc_oracle":
        options |= {"name": "nmc", "fit_on": "seen"}
    common = {key: options.pop(key) for key in ("name", "fit_on", "weights") if key in options}
    return ListedClassifier(label, Rule(**common, options=options), layer)
