"""Reports, comparisons and SQL in Chromium: they say what is so, and can be read."""

import json
from itertools import product

import pytest
from playwright.sync_api import expect

from results.pages import button, card, fits, saved, status
from results.written import (
    add_experiment,
    add_run,
    add_settings,
    add_variants,
    listing,
    resolved,
    with_rate,
)
from support.browser import TRAINING_MS
from support.runs import tiny

pytestmark = pytest.mark.slow


def add_sweep(conn, name, accuracies, seeds=(0,), **run):
    """A variant for each memory size."""
    experiment = add_experiment(conn, name)
    for (total, acc), seed in product(accuracies.items(), seeds):
        spec = resolved() | {"method": {"name": "er"}, "memory": {"total": total}}
        oracle = {"acc": 0.9 + acc / 10, "sg": acc / 10}
        final = {"head": {"acc": acc, "sg": acc / 2}, "nmc_oracle": oracle}
        fields = {"seed": seed, "variant": f"m{total}", "spec": spec} | run
        add_settings(conn, add_run(conn, experiment, final, **fields), spec)
    return experiment


def column(table, number):
    return table.locator(f"tbody td:nth-child({number})")


def ask(page, query):
    page.get_by_label("Query").fill(query)
    button(page, "Run query").click()


def test_two_experiments_are_submitted_reported_compared_and_queried(visit, each_site):
    """The second gives `lwf` a rate that the first has too, but in another variant."""
    slow, ids = {"training.lr": 0.01}, []
    for name, lwf in (("usual lwf", {}), ("slow lwf", slow)):
        variants = {"lwf": {"method": "lwf"} | lwf, "ewc": {"method": "ewc"} | slow}
        overrides = ("training.epochs=1", "scenario.tasks=2", "training.lr=0.1")
        page = visit(each_site, "#/new")
        page.get_by_label("Spec").fill(json.dumps(tiny(*overrides, name=name, variants=variants)))
        button(page, "Submit").click()
        expect(status(page)).to_have_text("succeeded", timeout=TRAINING_MS)
        ids.append(int(page.url.rpartition("/")[2]))
    expect(page.locator(".verdict")).to_contain_text("At a task switch")
    query = "SELECT acc FROM results WHERE experiment_id = :id AND classifier = 'head'"
    stored = [row["acc"] for row in each_site.rows(f"{query} ORDER BY run_id", id=ids[1])]
    reported = column(card(page, "Results").locator("table").first, 3)
    expect(reported).to_have_text([f"{100 * acc:.1f}" for acc in stored])

    page.get_by_role("link", name="Experiments").click()
    for name in ("usual lwf", "slow lwf"):
        page.get_by_label(f"Choose {name}").check()
    button(page, "Compare").click()
    differs = card(page, "What differs")
    expect(differs.locator("td")).to_have_text(["training.lr", "lwf", "0.1", "0.01"])
    expect(differs).to_contain_text("the recorded packages and plug-ins are the same")
    expect(differs).not_to_contain_text("settings are the same")
    expect(page.locator(".figure svg")).to_contain_text("slow lwf / lwf")

    page.get_by_role("link", name="SQL").click()
    ask(page, f"{query.replace(':id', str(ids[1]))} ORDER BY run_id")
    expect(page.locator(".data td")).to_have_text([str(acc) for acc in stored])


def test_an_imported_run_is_compared_in_what_it_recorded(visit, site):
    with site.database.write() as conn:
        ours = add_variants(conn, "ours", {"default": with_rate(0.1)})
        mine = add_variants(conn, "mine", {"default": listing("head")}, imported=True)
    differs = card(visit(site, f"#/compare/{ours},{mine}"), "What differs")
    expect(column(differs, 1)).to_have_text(["evaluation.classifiers"])
    expect(differs).to_contain_text("Left out: the settings that only one experiment has (5).")


def test_a_comparisons_link_outlasts_a_rename(visit, site):
    with site.database.write() as conn:
        one, other = (add_sweep(conn, name, {20: 0.2, 50: 0.3}) for name in ("before", "other"))
    page = visit(site, f"#/compare/{one},{other}")
    page.get_by_text("All variants").click()
    for label in ("before / m20", "other / m50"):
        page.get_by_label(label, exact=True).check()
    expect(column(card(page, "What differs"), 1)).to_have_text(["memory.total"])
    page.get_by_label("All against…").select_option(label="before / m20")
    expect(page.locator(".verdict")).to_contain_text("Against before / m20")

    site.http.patch(f"/v1/experiments/{one}", json={"name": "after"}).raise_for_status()
    expect(page.locator(".verdict")).to_contain_text("Against after / m20")
    page.reload()
    expect(page.locator(".verdict")).to_contain_text("Against after / m20")
    expect(page.get_by_text("2 of the variants")).to_be_visible()

    visit(site, f"#/compare/{one},{other}?against=gone")
    expect(page.locator("pre.error")).to_contain_text("no variant is labelled 'gone'")
    assert "422" in visit.errors.pop()
    page.get_by_role("link", name="Show the usual report").click()
    page.get_by_label("Compare…").select_option(label="after / m50")
    page.get_by_label("with…").select_option(label="other / m20")
    expect(page.locator("h3").first).to_contain_text("Differences from other / m20")
    page.get_by_label("All against…").select_option(label="after / m50")
    expect(page.get_by_label("Compare…")).to_have_value("")


def test_the_best_view_says_which_classifier_chose(visit, site):
    with site.database.write() as conn:
        tested = add_sweep(conn, "tested", {20: 0.2, 50: 0.3})
        tuned = add_experiment(conn, "tuned", {"tuning": {"classifier": "nmc"}})
        for total, (head, nmc) in {20: (0.9, 0.5), 50: (0.2, 0.6)}.items():
            final = {"head": {"acc": head}, "nmc": {"acc": nmc}}
            fields = {"variant": f"memory.total={total}", "split": "validation"}
            fields["overrides"] = {"name": None, "sweep": {"memory.total": total}, "set": {}}
            add_run(conn, tuned, final, spec=resolved(classifiers=list(final)), **fields)
    page = visit(site, f"#/experiments/{tested}")
    expect(card(page, "Results")).to_be_visible()
    expect(page.get_by_label("Which variants")).to_have_count(0)  # test data must not choose

    visit(site, f"#/experiments/{tuned}").get_by_label("Which variants").select_option("true")
    expect(page.locator(".verdict")).to_have_text(
        "Of 2 variants, the best is memory.total=50, by the final validation ACC of the "
        "classifier NMC."
    )


def test_sql_shows_numbers_whole_and_marks_text_that_it_cuts(visit, each_site):
    page, long = visit(each_site, "#/sql"), "🙂" * 59 + "ab" * 200
    numbers = ["123456.7", "0.000123456789", "9007199254740993", "-1"]
    texts = f"'{long}' AS long, 'one\ntwo' AS lines, 'a  b' AS spaced, NULL AS missing"
    ask(page, f"SELECT {', '.join(numbers)}, {texts}")
    expect(page.locator(".data td.number")).to_have_text(numbers)
    shown = page.locator(".data td:not(.number)").all_inner_texts()
    assert [text.strip() for text in shown] == [f"{long[:60]}…", "one…", "a  b", "NULL"]
    page.locator(".data summary").first.click()
    expect(page.locator(".data pre").first).to_have_text(long, use_inner_text=True)


def test_no_table_hides_its_last_rows(visit, site):
    with site.database.write() as conn:
        one = add_sweep(conn, "long", dict.fromkeys(range(1, 31), 0.5))
        other = add_sweep(conn, "longer", dict.fromkeys(range(1, 32), 0.5))
    hiding = """() => [...document.querySelectorAll("main :has(table)")]
        .filter((box) => box.scrollHeight > box.clientHeight + 1).map((box) => box.className)"""
    for place, last_row in {
        f"#/experiments/{one}": "m30",
        f"#/compare/{one},{other}": "longer / m31",
        f"#/sql?query=SELECT variant FROM runs WHERE experiment_id = {other}": "m31",
        "#/new": "slca",
    }.items():
        page = visit(site, place)
        expect(page.get_by_role("cell", name=last_row, exact=True).first).to_be_visible()
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(hiding) == [] and fits(page), (place, width)


def test_a_sweep_is_filtered_sorted_and_pivoted_and_its_link_keeps_that(visit, site):
    with site.database.write() as conn:
        experiment = add_sweep(conn, "sweep", {20: 0.2, 100: 0.7, 50: 0.1, 2000: 0.6}, seeds=(0, 1))
    page = visit(site, f"#/experiments/{experiment}")
    table = page.locator(".card", has_text="Results").first.locator("table").last  # the paper's
    expect(column(table, 4).locator("b")).to_have_text(["70.0", "97.0"])
    expect(column(table, 3).locator("b")).to_have_text(["5.0", "1.0"])  # a lower SG is better

    page.get_by_text("All variants").click()
    for name in ("m20", "m50", "m2000"):
        page.get_by_label(name, exact=True).check()
    page.keyboard.press("Escape")
    expect(column(table, 4).locator("b")).to_have_text(["60.0", "96.0"])
    button(table, "ACC").press("Enter")
    by_accuracy = ["m2000", "m20", "m50"] * 2
    expect(column(table, 1)).to_have_text(by_accuracy)
    expect(button(table, "ACC")).to_be_focused()
    page.reload()
    expect(column(table, 1)).to_have_text(by_accuracy)
    expect(page.get_by_text("3 of the variants")).to_be_visible()

    page.get_by_text("Pivot by settings").click()
    page.get_by_label("Rows").fill("memory.totl")
    page.keyboard.press("Enter")
    expect(page.locator("pre.error")).to_contain_text("did you mean memory.total")
    assert "422" in visit.errors.pop()
    page.get_by_label("Rows").fill("memory.total")
    page.keyboard.press("Enter")
    expect(table.locator("td")).to_have_text(
        ["20", "20.0 ± 0.0", "50", "10.0 ± 0.0", "2000", "60.0 ± 0.0"]
    )
    expect(table.locator("b")).to_have_text(["60.0"])
    csv = saved(page, lambda: page.get_by_label("Save").last.select_option("csv"))
    assert csv.read_text().splitlines()[0].startswith("memory.total,acc_mean")
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_text("3 of the variants").click()
    assert fits(page)


def test_the_csv_is_of_the_query_that_was_run(visit, site):
    page, held = visit(site, "#/sql"), []
    page.route("**/v1/sql?*", lambda route: held.append(route), times=1)
    page.get_by_label("Query").fill("SELECT 1 AS asked")
    button(page, "Run query").click()
    page.get_by_label("Query").fill("SELECT 2 AS edited")
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()
    expect(page.get_by_text("The query has been edited")).to_be_visible()
    assert saved(page, button(page, "CSV").click).read_text() == "asked\n1\n"
    page.reload()
    expect(page.locator("th")).to_have_text(["asked"])
