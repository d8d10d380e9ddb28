"""The dashboard does only what was meant, keeps the reader's place, and says only what is so."""

import json
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from sqlalchemy import insert, update

from results.pages import button, status
from results.written import NOW, add_experiment, add_run, add_trained, resolved, run_row
from stabgap_service import tables
from stabgap_service.store import stream
from support.runs import tiny

pytestmark = pytest.mark.slow
NEVER_STARTS = {"cpus": 99}


def waiting_spec(name):
    return tiny(name=name, resources=NEVER_STARTS)


def named(site, name):
    return site.rows("SELECT id FROM experiments WHERE name = :name", name=name)


def written(site, name="written", **run):
    """The ids of an experiment and of its one run."""
    with site.database.write() as conn:
        experiment = add_experiment(conn, name)
        return experiment, add_run(conn, experiment, **NEVER_STARTS, **run)


def many(site, name, count):
    with site.database.write() as conn:
        ids = [add_experiment(conn, f"{name} {n}") for n in range(count)]
        conn.execute(insert(tables.runs), [run_row(number) for number in ids])
    return ids


def new_token(site, name):
    return site.http.post("/v1/tokens", json={"name": name}).json()["token"]


def double_click(page, first, replacement):
    """The second click comes once the page has answered the first."""
    button(page, first).hover()
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        button(page, replacement).hover()


def posts_of(page):
    sent = []
    page.on("request", lambda one: one.method == "POST" and sent.append(one.url.split("/")[-1]))
    return sent


def scrolled_to(page, top):
    page.wait_for_function("top => Math.abs(scrollY - top) < 2", arg=top)


@contextmanager
def answers_lost(page, pattern, reach_service=False):
    def cut(route):
        if reach_service:
            route.fetch()
        route.abort()

    page.route(pattern, cut)
    yield
    page.unroute(pattern)


@pytest.fixture(autouse=True)
def leave_nothing_queued(visit, site):
    yield
    # The browser logs each request that was cut off or refused, as these tests mean them to be.
    visit.errors[:] = [error for error in visit.errors if "Failed to load resource" not in error]
    for run in site.rows("SELECT id FROM runs WHERE status IN ('queued', 'paused')"):
        site.http.post(f"/v1/runs/{run['id']}/cancel")


class TestItDoesOnlyWhatWasMeant:
    def test_a_double_click_on_cancel_does_not_press_retry(self, visit, site):
        _, run = written(site, status="queued")
        sent = posts_of(page := visit(site, f"#/runs/{run}"))
        double_click(page, "Cancel", "Retry")
        button(page, "Retry").click()
        expect(status(page)).to_have_text("queued")
        assert sent == ["cancel", "retry"]

    def test_a_double_click_on_analyze_does_not_cancel_it(self, visit, site):
        _, run = written(site)
        weights = {"run_id": run, "path": "first", "kind": "weights", "task": 1, "epoch": 1}
        with site.database.write() as conn:
            sizes = {"task_end": True, "bytes": 1, "position": 1}
            conn.execute(insert(tables.artifacts), weights | sizes)
        sent = posts_of(page := visit(site, f"#/runs/{run}"))
        double_click(page, "Analyze", "Cancel analysis")
        assert [job["status"] for job in site.client.run(run)["analyses"]] == ["queued"]
        button(page, "Cancel analysis").click()
        expect(page.locator(".heading")).to_contain_text("cancelled Analysis")
        assert sent == ["analyses", "cancel"]

    def test_submit_back_submit_makes_one_experiment_and_a_new_visit_another(self, visit, site):
        page = visit(site, "#/new")
        page.get_by_label("Spec").fill(json.dumps(waiting_spec("once")))
        button(page, "Submit").dblclick()
        expect(page.locator("h1")).to_have_text("once")
        page.go_back()
        button(page, "Submit").click()
        expect(page.locator("h1")).to_have_text("once")
        assert len(named(site, "once")) == 1

        page.get_by_role("link", name="New experiment").click()
        button(page, "Submit").click()
        expect(page.locator("h1")).to_have_text("once")
        assert len(named(site, "once")) == 2

    def test_a_lost_answer_makes_one_experiment_however_one_comes_back(self, visit, site):
        page = visit(site, "#/new")
        page.get_by_label("Spec").fill(json.dumps(waiting_spec("lost")))
        with answers_lost(page, "**/v1/experiments", reach_service=True):
            for _ in range(2):
                button(page, "Submit").click()
                expect(page.get_by_role("status")).to_contain_text("may not have been made")
                page.reload()
        page.get_by_role("link", name="Experiments", exact=True).click()
        page.get_by_role("link", name="New experiment").click()
        button(page, "Submit").click()
        expect(page.locator("h1")).to_have_text("lost")
        assert len(named(site, "lost")) == 1

    def test_edit_keeps_what_changed_meanwhile(self, visit, site):
        experiment, _ = written(site)
        page, path = visit(site, f"#/experiments/{experiment}"), f"/v1/experiments/{experiment}"

        def stored():
            found = site.client.experiment(experiment)
            return found["name"], found["tags"], found["notes"]

        button(page, "Edit").click()
        page.get_by_label("Name").clear()
        page.get_by_label("Name").press_sequentially("renamed")
        site.http.patch(path, json={"tags": ["theirs"], "notes": "first"})
        page.get_by_label("Name").press("Enter")
        expect(page.locator("h1")).to_have_text("renamed")
        assert stored() == ("renamed", ["theirs"], "first")

        button(page, "Edit").click()
        expect(page.get_by_label("Notes")).to_have_value("first")
        page.get_by_label("Notes").fill("mine")
        site.http.patch(path, json={"tags": ["newer"], "notes": "second"})
        button(page, "Save changes").click()
        expect(page.get_by_role("alert")).to_have_text(re.compile("changed the notes.*second"))
        assert stored() == ("renamed", ["newer"], "second")
        button(page, "Save changes").click()
        expect(page.locator(".notes")).to_have_text("mine")
        assert stored() == ("renamed", ["newer"], "mine")

    def test_a_blank_name_is_refused_and_a_stored_one_can_be_clicked(self, visit, site):
        experiment, _ = written(site, " ")
        page = visit(site)
        page.get_by_role("link", name=f"Experiment {experiment}").click()
        button(page, "Edit").click()
        page.get_by_label("Name").fill("  ")
        button(page, "Save changes").click()
        expect(page.locator("#notice")).to_contain_text("only spaces")

    def test_a_rerun_address_shows_its_own_experiment(self, visit, site):
        first, second = (site.client.submit(waiting_spec(name))["id"] for name in ("one", "two"))
        page = visit(site, f"#/experiments/{first}")
        editor = page.get_by_label("Spec", exact=True)
        button(page, "Rerun").click()
        expect(editor).to_have_value(re.compile('"name": "one"'))
        editor.fill(edited := editor.input_value().replace('"one"', '"one, edited"'))
        address = page.url
        visit(site, f"#/new?from={second}")
        expect(editor).to_have_value(re.compile('"name": "two"'))
        page.go_back()
        expect(editor).to_have_value(edited)

        visit(site, "#/new")
        expect(editor).to_have_value(re.compile("name: demo"))
        visit(site, f"#/new?from={first}")
        expect(editor).to_have_value(re.compile('"name": "one"'))
        button(page, "Bring my draft back").click()
        expect(editor).to_have_value(edited)
        (tab := page.context.new_page()).goto(address)
        expect(tab.get_by_label("Spec", exact=True)).to_have_value(re.compile('"name": "one"'))

    def test_a_click_counts_although_its_row_changes_under_it(self, visit, site):
        experiment, run = written(site, status="queued")
        page = visit(site, "#/runs?status=queued")
        page.get_by_role("link", name=f"Run {run}").hover()
        page.mouse.down()
        site.http.patch(f"/v1/experiments/{experiment}", json={"name": "changed"})
        for _ in range(2):  # the second is asked for once the first has been dealt with
            page.wait_for_event("response", lambda one: "v1/runs" in one.url)
        page.mouse.up()
        expect(page.locator("h1")).to_have_text(f"Run {run}")


class TestItKeepsYourPlace:
    def test_delete_returns_to_the_same_search_page_and_position(self, visit, site):
        ids = many(site, "doomed", 55)
        page = visit(site, "#/?search=doomed")
        button(page, "Next").click()
        for name in ("doomed 8", "doomed 7"):
            page.get_by_label(f"Choose {name}", exact=True).check()
        top = page.evaluate("scrollY")
        page.get_by_role("link", name="doomed 7", exact=True).click()
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "Delete").click()

        expect(page.locator("tbody a").first).to_have_text("doomed 29")
        expect(page.get_by_label("Search")).to_have_value("doomed")
        assert re.findall(r"chosen=(\d+)", page.url) == [str(ids[8])]
        assert top > 0
        scrolled_to(page, top)

    def test_back_and_a_reload_restore_the_position_and_next_starts_at_the_top(self, visit, site):
        many(site, "long", 55)
        page = visit(site, "#/?search=long")
        (last := page.get_by_role("link", name="long 30")).hover()
        top = page.evaluate("scrollY")
        assert top > 0
        last.click()
        expect(page.locator("h1")).to_have_text("long 30")
        scrolled_to(page, 0)
        page.go_back()
        scrolled_to(page, top)
        page.reload()
        scrolled_to(page, top)

        button(page, "Next").click()
        expect(page.get_by_role("link", name="long 29")).to_be_in_viewport()
        page.go_back()
        expect(last).to_be_in_viewport()

    def test_an_emptied_last_page_gives_way_to_the_one_before(self, visit, site):
        oldest = many(site, "thinning", 26)[0]
        page = visit(site, "#/?search=thinning")
        button(page, "Next").click()
        expect(page.locator("tbody a")).to_have_text(["thinning 0"])
        site.http.delete(f"/v1/experiments/{oldest}")
        expect(page.locator("tbody a")).to_have_count(25)
        assert "after" not in page.url

    def test_the_search_ignores_case_beyond_ascii(self, visit, site):
        written(site, "Łapacz")
        page = visit(site)
        page.get_by_label("Search").fill("łapacz")
        expect(page.locator("tbody a")).to_have_text(["Łapacz"])

    def test_the_focus_stays_when_the_page_changes(self, visit, site):
        experiment, _ = written(site, status="queued")
        page = visit(site, f"#/experiments/{experiment}")
        button(page, "Edit").focus()
        site.client.cancel(experiment)
        expect(status(page)).to_have_text("cancelled")
        expect(button(page, "Edit")).to_be_focused()


class TestItSaysOnlyWhatIsSo:
    def test_an_unanswered_action_is_told_after_the_service_is_back(self, visit, site):
        experiment, _ = written(site, status="queued")
        page = visit(site, f"#/experiments/{experiment}")
        banner = page.locator("#notice p")
        expect(button(page, "Cancel")).to_be_visible()
        with answers_lost(page, "**/v1/**"):
            expect(banner).to_have_text(["The service does not answer. Trying again…"])
            button(page, "Cancel").click()
            expect(banner).to_have_count(2)
        expect(banner).to_have_text([re.compile("“Cancel” got no answer.*may not have happened")])
        expect(status(page)).to_have_text("queued")
        button(page, "Cancel").click()
        expect(status(page)).to_have_text("cancelled")
        expect(banner).to_have_count(0)

    def test_a_cancelled_analysis_goes_once_another_follows(self, visit, site):
        def analysed(outcome):
            job = {"run_id": run, "kinds": ["probe"], "options": {}, "created_at": NOW}
            needs = {"priority": 0, "cpus": 1, "cpus_auto": False}
            with site.database.write() as conn:
                conn.execute(insert(tables.analyses), job | needs | {"status": outcome})

        _, run = written(site)
        analysed("cancelled")
        heading = visit(site, f"#/runs/{run}").locator(".heading")
        expect(heading).to_contain_text("cancelled Analysis (probe)")
        analysed("succeeded")
        expect(heading).not_to_contain_text("Analysis")

    def test_an_experiment_whose_runs_wait_is_not_running(self, visit, site):
        experiment, _ = written(site)
        with site.database.write() as conn:
            add_run(conn, experiment, seed=1, status="queued", **NEVER_STARTS)
        expect(status(visit(site, f"#/experiments/{experiment}"))).to_have_text("queued")

    def test_a_tab_follows_a_sign_in_and_a_sign_out_in_another(self, visit, site):
        first, second = (new_token(site, name) for name in ("tab-1", "tab-2"))
        page = visit(site, f"#token={first}")
        expect(button(page, "Sign out tab-1")).to_be_visible()
        editor = visit(site, "#/new").get_by_label("Spec", exact=True)
        editor.fill("private")
        (tab := page.context.new_page()).goto(f"{site.url}/#token={second}")

        expect(editor).to_have_value(re.compile("name: demo"))
        expect(button(page, "Sign out tab-2")).to_be_visible()
        editor.fill(json.dumps(waiting_spec("second tab")))
        button(page, "Submit").click()
        expect(page.locator(".heading")).to_contain_text("by tab-2")
        button(tab, "Sign out tab-2").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert "second tab" not in page.evaluate("JSON.stringify(sessionStorage)")

    def test_a_revoked_token_leads_to_sign_in_and_only_its_owner_gets_the_draft(self, visit, site):
        page = visit(site, f"#token={new_token(site, 'revoked')}")
        expect(button(page, "Sign out revoked")).to_be_visible()
        editor = visit(site, "#/new").get_by_label("Spec", exact=True)
        editor.fill("private")
        for next_person, draft in (("revoked", "private"), ("other", re.compile("name: demo"))):
            with answers_lost(page, "**/v1/cluster"):  # so that Check is the first to be refused
                site.http.delete("/v1/tokens/revoked")
                button(page, "Check").click()
                expect(page.locator("main")).to_contain_text("has been revoked")
            expect(page.locator("body")).not_to_contain_text("Authorization")
            page.get_by_label("Token").fill(new_token(site, next_person))
            button(page, "Sign in").click()
            expect(editor).to_have_value(draft)

    def test_runs_name_their_experiment_and_owner_and_lead_with_the_drop(self, visit, site):
        curves = {
            "head": [[[900], [900]], [[100, 900], [300, 900]]],
            "nmc": [[[800], [800]], [[550, 800], [600, 800]]],
        }
        scores = {"head": {"acc": 0.6, "place": 0}, "nmc": {"acc": 0.7, "place": 1}}
        spec = resolved(classifiers=list(curves), every_steps=1, predictor="nmc")
        with site.database.write() as conn:
            experiment = add_experiment(conn, "owned")
            conn.execute(update(tables.experiments).filter_by(id=experiment).values(owner="lab"))
            run = add_trained(conn, experiment, curves, spec=spec, latest=scores)
        page = visit(site, f"#/runs/{run}")
        expect(page.locator(".heading")).to_contain_text("owned by lab")
        page.get_by_role("link", name="owned").click()
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=f"Run {run}"))
        expect(row.locator(".dot, .number")).to_have_text(["NMC", "70.0", "25.0"])

    def test_check_says_that_a_gpu_spec_would_wait(self, visit, site):
        page = visit(site, "#/new")
        page.get_by_label("Spec", exact=True).fill("extends: demo\nresources.gpus: 1")
        button(page, "Check").click()
        expect(page.get_by_role("status").locator(".warning").last).to_contain_text("has no GPU")

    def test_a_log_is_followed_while_nothing_else_changes(self, visit, site):
        _, run = written(site, status="queued")
        log = visit(site, f"#/runs/{run}").locator("pre.scroll")
        for last in (100, 200):
            lines = [
                {"level": "info", "message": f"line {n + 1}."} for n in range(last - 100, last)
            ]
            with site.database.write() as conn:
                stream.append(conn, run, [("log", line) for line in lines])
            expect(log.get_by_text(f"line {last}.")).to_be_visible()
            assert log.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 2
