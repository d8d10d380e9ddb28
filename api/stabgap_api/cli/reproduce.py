"""The command `reproduce`: train a published table, and set our figures beside its own."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from stabgap.errors import StabgapError, suggest
from stabgap_api.cli.common import AsJson, KeyOption, SetOption, connected, get, read_spec
from stabgap_api.cli.output import print_json, print_table, say
from stabgap_api.cli.progress import conclude
from stabgap_api.cli.start import train_to_the_end
from stabgap_service.results.measures import MEASURES

if TYPE_CHECKING:
    from stabgap.client import Client
    from stabgap.recipes.tables import PublishedTable
    from stabgap.spec.keys import FlatSpec
    from stabgap.spec.parse import Document

_BESIDE_THE_PROTOCOL = (
    *("name", "tags", "priority", "keep_weights", "analysis", "resources."),
    *("data.path", "data.download", "data.loading", "training.checkpoint_seconds"),
    *("evaluation.first_steps", "evaluation.every_", "evaluation.step_", "evaluation.explain"),
    *("evaluation.classifiers", "evaluation.metrics"),
)
"""How the keys begin that cannot change a cell's figure."""


def reproduce(
    table: Annotated[
        str | None, typer.Argument(help="The table to train. Without it, the tables are listed.")
    ] = None,
    overrides: SetOption = None,
    cell: Annotated[
        list[str] | None, typer.Option(help="Train only this cell. It may be repeated.")
    ] = None,
    experiment: Annotated[
        int | None,
        typer.Option(metavar="ID", help="Train nothing, and judge this experiment's runs."),
    ] = None,
    key: KeyOption = None,
    as_json: AsJson = False,
) -> None:
    """Train a published table, and print our figures beside the published ones."""
    from stabgap.recipes.tables import published_tables

    tables = published_tables()
    if table is None:
        if overrides or cell or experiment or key:
            raise typer.BadParameter("name a table; `stabgap reproduce` lists them.")
        _list(tables, as_json)
        return
    if table not in tables:
        raise StabgapError(f"no table is named {table!r}; {suggest(table, tables)}")
    if experiment is not None and (overrides or cell or key):
        raise typer.BadParameter(
            "it trains nothing, so it takes no --set, --cell or --key.", param_hint="--experiment"
        )

    ended = None
    if experiment is None:
        document = _with_cells(read_spec(table, overrides), cell or [])
        ended = train_to_the_end(
            lambda client: client.submit(document, idempotency_key=key), silent=as_json
        )
        experiment = ended["id"]
    with connected() as client:
        rows = _judged(client, experiment, table, tables[table])
    if as_json:
        print_json({"table": table, "experiment": experiment, "cells": rows})
    else:
        _print(rows, tables[table])
    if ended:
        conclude(ended)


def _list(tables: dict[str, "PublishedTable"], as_json: bool) -> None:
    if as_json:
        print_json([{"name": name} | table.model_dump() for name, table in tables.items()])
        return
    rows = [
        [name, table.title, len(table.cells), table.needs.upper(), table.standing()]
        for name, table in tables.items()
    ]
    for row in rows:
        row[-1] = row[-1] or "not reproduced"
    print_table(["table", "", "cells", "needs", "when we last ran it"], rows)
    say("\n`stabgap reproduce TABLE` trains one, and `stabgap recipes TABLE` prints its spec.")


def _with_cells(document: "Document", cells: list[str]) -> "Document":
    variants = document.get("variants") or {}
    for name in cells:
        if name not in variants:
            raise StabgapError(f"the table has no cell named {name!r}; {suggest(name, variants)}")
    return document | {"variants": {name: variants[name] for name in cells}} if cells else document


def _protocols(document: "Document") -> dict[str, "FlatSpec"]:
    """Return, for each variant, the stated settings on which its figure depends."""
    from stabgap.spec.expand import expand

    return {
        variant.label: {
            key: value
            for key, value in variant.settings.items()
            if not key.startswith(_BESIDE_THE_PROTOCOL)
        }
        for variant in expand(document)[0]
    }


def _judged(
    client: "Client", experiment: int, name: str, table: "PublishedTable"
) -> list[dict[str, Any]]:
    """Return a row for each variant: our figure, the published one and the verdict."""
    from stabgap.recipes import recipes
    from stabgap.spec.parse import read
    from stabgap.spec.rewrite import with_variants

    found = client.experiment(experiment)
    ours = _protocols(with_variants(found["spec"], found["added_variants"]))
    published = _protocols(read(recipes()[name].text))
    if ours.keys().isdisjoint(table.cells):
        raise StabgapError(f"experiment {experiment} has none of the cells of {name}.")
    summary = get(client, f"/v1/experiments/{experiment}/report")["summary"]
    scores = {row["variant"]: row for row in summary if row["predictor"]}
    usual_measure = next(iter(table.cells.values())).measure

    rows = []
    for variant, settings in ours.items():
        cell, score = table.cells.get(variant), scores.get(variant, {})
        measure = cell.measure if cell else usual_measure
        mean, std = (score.get(f"{measure}_{part}") for part in ("mean", "std"))
        mean, std = (None if value is None else 100 * value for value in (mean, std))
        row = {"cell": variant, "measure": measure, "ours": mean, "ours_std": std}
        row |= {"seeds": score.get(f"{measure}_n", 0), "published": None, "published_std": None}
        row |= {"verdict": None, "note": None}
        if cell:
            row |= {"published": cell.mean, "published_std": cell.std}
            keys = sorted(settings.keys() | published[variant].keys())
            changed = [key for key in keys if settings.get(key) != published[variant].get(key)]
            if changed:
                row |= {"verdict": "other settings", "note": f"Changed: {', '.join(changed)}."}
            elif (verdict := cell.verdict(mean)) == cell.verdict(cell.ours):
                row |= {"verdict": verdict, "note": cell.note}
            else:  # the note explains another outcome
                row["verdict"] = verdict
        rows.append(row)
    return rows


def _print(rows: list[dict[str, Any]], table: "PublishedTable") -> None:
    from stabgap.recipes.tables import LEAST_TOLERANCE, with_deviation

    say(f"\n{table.title}", "bold")
    lines = [
        [
            row["cell"],
            MEASURES[row["measure"]].heading,
            with_deviation(row["ours"], row["ours_std"]),
            row["seeds"],
            with_deviation(row["published"], row["published_std"]),
            row["verdict"],
        ]
        for row in rows
    ]
    print_table(["cell", "measure", "ours", "seeds", "published", "verdict"], lines, labels=2)
    verdicts = [row["verdict"] for row in rows if row["verdict"]]
    say(
        f"\nOf {len(verdicts)} published figures, ours match {verdicts.count('matches')}: they are "
        f"within two published deviations, or {LEAST_TOLERANCE} points if that is more."
    )
    say(f"Figures are in %, as mean ± deviation over seeds. Source: {table.source}")
    notes: dict[str, list[str]] = {}
    for row in rows:
        if row["note"]:
            notes.setdefault(row["note"], []).append(row["cell"])
    for note, cells in notes.items():
        say(f"{', '.join(cells)}: {note}")
