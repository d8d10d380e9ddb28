"""The dashboard can be used with keys alone, and axe-core finds no serious fault in it."""

import json
import re
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from results.pages import button, card, saved, status
from results.written import add_experiment, add_run, add_settings, add_trained, with_rate
from stabgap_service import tables
from support.browser import TRAINING_MS
from support.runs import Gate, tiny

pytestmark = pytest.mark.slow

AXE = Path(sys.prefix, "node_modules/axe-core/axe.min.js")
"""`make test-slow` installs it."""
DIP = [[[900]] * 4, [[300, 800], [500, 800], [700, 800], [800, 800]]]
MOST_TABS = 120
FOCUS = """(targets) => {
    const focused = document.activeElement;
    if (focused === document.body) return { seen: true, name: 'body' };  // past the end
    const box = focused.getBoundingClientRect();
    const inWindow = box.width > 0 && box.bottom > 0 && box.top < innerHeight;
    const seen = inWindow && getComputedStyle(focused).outlineStyle !== "none";
    return { arrived: targets.includes(focused), seen, name: focused.outerHTML.slice(0, 80) };
}"""


def tab_to(target, key="Tab"):
    """Press Tab until `target` has the focus, which must be seen at every stop."""
    expect(target).to_be_visible()
    if target.evaluate("target => target === document.activeElement"):
        return
    passed = []
    for _ in range(MOST_TABS):
        target.page.keyboard.press(key)
        focus = target.evaluate_all(FOCUS)
        assert focus["seen"], focus["name"]
        if focus.get("arrived"):
            return
        passed.append(focus["name"])
    raise AssertionError(f"Tab does not reach {target}; it passed {list(dict.fromkeys(passed))}")


def press(target, key="Enter", by="Tab"):
    tab_to(target, by)
    target.page.keyboard.press(key)


def write(target, text):
    """The last letter is typed, since a handler can swallow keys but not a paste."""
    press(target, "Control+a")
    target.page.keyboard.insert_text(text[:-1])
    target.page.keyboard.type(text[-1])


def go_to(page, name):
    press(page.locator("header").get_by_role("link", name=name, exact=True), by="Shift+Tab")
    expect(page.locator("h1")).to_have_text(name)


def test_the_everyday_work_is_done_with_keys_alone(visit, site, tmp_path):
    with site.database.write() as conn:
        add_trained(conn, add_experiment(conn, "earlier"), {"head": DIP})
    gate, page = Gate(tmp_path), visit(site, signed_in=False)
    keys = page.keyboard
    write(page.get_by_label("Token"), site.token)
    keys.press("Enter")
    expect(page.locator("h1")).to_have_text("Experiments")

    go_to(page, "New experiment")
    variants = {"slow": {"training.lr": 0.01}, "usual": {}}
    write(
        page.get_by_label("Spec"), json.dumps(gate.spec | {"name": "keyed", "variants": variants})
    )
    press(button(page, "Check"))
    expect(page.get_by_role("status")).to_contain_text("valid: 2 runs.", timeout=TRAINING_MS)
    expect(button(page, "Check")).to_be_focused()
    try:
        press(button(page, "Submit"), by="Shift+Tab")
        gate.reached()
        # The figure pushes the table down when it arrives, and with it any link in focus.
        expect(page.locator(".figure")).to_have_attribute("data-points", re.compile("[1-9]"))
        first_run = page.get_by_role("link", name=re.compile(r"^Run\s")).first
        tab_to(first_run)
    finally:
        gate.open()
    expect(status(page)).to_have_text("succeeded", timeout=TRAINING_MS)
    expect(page.locator("tbody .status")).to_have_text(["succeeded"] * 2)
    expect(first_run).to_be_focused()  # though its table was built anew many times

    keys.press("Enter")
    expect(page.locator("h1")).to_contain_text("Run")
    assert saved(page, lambda: press(button(page, "Export model"))).stat().st_size
    press(page.get_by_text("Resolved spec"))
    expect(page.locator("details[open] pre")).to_contain_text("gated")
    press(page.locator(".heading a").first, by="Shift+Tab")

    press(button(page, "Edit"))
    expect(page.get_by_label("Name")).to_be_focused()
    keys.press("Control+a")
    keys.type("by keys")
    press(button(page, "Save changes"))
    expect(page.locator("h1")).to_have_text("by keys")
    expect(page.locator(".heading")).to_be_focused()

    figure = page.locator(".figure")
    expect(figure).to_have_attribute("data-kind", "why")
    press(page.locator(".tabs button").nth(1))
    expect(figure).not_to_have_attribute("data-kind", "why")
    expect(page.locator(".tabs button").nth(1)).to_be_focused()

    results = card(page, "Results")
    press(page.get_by_label("All against…"), "ArrowDown")
    expect(page.locator(".verdict")).to_contain_text("Against slow")
    expect(page.get_by_label("All against…")).to_be_focused()
    press(results.get_by_label("Save"), "Space")
    latex = saved(page, lambda: [keys.press(key) for key in ("l", "Enter")])
    assert r"\toprule" in latex.read_text()
    press(button(results.locator("table").first, "variant"))
    expect(results.locator("th[aria-sort] button")).to_be_focused()

    go_to(page, "Experiments")
    for name in ("by keys", "earlier"):
        press(page.get_by_label(f"Choose {name}"), "Space")
    press(button(page, "Compare"), by="Shift+Tab")
    press(page.get_by_text("All variants"))
    press(page.get_by_label("by keys / slow", exact=True), "Space")
    expect(results.locator("table").first).not_to_contain_text("usual")
    expect(page.locator(".figure svg")).not_to_contain_text("usual")
    keys.press("Escape")
    expect(page.get_by_text("1 of the variants")).to_be_focused()

    go_to(page, "SQL")
    write(page.get_by_label("Query"), "SELECT name FROM experiments WHERE name = 'by keys'")
    keys.press("Control+Enter")
    assert saved(page, lambda: press(button(page, "CSV"))).read_text() == "name\nby keys\n"

    go_to(page, "Cluster")
    tab_to(card(page, "Nodes").locator("table"))
    press(page.get_by_label("Switch between light and dark"), by="Shift+Tab")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    press(button(page, "Sign out"), by="Shift+Tab")
    expect(page.get_by_label("Token")).to_be_visible()


def add_every_status(conn, high_rate):
    """Return an experiment with results and with each status that needs no worker, and its runs."""
    experiment = add_experiment(conn, "every status")
    labels = {"tags": ["a tag"], "notes": "A note."}
    conn.execute(update(tables.experiments).filter_by(id=experiment).values(labels))
    runs = {}
    for variant, rate in {"slow": 0.01, "fast": high_rate}.items():
        runs["succeeded"] = add_trained(
            conn, experiment, {"head": DIP, "nmc": DIP}, variant=variant
        )
        add_settings(conn, runs["succeeded"], with_rate(rate))
    for seed, name in enumerate(("failed", "cancelled", "halved", "incomplete"), 1):
        why = {"reason": "a reason", "traceback": "a traceback"}
        runs[name] = add_run(conn, experiment, variant="slow", seed=seed, status=name, **why)
    return experiment, runs


def serious_faults(page):
    """Check one theme on a desk and the other on a phone, where tables scroll sideways."""
    for theme, width in (("light", 1280), ("dark", 390)):
        page.emulate_media(color_scheme=theme)
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.locator("[aria-busy=true]")).to_have_count(0)
        for fault in page.evaluate("axe.run({ resultTypes: ['violations'] })")["violations"]:
            if fault["impact"] in ("serious", "critical"):
                for node in fault["nodes"]:
                    yield f"{page.url}, {theme}: {fault['id']} in {node['html'][:150]}"


def test_axe_finds_no_serious_fault_on_any_page_in_either_theme(visit, site, need, tmp_path):
    need(AXE.exists(), "axe-core")
    with site.database.write() as conn:
        (one, runs), (other, _) = (add_every_status(conn, rate) for rate in (0.1, 0.2))

    page, faults = visit(site, signed_in=False), []
    page.evaluate(AXE.read_text())

    def check(place, words, *buttons):
        visit(site, place)
        for name in buttons:
            page.get_by_text(name, exact=True).first.click()
        expect(page.locator("main")).to_contain_text(words)
        for figure in page.locator(".figure").all():
            expect(figure).to_have_attribute("data-points", re.compile(r"\d"))
        faults.extend(serious_faults(page))

    check("#/", "Sign in")
    check(f"#token={site.token}", "every status")
    check(f"#/experiments/{one}", "Results at the end", "Edit", "All variants")
    check(f"#/compare/{one},{other}", "training.lr")
    check(f"#/runs/{runs['failed']}", "Why it failed", "Traceback")
    check("#/new", "The spec is valid", "Check")
    check("#/sql?query=SELECT *, NULL AS missing FROM runs LIMIT 3", "3 rows")
    page.get_by_label("Query").fill("edited")
    faults.extend(serious_faults(page))
    check("#/nowhere", "Not found")

    gate = Gate(tmp_path)
    try:
        running, _ = gate.hold(site)
        waiting = site.client.submit(tiny("resources.cpus=99"))
        check("#/cluster", f"Run {waiting['runs'][0]['id']}")
        check("#/runs?status=running", f"Run {running}")
        check(f"#/runs/{running}", "Attempt 1 started")
        site.client.cancel(waiting)
    finally:
        gate.open()
    site.ended(running)
    assert not faults, "\n".join(faults)
