"""The report as one file, which a browser must open offline."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import yaml

from results.written import HOSTILE, add_experiment, add_trained
from support.local_api import api

CURVES = {"head": [[[900], [900]], [[300, 800], [600, 800]]]}


class Page(HTMLParser):
    def __init__(self, database, **choices):
        super().__init__()
        self.tags, self.texts, self.figures = set(), {}, []
        with api(database.settings) as http:
            answer = http.get("/v1/experiments/1/report", params={"format": "html"} | choices)
        assert answer.headers["Content-Type"] == "text/html; charset=utf-8"
        self.feed(answer.text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if address := dict(attrs).get("src") or dict(attrs).get("href"):
            svg = base64.b64decode(address.removeprefix("data:image/svg+xml;base64,"))
            self.figures.append(" ".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.lasttag, []).append(data)


def test_it_holds_the_table_the_figures_and_the_specs_and_users_text_stays_text(database):
    posted = {"name": HOSTILE, "data": "digits"}
    with database.write() as conn:
        experiment = add_experiment(conn, HOSTILE, posted)
        for variant in ("plain", "<script>"):
            add_trained(conn, experiment, CURVES, variant=variant)
    page = Page(database)
    assert HOSTILE in page.texts["h1"][0] and "script" not in page.tags
    assert {"plain", "<script>", "70.0"} <= {*page.texts["td"]}
    assert page.texts["p"][0].startswith("At a task switch") and "<script>" in page.texts["p"][0]
    assert any("plain" in words and "<script>" in words for words in page.figures)
    first, *resolved = map(yaml.safe_load, page.texts["pre"])
    assert first == posted and [spec["evaluation"]["every_steps"] for spec in resolved] == [1, 1]


def test_its_figures_show_the_variants_that_its_table_does(database):
    with database.write() as conn:
        experiment = add_experiment(conn)
        for variant in ("winner", "second", "third"):
            add_trained(conn, experiment, CURVES, variant=variant)
        halved = {"status": "halved", "reason_code": "halved"}
        add_trained(conn, experiment, CURVES, variant="stopped", **halved)

    def drawn(**choices):
        words = " ".join(Page(database, **choices).figures)
        return [name for name in ("winner", "second", "third", "stopped") if name in words]

    assert drawn() == ["winner", "second", "third"]
    assert drawn(variant=["winner", "third"]) == ["winner", "third"]
