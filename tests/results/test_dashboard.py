"""The dashboard in Chromium."""

import json
import re
from contextlib import closing

import pytest
from playwright.sync_api import expect
from sqlalchemy import insert, update

from results.pages import button, card, fits, saved, status
from results.written import HOSTILE, NOW, add_curve, add_experiment, add_run, listing, run_row
from stabgap_service import tables
from support.browser import TRAINING_MS
from support.runs import Gate, tiny
from support.site import Site

pytestmark = pytest.mark.slow


def test_submit_watch_cancel_and_retry(visit, sqlite_service, tmp_path):
    gate, page = Gate(tmp_path), visit(sqlite_service)
    try:
        page.get_by_role("link", name="New experiment").click()
        page.get_by_label("Spec").fill(json.dumps(gate.spec))
        button(page, "Check").click()
        expect(page.get_by_role("status")).to_contain_text("The spec is valid: 1 run.")
        button(page, "Submit").click()
        page.get_by_role("link", name=re.compile(r"^Run\s\d+")).click()
        gate.reached()

        # Three classifiers, after task 1's four epochs and two of task 2.
        expect(page.locator("h1")).to_contain_text("Run")
        expect(page.locator(".figure").first).to_have_attribute("data-points", "18")
        expect(status(page)).to_have_text("running")
        line = page.locator(".figure .mark-line path").first
        short = line.bounding_box()["width"]
        button(page, "Cancel").click()
        expect(status(page)).to_have_text("cancelled")
    finally:
        gate.open()
    button(page, "Retry").click()

    expect(status(page)).to_have_text("succeeded", timeout=TRAINING_MS)
    expect(page.locator(".figure").first).to_have_attribute("data-points", "36")
    assert line.bounding_box()["width"] > 1.5 * short
    expect(page.locator("main")).to_contain_text("Attempt 2 started.")
    model = sqlite_service.http.get(f"/v1/runs/{page.url.rpartition('/')[2]}/export")
    assert saved(page, button(page, "Export model").click).read_bytes() == model.content


def test_a_bad_spec_and_a_failed_run_say_why(visit, site, tmp_path):
    page = visit(site, "#/new")
    page.get_by_label("Spec").fill("data: digits\ntraining: {epoch: 3}")
    button(page, "Submit").click()
    expect(page.get_by_role("status")).to_contain_text("did you mean")
    assert "422" in visit.errors.pop()  # the browser logs every refusal

    experiment = site.finish(Gate(tmp_path, then="raise").spec)
    visit(site, f"#/experiments/{experiment['id']}")
    expect(page.locator(".card.error")).to_contain_text("the gate is shut")
    page.locator(".card.error a").click()
    page.get_by_text("Traceback", exact=True).click()
    expect(page.locator("details pre").first).to_contain_text("after_step")

    visit(site, f"#/experiments/{experiment['id']}")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.locator("h1")).to_have_text("Experiments")
    assert not site.rows("SELECT 1 FROM experiments WHERE id = :id", id=experiment["id"])


def test_the_sql_console(visit, each_site):
    with each_site.database.write() as conn:
        add_run(conn, experiment := add_experiment(conn, "queried"), {"head": {}})
    page = visit(each_site, "#/sql")
    expect(button(page, "Run query")).to_be_visible()
    for entry in page.locator(".entries button").all():
        with page.expect_response("**/v1/sql?*") as answer:
            entry.click()
        assert answer.value.ok, entry.inner_text()
        expect(button(page, "Run query")).to_be_enabled()
    assert sorted(page.locator(".entries code").all_inner_texts()) == sorted(tables.READABLE)

    query = f"SELECT name, '<b>x</b>' AS bold FROM experiments WHERE id = {experiment}"
    page.get_by_label("Query").fill(query)
    page.get_by_label("Query").press("Control+Enter")
    expect(page.locator("td")).to_have_text(["queried", "<b>x</b>"])
    assert saved(page, button(page, "CSV").click).read_text() == "name,bold\nqueried,<b>x</b>\n"

    page.get_by_label("Query").fill("DELETE FROM runs")
    button(page, "Run query").click()
    expect(page.locator("pre.error")).to_contain_text("only one SELECT")
    assert "422" in visit.errors.pop()


def test_hostile_names_stay_text(visit, site):
    spec = tiny("training.epochs=1", name=HOSTILE, tags=[HOSTILE], variants={HOSTILE: {}, "b": {}})
    experiment = site.finish(spec)
    address = f"#/experiments/{experiment['id']}"
    for place, where in [
        ("#/", "tbody tr:first-child .tag"),
        (f"#/runs/{experiment['runs'][0]['id']}", ".heading p"),
        (address, "h1"),
        (address, ".verdict"),
        (f"{address}?figure=accuracy", ".figure .role-legend"),
    ]:
        page = visit(site, place)
        expect(page.locator(where).first).to_contain_text(HOSTILE)
        assert page.locator("main img").count() == 0
    page.locator(".figure .mark-symbol.role-mark path").first.hover(force=True)
    expect(page.locator("#vg-tooltip-element")).to_be_visible()
    assert page.locator("#vg-tooltip-element img").count() == 0


def test_an_imported_run_with_many_classifiers(visit, site):
    labels = ["z", "10", "2", "constructor", HOSTILE]
    scores = {"acc": 0.5, "sg": 0.25, "min_acc_in_task": 0.4, "ltb": 0.1}
    latest = {label: scores | {"place": place} for place, label in enumerate(labels)}
    with site.database.write() as conn:
        experiment = add_experiment(conn)
        spec = listing(*labels) | {"keep_weights": "none"}
        fields = {"spec": spec, "latest": latest, "imported": True}
        run = add_run(conn, experiment, {label: {"sg": -0.5} for label in labels}, **fields)
        conn.execute(update(tables.stages).where(tables.stages.c.run_id == run).values(gmacs=None))

    page = visit(site, f"#/runs/{run}")
    expect(page.locator("td .dot")).to_have_text(labels)
    expect(page.locator(".heading p").first).to_contain_text("imported")
    expect(page.locator(".heading button")).to_have_count(0)

    visit(site, f"#/experiments/{experiment}")
    expect(card(page, "Runs").locator(".dot")).to_have_text("z")
    expect(page.locator("td", has_text="-50.0")).to_have_count(len(labels))
    assert page.locator("main img").count() == 0


def test_a_failed_analysis_is_shown_until_it_is_made_good(visit, site):
    def analysed(**outcome):
        job = {"run_id": run, "kinds": ["probe"], "options": {}, "created_at": NOW}
        with site.database.write() as conn:
            needs = {"priority": 0, "cpus": 1, "cpus_auto": False}
            conn.execute(insert(tables.analyses), job | needs | outcome)

    with site.database.write() as conn:
        run = add_run(conn, add_experiment(conn), {"head": {}})
    analysed(status="failed", reason="too few images", traceback="in probe")

    page = visit(site, f"#/runs/{run}")
    expect(page.locator(".card.error h2")).to_have_text("An analysis failed (probe)")
    expect(page.locator(".card.error pre")).to_have_text(["too few images", "in probe"])
    analysed(status="succeeded")
    expect(page.locator(".card.error")).to_have_count(0)


def test_signing_in(visit, site):
    page = visit(site, "#/cluster", signed_in=False)
    for wrong in ("wrong", f"“{site.token}”"):
        page.get_by_label("Token").fill(wrong)
        button(page, "Sign in").click()
        expect(page.get_by_label("Token")).to_have_value("")
        expect(page.locator("main")).to_contain_text("That token is not this service's")
    page.get_by_label("Token").fill(site.token)
    button(page, "Sign in").click()

    expect(page.locator("main")).to_contain_text("CPUs in use")
    page.reload()
    expect(page.locator("main")).to_contain_text("CPUs in use")
    assert site.token not in page.url
    visit.errors[:] = [error for error in visit.errors if "401" not in error]


def test_the_theme_follows_the_system_until_it_is_chosen(visit, site):
    with site.database.write() as conn:
        add_curve(conn, add_run(conn, experiment := add_experiment(conn), {"head": {}}), [0.5, 0.7])
    page = visit(site, f"#/experiments/{experiment}")
    title = page.locator(".figure text", has_text="Accuracy on task 1").last
    expect(title).to_have_attribute("fill", "#1c2330")
    page.emulate_media(color_scheme="dark")
    expect(title).to_have_attribute("fill", "#e6e9ef")
    expect(page.locator("body")).to_have_css("color", "rgb(230, 233, 239)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(title).to_have_attribute("fill", "#1c2330")


def test_empty_and_with_a_thousand_runs_on_a_phone(visit, tmp_path):
    with closing(Site(tmp_path, trains=False)) as service:
        page = visit(service.start())
        page.set_viewport_size({"width": 375, "height": 700})
        expect(page.locator("main")).to_contain_text("No experiments yet")
        with service.database.write() as conn:
            experiment = add_experiment(conn, "long" * 40)
            for n in range(20):
                first = add_run(conn, experiment, {"head": {}, "nmc": {}}, variant=f"v{n}")
                add_curve(conn, first, [0.5, 0.7])
            rest = [run_row(experiment, f"v{n % 20}", 1 + n, "cancelled") for n in range(980)]
            conn.execute(insert(tables.runs), rest)

        for place, words in {
            "#/": "20 succeeded · 980 cancelled",
            "#/new": "finetune",
            "#/sql": "Run query",
            "#/cluster": "Nothing is running.",
            f"#/runs/{first}": "Accuracy on task 1",
            f"#/experiments/{experiment}": "the first 10 of 20 variants",
        }.items():
            expect(visit(service, place).locator("main")).to_contain_text(words)
            assert fits(page), place
        runs = page.get_by_role("link", name=re.compile(r"^Run\s"))
        expect(runs).to_have_count(25)
        button(page, "Next").click()
        expect(runs.first).to_have_text("Run 26")
        page.get_by_label("Status").select_option("succeeded")
        expect(runs).to_have_count(20)
        page.goto("about:blank")  # before the service goes
