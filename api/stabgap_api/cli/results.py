"""Commands that take results away: report, plot, sql, export and code."""

import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from stabgap.errors import StabgapError
from stabgap_api.cli.common import AsJson, RunOption, connected, get
from stabgap_api.cli.output import print_report, print_table, say, write
from stabgap_api.figure_kinds import FigureKind

OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="A file; its ending sets the format.")
]
ClassifierOption = Annotated[list[str] | None, typer.Option(help="Only these classifiers.")]
VariantOption = Annotated[list[str] | None, typer.Option(help="Only these variants.")]
BestOption = Annotated[
    bool, typer.Option("--best", help="Show each sweep's best variant on validation data.")
]


def report(
    experiments: Annotated[list[int], typer.Argument(help="One or several experiments' ids.")],
    format: Annotated[
        Literal["terminal", "markdown", "latex", "csv", "json", "html"] | None,
        typer.Option("--format", "-f"),
    ] = None,
    minima: Annotated[
        Literal["in_task", "whole_run"], typer.Option(help="The window of min-ACC and WC-ACC.")
    ] = "in_task",
    compare: Annotated[
        tuple[str, str] | None, typer.Option(metavar="A B", help="Pair two variants by seed.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="VARIANT", help="Pair every variant with this one, and test each."),
    ] = None,
    rows: Annotated[
        list[str] | None, typer.Option(metavar="KEYS", help="Pivot: a row for each value of these.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYS", help="Pivot: a column for each value of these."),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="The measures to show and compare: acc,drop."),
    ] = None,
    classifier: ClassifierOption = None,
    variant: VariantOption = None,
    best: BestOption = False,
    output: OutputOption = None,
    as_json: AsJson = False,
) -> None:
    """Say how far accuracy falls and why, and print the results as mean ± std over seeds."""
    endings = (".md", ".tex", ".csv", ".json", ".html")
    chosen = "json" if as_json else format or _format_of(output, endings) or "terminal"
    asked: dict[str, Any] = {"also": experiments[1:], "variant": variant, "classifier": classifier}
    asked |= {"minima": minima, "compare": list(compare or ()), "against": against, "best": best}
    asked |= {"rows": rows, "columns": columns, "metrics": metrics}
    path = f"/v1/experiments/{experiments[0]}/report"
    if chosen == "terminal" and output:
        raise StabgapError("the terminal format is not for files; choose another --format.")
    with connected() as client:
        if chosen == "terminal":
            print_report(get(client, path, **asked))
        else:
            write(client.request("GET", path, params=asked | {"format": chosen}).content, output)


def plot(
    experiments: Annotated[
        list[int] | None, typer.Argument(help="One or several experiments' ids.")
    ] = None,
    run: RunOption = None,
    kind: Annotated[FigureKind, typer.Option("--kind", "-k", help="Which figure.")] = "accuracy",
    task: Annotated[int | None, typer.Option(help="The task to show.")] = None,
    task_aware: Annotated[
        bool, typer.Option("--task-aware", help="Choose within the true task.")
    ] = False,
    key: Annotated[
        str | None, typer.Option(help="The sweep figure's setting, or the scalars figure's name.")
    ] = None,
    variant: VariantOption = None,
    best: BestOption = False,
    classifier: ClassifierOption = None,
    cadence: Annotated[
        Literal["epoch", "step"] | None,
        typer.Option(help="The series that a curve follows; step, if that covers the run."),
    ] = None,
    view: Annotated[
        Literal["repair", "cause"] | None,
        typer.Option(help="For the why figure: what would bring it back, or which change did it."),
    ] = None,
    reference_run: Annotated[
        int | None, typer.Option(help="For the cka figure: the run that `analyze` compared with.")
    ] = None,
    width: Annotated[
        str, typer.Option(help="`column` or `page` for a two-column paper, or a number of points.")
    ] = "780",
    height: Annotated[int | None, typer.Option(help="Each panel's height, in points.")] = None,
    title: Annotated[bool, typer.Option(help="Leave it out where a caption says it.")] = True,
    legend: Annotated[
        Literal["bottom", "top", "right", "none"], typer.Option(help="Where the legend goes.")
    ] = "bottom",
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LABEL", help="Rename a legend's entry or a panel."),
    ] = None,
    x_label: Annotated[str | None, typer.Option(help="The title of the x axis.")] = None,
    y_label: Annotated[str | None, typer.Option(help="The title of the y axis.")] = None,
    y_range: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The range of the y axis, or of a matrix's colours."),
    ] = None,
    output: OutputOption = None,
) -> None:
    """Draw a figure as SVG, PNG or PDF, with bands over seeds."""
    output = output or Path(f"{kind}.svg")
    format = _format_of(output, (".svg", ".png", ".pdf", ".json"))
    asked: dict[str, Any] = {"experiment": experiments, "run": run, "variant": variant}
    asked |= {"task": task, "task_aware": task_aware, "key": key, "reference_run": reference_run}
    asked |= {"classifier": classifier, "cadence": cadence, "view": view, "best": best}
    asked |= {"width": width, "height": height, "title": title, "format": format}
    asked |= {"legend": legend, "label": label, "x_label": x_label, "y_label": y_label}
    asked["y_range"] = list(y_range or ())
    with connected() as client:
        write(client.request("GET", f"/v1/figures/{kind}", params=asked).content, output)


def sql(
    query: Annotated[str, typer.Argument(help="One SELECT, or - to read it from standard input.")],
    format: Annotated[
        Literal["table", "csv", "json", "parquet"] | None, typer.Option("--format", "-f")
    ] = None,
    output: OutputOption = None,
    as_json: AsJson = False,
) -> None:
    """Run a read-only query."""
    endings = (".csv", ".json", ".parquet")
    chosen = "json" if as_json else format or _format_of(output, endings) or "table"
    if chosen == "parquet" and output is None:
        raise StabgapError("Parquet is not text; add --output FILE.")
    if chosen == "table" and output:
        raise StabgapError("the table format is not for files; choose another --format.")
    body = {"query": sys.stdin.read() if query == "-" else query}
    with connected() as client:
        response = client.request(
            "POST", f"/v1/sql?format={'csv' if chosen == 'csv' else 'json'}", json=body
        )
    answer = {} if chosen == "csv" else response.json()
    if chosen == "table":
        print_table(answer["columns"], answer["rows"])
    elif chosen == "parquet":
        write(_parquet(answer["columns"], answer["rows"]), output)
    else:
        write(response.content if chosen == "csv" else f"{json.dumps(answer)}\n".encode(), output)


def export(
    run: Annotated[int, typer.Argument(help="A run's id.")],
    task: Annotated[
        int | None, typer.Option(help="The task whose weights to take; the last by default.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: run-ID.safetensors.")
    ] = None,
) -> None:
    """Save a run's model, with its prototypes, classes and preprocessing, for `stabgap.load`."""
    name = f"run-{run}.safetensors"
    with connected() as client:
        content = client.request("GET", f"/v1/runs/{run}/export", params={"task": task}).content
    write(content, output / name if output and output.is_dir() else output or Path(name))


def _format_of(output: Path | None, endings: Sequence[str]) -> str | None:
    if output is None:
        return None
    if (ending := output.suffix.lower()) not in endings:
        raise StabgapError(f"--output {output} has no known ending; use {', '.join(endings)}.")
    return {".md": "markdown", ".tex": "latex"}.get(ending, ending[1:])


def _parquet(columns: list[str], rows: list[list[Any]]) -> bytes:
    import pyarrow
    import pyarrow.parquet

    if len(set(columns)) < len(columns):
        raise StabgapError("Parquet needs distinct column names; rename the repeats with AS.")
    arrays = []
    for place in range(len(columns)):
        values = [row[place] for row in rows]
        try:
            arrays.append(pyarrow.array(values))
        except pyarrow.ArrowException:  # SQLite lets a column mix text and numbers
            texts = [None if value is None else str(value) for value in values]
            arrays.append(pyarrow.array(texts))
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(arrays, names=columns), buffer)
    return buffer.getvalue()


def code(
    experiment: Annotated[int, typer.Argument(help="An experiment's id.")],
    out: Annotated[Path | None, typer.Option(help="Write the files into this new folder.")] = None,
) -> None:
    """List the code that was stored with an experiment, or get it back."""
    from stabgap import stored_code

    with connected() as client:
        found = get(client, f"/v1/experiments/{experiment}", with_runs=False)
        if not found["code"]:
            raise StabgapError(f"experiment {experiment} was submitted without --code.")
        files = stored_code.unpack(client.request("GET", f"/v1/code/{found['code']}").content)
    if out is None:
        changed = ", with changes" if found["git_dirty"] else ""
        origin = f" from commit {found['git_commit']}{changed}" if found["git_commit"] else ""
        say("\n".join([f"Code {found['code'][:12]}{origin}:", *files]))
        return
    try:
        out.mkdir(parents=True)
        stored_code.write(files, out)
    except OSError as error:
        raise StabgapError(
            f"cannot write into {out}: {error.strerror}; name a new folder."
        ) from None
    say(f"Wrote {out}")
