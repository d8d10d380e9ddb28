"""Reports and figures made in the test's own process."""

from xml.etree import ElementTree

from stabgap_service.figures.draw import draw, render
from stabgap_service.figures.subject import Subject, choose
from stabgap_service.reports.layout import lay_out
from stabgap_service.reports.pivot import Axes, pivot_of
from stabgap_service.reports.report import build_report

SVG = "{http://www.w3.org/2000/svg}"


def report(conn, *ids, **options):
    return lay_out(build_report(conn, ids, **options))


def pivoted(conn, *ids, rows="", columns="", metrics="", classifiers=()):
    found, axes = (
        build_report(conn, ids, classifiers=classifiers),
        Axes.asked([rows], [columns], [metrics]),
    )
    return lay_out(found, pivot_of(conn, found, axes, all_classifiers=bool(classifiers)))


def table(found, name):
    (own,) = [own for own in found["tables"] if own["name"] == name]
    return own


def column(table, name):
    return [row[table["header"].index(name)] for row in table["rows"]]


def drawn(conn, kind, *experiments, variants=(), width=780, height=None, **options):
    subject = Subject(conn, *choose(conn, experiments, None, variants), **options)
    return draw(kind, subject, width, "light", height=height)


def texts(figure):
    return [node.text for node in ElementTree.fromstring(render(figure, "svg")).iter(f"{SVG}text")]


def points(figure, *fields):
    return [tuple(row.get(name) for name in fields) for row in figure["datasets"]["rows"]]
