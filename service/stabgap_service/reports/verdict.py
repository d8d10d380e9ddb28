"""How much of the gap is the head's: what an oracle NMC on the same features does not show."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from stabgap.rows import Cadence
from stabgap_service.reports.labels import in_a_row
from stabgap_service.reports.reading import NEAR_ZERO
from stabgap_service.reports.variants import Variant

_LEAST_GAP = 0.01
_MOST_NAMED = 6


@dataclass(frozen=True)
class Gaps:
    """A variant's mean SGs, over the runs in which both cover every old task."""

    label: str
    head: float
    oracle: float
    near_zero: bool
    of_every_run: bool
    tasks: int

    @property
    def share(self) -> float | None:
        return 1 - self.oracle / self.head if self.head >= _LEAST_GAP else None

    @property
    def oracle_is_larger(self) -> bool:
        return self.oracle > self.head and self.oracle >= _LEAST_GAP


def gaps_of(variant: Variant, cadence: Cadence) -> Gaps | None:
    if variant.head is None or variant.oracle is None:
        return None
    heads, oracles = (
        variant.series(cadence).get(own, {}) for own in (variant.head, variant.oracle)
    )
    pairs = [(head, oracles[seed]) for seed, head in heads.items() if seed in oracles]
    whole = [pair for pair in pairs if all(final.whole_sg is not None for final in pair)]
    if not whole:
        return None
    return Gaps(
        variant.label,
        head=fmean(head.whole_sg or 0 for head, _ in whole),
        oracle=fmean(oracle.whole_sg or 0 for _, oracle in whole),
        near_zero=any(final.sg_near_zero for pair in whole for final in pair),
        of_every_run=len(whole) == len(heads),
        tasks=max(head.task for head, _ in whole),
    )


def verdict(variants: Sequence[Variant]) -> str | None:
    """From the step series where every variant's is whole, since epochs' ends miss the trough."""
    done = [variant for variant in variants if variant.finals]
    cadence: Cadence = "step" if all(variant.step_finals for variant in done) else "epoch"
    if not (found := [gaps for variant in done if (gaps := gaps_of(variant, cadence))]):
        finals = (f for own in done for seeds in own.finals.values() for f in seeds.values())
        if all(final.values["sg_tasks"] is None for final in finals):  # there is no old task
            return None
        return "The head's share of the gap needs its SG and an oracle NMC's over every old task."
    several = len(variants) > 1
    # Or the sentence would seem to contradict the table, whose means are over every run.
    partial = not all(gaps.of_every_run for gaps in found)
    when = ["update by update"] * (cadence == "step")
    lead = ", ".join([*when, *["in the runs whose SG covers every old task"] * partial, "the head"])
    sentences = [lead[0].upper() + lead[1:] + (_of_each(found) if several else _of_one(found[0]))]

    def where(chosen: list[Gaps]) -> str:
        named = in_a_row([gaps.label for gaps in chosen])
        return f" in {named if len(chosen) <= _MOST_NAMED else f'{len(chosen)} variants'}" * several

    if larger := [gaps for gaps in found if gaps.oracle_is_larger]:
        sentences.append(f"The oracle's gap is the larger{where(larger)}.")
    if over := [gaps for gaps in found if gaps.share is not None and gaps.oracle < 0]:
        sentences.append(f"The share passes 100%{where(over)}, as the oracle's SG is negative.")
    if shaky := [gaps for gaps in found if gaps.share is not None and gaps.near_zero]:
        sentences.append(
            f"The share is unreliable{where(shaky)}: it rests on an old task's accuracy under "
            f"{NEAR_ZERO:.0%}."
        )
    if several and len(found) < len(done):
        sentences.append("The other variants lack the head's or an oracle NMC's whole SG.")
    if any(gaps.tasks > 2 for gaps in found):
        sentences.append("This is of the last task alone.")
    return " ".join(sentences)


def _of_one(gaps: Gaps) -> str:
    if gaps.share is None:
        return "'s stability gap is under 1%, so there is none to apportion."
    return (
        f" accounts for {gaps.share:z.0%} of the stability gap: its SG is {gaps.head:.1%}, "
        f"and an oracle NMC's on the same features is {gaps.oracle:z.1%}."
    )


def _of_each(found: Sequence[Gaps]) -> str:
    shares = {gaps.label: gaps.share for gaps in found if gaps.share is not None}
    if not shares:
        return _of_one(found[0])
    parts = {label: f"{share:z.0%} in {label}" for label, share in shares.items()}
    small = [gaps.label for gaps in found if gaps.share is None]
    if len(found) > _MOST_NAMED:
        least, most = (parts[pick(shares, key=shares.__getitem__)] for pick in (min, max))
        return f"'s share of the stability gap runs from {least} to {most}; the table has each."
    text = f"'s share of the stability gap is {in_a_row(list(parts.values()))}."
    return text + (f" Its gap is under 1% in {in_a_row(small)}." if small else "")
