"""The manual names all that the service offers, and its links and commands work."""

import json
import re
import shlex
import subprocess
from itertools import takewhile
from pathlib import Path
from typing import get_args

import pytest
import typer

import stabgap
from stabgap.runs.events import EventKind
from stabgap_api.cli.main import app
from support.processes import BIN

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def commands(command=None, words=()):
    command = command or typer.main.get_command(app)
    if not (inner := getattr(command, "commands", None)):
        return {" ".join(words): command}
    return {k: v for name, sub in inner.items() for k, v in commands(sub, (*words, name)).items()}


def test_every_route_event_and_series_is_documented(sqlite_service):
    paths = sqlite_service.http.get("/openapi.json").json()["paths"]
    served = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert set(re.findall(r"`((?:GET|POST|PATCH|DELETE) /[^` ]+)`", page("rest"))) == served
    stored = set(get_args(EventKind)) - {"finished", "failed"}  # these two arrive as `status`
    assert [kind for kind in stored if f"`{kind}`" not in page("rest")] == []
    series = re.findall(r"^# TYPE (\w+)", sqlite_service.http.get("/metrics").text, re.M)
    assert [s for s in series if f"`{s}`" not in page("operations") and "_created" not in s] == []


def test_every_command_and_public_name_is_documented():
    assert [name for name in commands() if f"`stabgap {name}" not in page("cli")] == []
    manual = "".join(file.read_text() for file in PAGES)
    assert [name for name in stabgap.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere_and_commands_parse(file):
    text = file.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = file.parent / target if target else file
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).replace("\\\n", "")
    for line in re.findall(r'^stabgap ((?:"[^"]*"|.)*)', blocks, re.M):  # quotes may span lines
        words = list(
            takewhile(lambda w: w not in ("<", ">", "|"), shlex.split(line, comments=True))
        )
        length = 2 if " ".join(words[:2]) in commands() else 1
        commands()[" ".join(words[:length])].make_context("stabgap", words[length:])


def test_the_readme_works_word_for_word(sqlite_service):
    """Its examples, but for the address and the experiment's id."""
    service, text = sqlite_service, (ROOT / "README.md").read_text()
    (example,) = [block for block in re.findall(r"```sh\n(.*?)```", text, re.S) if "curl" in block]
    script = example.replace("http://127.0.0.1:8000", service.url)
    options = {"env": service.env | {"PATH": f"{BIN}:{service.env['PATH']}"}, "text": True}
    submission, _, rest = script.partition("\nstabgap ")
    number = json.loads(subprocess.check_output(["sh", "-ec", submission], **options))["id"]
    rest = "stabgap " + re.sub(r"(watch|report|plot|experiment_id =) 2\b", rf"\1 {number}", rest)
    shown = subprocess.check_output(["sh", "-ec", rest], cwd=service.folder, **options)
    assert re.search(r"variant +seed +task +before +lowest +after *\n(.*\n)+lwf +1 +5 ", shown)
