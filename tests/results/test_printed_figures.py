"""Figures at a paper's widths, as the files have them, and the options that style them."""

import io
import re
import shutil
import subprocess
from itertools import product
from xml.etree import ElementTree

import pytest
from PIL import Image

from results.four_variants import four_variants
from results.shown import SVG, drawn, texts
from results.written import add_experiment, add_trained
from run_folders.commands import Site
from stabgap.errors import SpecError
from stabgap_service.results.figures.draw import render
from stabgap_service.results.figures.kinds import KINDS
from stabgap_service.results.figures.style import Style
from stabgap_service.results.figures.text import fold

WIDTHS = {"column": 228, "page": 466}
FLOATS = {"column": "figure", "page": "figure*"}
CLASSIFIERS = ("head", "nmc", "nmc_oracle")


def written_sweep(conn, tasks=3, sizes=(1, 5, 10, 20), classifiers=CLASSIFIERS):
    experiment = add_experiment(conn)
    curve = [[[500] * task, [900] * task] for task in range(1, tasks + 1)]
    for size in sizes:
        curves = dict.fromkeys(classifiers, curve)
        add_trained(conn, experiment, curves, variant=f"memory.per_class={size}")
    return experiment


def printed_size(svg):
    """Return the width, the height and the smallest text's size, all in points."""
    root = ElementTree.fromstring(svg)
    width, height = (float(root.get(side).removesuffix("pt")) for side in ("width", "height"))
    scale = width / float(root.get("viewBox").split()[2])
    sizes = [float(node.get("font-size").removesuffix("px")) for node in root.iter(f"{SVG}text")]
    return width, height, scale * min(sizes)


def words(svg):
    """Return each text that shows, with its lines joined."""
    nodes = ElementTree.fromstring(svg).iter(f"{SVG}text")
    return ["".join(node.itertext()) for node in nodes if node.get("opacity") != "0"]


@pytest.mark.slow
def test_every_kind_of_a_sweep_fits_a_two_column_page_with_text_of_7_points(site, need, tmp_path):
    need(shutil.which("pdflatex"), "pdflatex")
    experiment, floats = four_variants(site), []
    for kind, width in product(KINDS, WIDTHS):
        svg = site.client.figure(experiment, kind=kind, width=width)
        pdf = site.client.figure(experiment, kind=kind, width=width, format="pdf")

        wide, high, smallest = printed_size(svg)
        assert (wide, smallest >= 7) == (WIDTHS[width], True), (kind, width, smallest)
        page = re.search(rb"/MediaBox \[0 0 (\S+) (\S+)\]", pdf).groups()
        assert tuple(map(float, page)) == pytest.approx((wide, high), abs=0.01)
        assert not [text for text in words(svg) if text.endswith("…")], (kind, width)
        (tmp_path / f"{kind}-{width}.pdf").write_bytes(pdf)
        body = rf"\includegraphics{{{kind}-{width}}}\caption{{{'Two lines of words. ' * 4}}}"
        floats.append(rf"\begin{{{FLOATS[width]}}}{body}\end{{{FLOATS[width]}}}\clearpage")

    start = r"\documentclass[twocolumn]{article}\usepackage{graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([start, *floats, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert re.findall(r"(?:Overfull|Float too large).*", log) == []


@pytest.mark.parametrize("kind", ["matrix", "steps"])
def test_the_most_panels_of_ten_tasks_fit_a_column(sqlite_conn, kind):
    figure = drawn(sqlite_conn, kind, written_sweep(sqlite_conn, 10), style=Style("column"))
    width, height, smallest = printed_size(render(figure, "svg"))
    assert width == 228 and height <= 510 and smallest >= 7


def test_a_figure_that_no_page_can_hold_is_refused(sqlite_conn):
    experiment = written_sweep(sqlite_conn, 16, sizes=(1, 5), classifiers=CLASSIFIERS[:2])
    with pytest.raises(SpecError, match="a paper has 228 × 510; choose less to draw"):
        render(drawn(sqlite_conn, "steps", experiment, style=Style("column")), "pdf")


@pytest.mark.parametrize(
    ("kind", "axis"),
    [
        ("accuracy", "Accuracy on task 2 (%)"),
        ("steps", "Accuracy on task 2 (%)"),
        ("boundary", "Updates since the switch to task 2"),
    ],
)
def test_with_no_title_an_axis_says_which_task_is_shown(sqlite_conn, kind, axis):
    experiment = written_sweep(sqlite_conn, sizes=[1])
    found = texts(drawn(sqlite_conn, kind, experiment, task=2, style=Style(title=False)))
    assert axis in found


def test_the_command_the_client_and_the_route_style_a_figure_alike(tmp_path):
    with Site(tmp_path / "home") as site:
        with site.database.write() as conn:
            experiment = written_sweep(conn, sizes=(1, 10))
        asked = {"width": "column", "title": False, "legend": "right", "classifier": "head"}
        asked |= {"x_label": "Task", "y_label": "Score", "y_range": (0, 200)}
        labels = {"memory.per_class=1": "M = 1", "memory.per_class=10": "many"}
        pairs = [f"{name}={label}" for name, label in labels.items()]
        options = "--width column --no-title --legend right --classifier head --x-label Task"
        options += " --y-label Score --y-range 0 200"
        options = [*options.split(), "--label", pairs[0], "--label", pairs[1]]

        site.cli("plot", experiment, *options, "-o", tmp_path / "a.svg")
        svg = site.client.figure(experiment, label=labels, **asked)
        query = asked | {"experiment": experiment, "label": pairs, "format": "svg"}
        routed = site.client.request("GET", "/v1/figures/accuracy", params=query).content
        png = site.client.figure(experiment, width="column", format="png")
        bare = site.client.figure(experiment, legend="none")

    assert words(svg) == words(routed) == words((tmp_path / "a.svg").read_bytes())
    ticks = ["0", "50", "100", "150", "200"]
    assert words(svg) == ["1", "2", "3", "Task", *ticks, "Score", "M = 1", "many"]
    assert Image.open(io.BytesIO(png)).width == pytest.approx(228 * 300 / 72, abs=1)
    assert "memory.per_class=1" not in words(bare)


@pytest.mark.parametrize("sizes", [[1], [1, 10]], ids=["one panel", "several"])
def test_an_axis_label_stays_text(sqlite_conn, sizes):
    labels = {"x_label": r'a \" + datum + "', "y_label": r"$\uparrow \xi$"}
    experiment = written_sweep(sqlite_conn, sizes=sizes, classifiers=["head"])
    for kind in ("accuracy", "matrix"):
        svg = render(drawn(sqlite_conn, kind, experiment, style=Style(**labels)), "svg")
        assert set(labels.values()) <= set(words(svg))


def test_long_names_are_folded_and_never_cut(sqlite_conn):
    sizes = [f"5 training.backbone_lr_factor=0.001 method.strength={n}" for n in (10, 100)]
    experiment = written_sweep(sqlite_conn, sizes=sizes, classifiers=["head"])
    for kind in ("accuracy", "matrix"):  # in a legend, and above panels
        svg = render(drawn(sqlite_conn, kind, experiment, style=Style(width=334)), "svg")
        shown = [text.replace(" ", "") for text in words(svg) if text.startswith("memory")]
        assert shown == [f"memory.per_class={size}".replace(" ", "") for size in sizes]
        assert float(ElementTree.fromstring(svg).get("width")) <= 334


def test_text_is_folded_between_words_while_a_word_fits():
    assert fold("head; online class-incremental; test split", 10, 90) == [
        "head; online",
        "class-incremental;",
        "test split",
    ]
    assert fold("training.lr=0.001", 10, 52) == ["training.lr=", "0.001"]
