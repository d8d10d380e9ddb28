"""Reports and figures made in the test's own process."""

from dataclasses import replace
from xml.etree import ElementTree

from stabgap_service.results.figures.draw import draw, render
from stabgap_service.results.figures.style import Style
from stabgap_service.results.figures.subject import choose
from stabgap_service.results.pivot import Axes
from stabgap_service.results.report import build_report

SVG = "{http://www.w3.org/2000/svg}"


def report(conn, *ids, **options):
    return build_report(conn, ids, **options)


def pivoted(conn, *ids, rows="", columns="", metrics="", classifiers=()):
    axes = Axes.asked([rows], [columns], [metrics])
    return build_report(conn, ids, classifiers=classifiers, axes=axes)


def table(found, name):
    (match,) = [shown for shown in found["tables"] if shown["name"] == name]
    return match


def column(table, name):
    return [row[table["header"].index(name)] for row in table["rows"]]


def drawn(conn, kind, *experiments, variants=(), style=None, **options):
    subject = replace(choose(conn, experiments, None, variants), **options)
    return draw(kind, subject, style or Style())


def texts(figure):
    return [node.text for node in ElementTree.fromstring(render(figure, "svg")).iter(f"{SVG}text")]


def points(figure, *fields):
    return [tuple(row.get(name) for name in fields) for row in figure["datasets"]["rows"]]
