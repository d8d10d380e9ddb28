"""The dashboard as people use it: links, Back, drafts and tokens."""

import json
import re
from contextlib import closing
from datetime import timedelta

import pytest
from playwright.sync_api import expect
from sqlalchemy import insert, update

from results.pages import button, saved, status
from results.written import HOSTILE, NOW, add_experiment, add_run, run_row
from stabgap import stored_code
from stabgap_service import tables
from support.browser import TRAINING_MS
from support.cluster import Cluster
from support.runs import tiny
from support.s3 import bucket

pytestmark = pytest.mark.slow


def test_the_place_in_a_list_and_the_search_are_kept(visit, site):
    with site.database.write() as conn:
        ids = [add_experiment(conn, f"many {n}") for n in range(60)]
        conn.execute(insert(tables.runs), [run_row(number, method="rare_method") for number in ids])
    page = visit(site)
    names = page.locator("tbody a")
    page.get_by_label("Search").fill("rare_method")
    button(page, "Next").click()
    expect(names.first).to_have_text("many 34")
    page.get_by_label("Choose many 30").check()
    names.first.click()
    expect(page.locator("h1")).to_have_text("many 34")

    page.go_back()
    expect(names.first).to_have_text("many 34")
    expect(page.get_by_label("Choose many 30")).to_be_checked()
    page.reload()
    button(page, "Previous").click()
    expect(names.first).to_have_text("many 59")
    page.get_by_label("Search").fill(f"#{ids[7]}")
    expect(names).to_have_text(["many 7"])


def test_a_draft_can_be_had_back_and_an_old_check_is_marked(visit, site):
    page = visit(site, "#/new")
    editor, mark = page.get_by_label("Spec"), page.get_by_text("The spec has been edited")
    editor.fill("data: digits")
    button(page, "Check").click()
    expect(page.get_by_role("status")).to_contain_text("The spec is valid")
    expect(mark).to_be_hidden()
    for recipe in ("split-mnist", "demo"):
        page.get_by_label("Recipe").select_option(recipe)
        expect(editor).to_have_value(re.compile(f"name: {recipe}"))
        expect(mark).to_be_visible()
    page.reload()
    button(page, "Bring my draft back").click()
    expect(editor).to_have_value("data: digits")
    expect(button(page, "Bring my draft back")).to_be_hidden()


def test_a_long_queue_says_so_and_leads_to_the_rest(visit, site):
    waiting = site.client.submit(tiny("resources.cpus=99", seeds=list(range(101))))
    try:
        page = visit(site, "#/cluster")
        expect(page.locator("main")).to_contain_text("The first 100 of 101.")
        page.get_by_role("link", name="See all queued runs").click()
        for number in range(2, 6):
            button(page, "Next").click()
            expect(page.locator("main")).to_contain_text(f"Page {number}")
        last = f"Run {waiting['runs'][-1]['id']}"
        expect(page.locator("tbody a")).to_have_text([last, waiting["name"]])
    finally:
        site.client.cancel(waiting)


def test_the_read_token_is_shown_as_such_and_can_sign_out(visit, site):
    with site.database.write() as conn:
        add_run(conn, experiment := add_experiment(conn), status="cancelled")
    page = visit(site, f"#/experiments/{experiment}")
    expect(button(page, "Delete")).to_be_enabled()
    expect(page.get_by_text("Read-only", exact=True)).to_be_hidden()
    button(page, "Sign out").click()
    assert page.evaluate("localStorage.length") == 0

    page.get_by_label("Token").fill(site.read_token)
    button(page, "Sign in").click()
    expect(page.get_by_text("Read-only", exact=True)).to_be_visible()
    for name in ("Retry", "Delete"):
        expect(button(page, name)).to_be_disabled()
    page.get_by_role("link", name="New experiment").click()
    expect(button(page, "Submit")).to_be_disabled()


def test_paused_halved_and_incomplete_runs_are_shown_with_what_can_be_done(visit, site):
    offered = {"paused": ["Cancel"], "halved": ["Retry"], "incomplete": []}
    with site.database.write() as conn:
        experiment = add_experiment(conn, "states")
        runs = {name: add_run(conn, experiment, variant=name, status=name) for name in offered}
    page = visit(site, f"#/experiments/{experiment}")
    expect(page.locator("tbody .status")).to_have_text(list(offered))
    expect(page.locator(".heading")).to_contain_text("1 paused · 1 halved · 1 incomplete")
    ended = page.locator(".heading .bar .halved")  # or a finished sweep would look unfinished
    expect(ended).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_label("Status").select_option("halved")
    expect(page.locator("tbody .status")).to_have_text(["halved"])

    for name, run in runs.items():
        visit(site, f"#/runs/{run}")
        expect(page.locator("h1")).to_have_text(f"Run {run}")  # the experiment is paused too
        expect(status(page)).to_have_text(name)
        assert [verb for verb in ("Cancel", "Retry") if button(page, verb).count()] == offered[name]
    site.client.cancel(experiment)


def test_an_owner_edits_their_own_experiment_and_no_other(visit, site):
    token = site.http.post("/v1/tokens", json={"name": "user-1"}).json()["token"]
    with site.database.write() as conn:
        mine, other = (add_experiment(conn, name) for name in ("own", "other"))
        conn.execute(insert(tables.runs), [run_row(mine), run_row(other)])
        conn.execute(update(tables.experiments).filter_by(id=mine).values(owner="user-1"))
    page = visit(site, f"#token={token}")
    expect(button(page, "Sign out user-1")).to_be_visible()
    visit(site, f"#/experiments/{other}")
    expect(button(page, "Edit")).to_be_disabled()

    visit(site, f"#/experiments/{mine}")
    expect(page.locator(".heading")).to_contain_text("by user-1")
    button(page, "Edit").click()
    page.get_by_label("Tags").fill("a, b\n\nc")
    page.get_by_label("Notes").fill(HOSTILE)
    button(page, "Save changes").click()
    expect(page.locator(".tag")).to_have_text(["a, b", "c"])
    expect(page.locator(".notes")).to_have_text(HOSTILE)
    visit(site, "#/?search=user-1")
    expect(page.locator("tbody a")).to_have_text(["own"])


def test_stored_code_is_downloaded_and_rerun_and_weights_are_pruned(visit, site, tmp_path):
    (tmp_path / "notes.py").write_text("WHY = 1")
    first = site.client.submit(tiny("training.epochs=1", name="coded"), code=tmp_path)
    page = visit(site, f"#/experiments/{first['id']}")
    expect(status(page)).to_have_text("succeeded", timeout=TRAINING_MS)
    archive = saved(page, button(page, "Download").click).read_bytes()
    assert stored_code.unpack(archive) == {"notes.py": b"WHY = 1"}
    page.on("dialog", lambda dialog: dialog.accept())
    with page.expect_event("dialog", lambda dialog: dialog.message.startswith("Freed")):
        button(page, "Prune").click()
    assert len(site.client.run(first["runs"][0])["weights"]) == 1

    button(page, "Rerun").click()
    expect(page.get_by_label("Spec")).to_have_value(re.compile('"name": "coded"'))
    button(page, "Submit").click()
    expect(page.locator(".heading")).to_contain_text(f"Experiment {first['id'] + 1}")
    assert site.client.wait(first["id"] + 1)["code"] == first["code"]


def test_a_resumed_runs_work_is_apart_from_its_pauses(visit, site):
    times = {"started_at": NOW, "finished_at": NOW + timedelta(hours=9)}
    with site.database.write() as conn:
        run = add_run(conn, add_experiment(conn), **times)
        costs = update(tables.stages).where(tables.stages.c.run_id == run)
        conn.execute(costs.values(train_seconds=500, eval_seconds=100))
    page = visit(site, f"#/runs/{run}")
    expect(page.locator(".heading")).to_contain_text("ran for 10 min · 9.0 h with waiting")


def test_the_main_pages_with_two_nodes_and_artifacts_in_s3(visit, start_service):
    with closing(Cluster()) as cluster, bucket("pages") as (_, environment):
        cluster.start_head()
        cluster.add_worker(environment=environment)
        cluster.add_worker(environment=environment)
        settings = {"ray_address": cluster.address, "artifacts": "s3://pages/lab"}
        service = start_service(environment=cluster.secret | environment, **settings)
        page = visit(service, "#/new")
        page.get_by_label("Spec").fill(json.dumps(tiny("training.epochs=1", seeds=[0, 1])))
        button(page, "Submit").click()
        expect(status(page)).to_have_text("succeeded", timeout=TRAINING_MS)
        expect(page.locator(".figure svg")).to_contain_text("over 2 seeds")

        page.get_by_role("link", name="Run 1").click()
        model = saved(page, button(page, "Export model").click)
        assert model.read_bytes() == service.http.get("/v1/runs/1/export").content
        page.get_by_role("link", name="Cluster").click()
        expect(page.locator(".card", has_text="Nodes").get_by_text("0 of 1")).to_have_count(2)
        page.goto("about:blank")  # before the service goes
        service.stop()
