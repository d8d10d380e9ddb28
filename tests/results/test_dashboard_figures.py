"""The figures' card in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from results.four_variants import four_variants
from results.pages import button, fits, points, saved
from results.written import add_curve, add_experiment, add_run, add_trained
from stabgap_service.results.figures.kinds import KINDS

pytestmark = pytest.mark.slow
IS_WHOLE = "node => node.scrollWidth <= node.clientWidth"
CURVE = [[[500], [900]], [[100, 600], [700, 800]], [[100, 200, 600], [700, 700, 800]]]


def add_study(site, variants=("default",)):
    with site.database.write() as conn:
        experiment = add_experiment(conn)
        for variant in variants:
            add_trained(conn, experiment, {"head": CURVE, "nmc": CURVE}, variant=variant)
    return f"#/experiments/{experiment}"


def choose(page, kind):
    page.get_by_label("Figure", exact=True).select_option(kind)
    return shows(page, kind)


def shows(page, kind):
    expect(page.locator(".figure")).to_have_attribute("data-kind", kind)
    return page.locator(".figure svg")


def test_the_answer_leads_and_every_kind_is_drawn_from_five_groups(visit, site):
    page, drawn = visit(site, f"#/experiments/{four_variants(site)}"), []
    expect(page.locator(".verdict p").first).to_contain_text("At a task switch")
    expect(shows(page, "why")).to_be_visible()
    groups = {"The fall": "why", "Accuracy": "accuracy", "Bias": "ltb", "Training": "loss"}
    groups["Features"] = "probe"
    expect(page.locator(".tabs button")).to_have_text(list(groups))
    expect(page.get_by_text("How to get")).to_have_count(0)

    for group, first in groups.items():
        button(page, group).click()
        shows(page, first)
        listed = page.get_by_label("Figure", exact=True).locator("option")
        for kind in listed.evaluate_all("items => items.map(item => item.value)"):
            if kind != first:
                choose(page, kind)
            expect(shows(page, kind)).not_to_contain_text("task 0")
            assert page.locator(".figure").evaluate(IS_WHOLE), kind
            drawn.append(kind)

    assert sorted(drawn) == sorted(KINDS)
    page.locator(".figure .role-mark path").last.hover(force=True)
    expect(page.locator("#vg-tooltip-element")).to_contain_text("image number")


def test_only_what_has_data_is_offered_and_one_place_says_how_to_get_the_rest(visit, site):
    page = visit(site, add_study(site))
    shows(page, "accuracy")  # since `why` needs the oracle NMC
    expect(page.locator(".tabs button")).to_have_text(["Accuracy", "The fall", "Bias"])
    expect(page.get_by_label("Figure", exact=True).locator("option")).to_have_text(
        ["Accuracy on one task", "Average accuracy", "After each task", "Task by task"]
    )
    page.get_by_text("How to get 10 more figures").click()
    expect(page.get_by_text("Probe: add probe to the spec's analysis list")).to_be_visible()


def test_a_task_is_chosen_among_those_with_data_and_stays_with_its_figure(visit, site):
    page = visit(site, f"{add_study(site)}?figure=steps")
    task = page.get_by_label("Task", exact=True)
    expect(task.locator("option")).to_have_text(["Task 1", "Task 2"])
    task.select_option("2")
    expect(shows(page, "steps")).to_contain_text("Accuracy on task 2")
    of_both = points(page)
    page.get_by_text("All classifiers").click()
    page.get_by_label("head", exact=True).check()
    expect(page.locator(".figure")).to_have_attribute("data-points", str(of_both // 2))

    page.reload()
    expect(page.locator(".figure")).to_have_attribute("data-points", str(of_both // 2))
    expect(choose(page, "boundary")).to_contain_text("around a task switch")
    expect(task.locator("option")).to_have_text(["All switches", "Task 2", "Task 3"])
    expect(task).to_have_value("")
    page.go_back()
    expect(shows(page, "steps")).to_contain_text("Accuracy on task 2")


def test_a_failed_figure_says_so_in_place_of_the_old_one_and_is_tried_again(visit, site):
    page = visit(site, add_study(site))
    figure, failure = page.locator(".figure"), "This figure could not be drawn"
    shows(page, "accuracy")

    page.route("**/v1/figures**", lambda route: route.abort())
    button(page, "The fall").click()
    expect(figure).to_contain_text(failure)
    expect(figure.locator("svg")).to_have_count(0)
    expect(page.get_by_label("Save").first).to_be_disabled()
    page.unroute("**/v1/figures**")
    expect(shows(page, "gap")).to_be_visible()

    broken = {"status": 500, "json": {"detail": "the service failed"}}
    page.route("**/v1/figures/ltb*", lambda route: route.fulfill(**broken), times=1)
    button(page, "Bias").click()
    expect(figure).to_contain_text(f"{failure}The service failed")
    button(page, "Try again").click()
    expect(shows(page, "ltb")).to_be_visible()
    expect(page.locator("#notice")).to_be_hidden()
    assert all(re.search("ERR_FAILED|500", error) for error in visit.errors)
    visit.errors.clear()


def test_the_best_views_figure_draws_only_the_best(visit, site):
    with site.database.write() as conn:
        experiment = add_experiment(conn)
        for size, head, nmc in ((1, 0.2, 0.9), (5, 0.8, 0.3)):
            swept = {"name": None, "sweep": {"memory.per_class": size}, "set": {}}
            run = {"variant": f"memory.per_class={size}", "overrides": swept}
            final = {"head": {"acc": head}, "nmc": {"acc": nmc}}
            run["spec"] = {"evaluation": {"classifiers": list(final)}}
            number = add_run(conn, experiment, final, split="validation", **run)
            for classifier in final:
                add_curve(conn, number, [0.5, 0.6], classifier=classifier)
    page = visit(site, f"#/experiments/{experiment}")
    expect(shows(page, "accuracy")).to_contain_text("memory.per_class=1")

    page.get_by_label("Which variants").select_option("true")
    expect(shows(page, "accuracy")).not_to_contain_text("memory.per_class=1")
    page.get_by_text("All classifiers").click()
    page.get_by_label("NMC", exact=True).check()  # which must not choose anew
    expect(page.locator(".figure")).to_have_attribute("data-points", "2")
    expect(shows(page, "accuracy")).to_contain_text("memory.per_class=5")
    chosen = site.client.figure(experiment, best=True, classifier="nmc").decode()
    assert "memory.per_class=1" in chosen and "memory.per_class=5" not in chosen


def test_on_a_phone_long_names_stay_whole_and_distinct(visit, site):
    names = [f"replay training.backbone_lr_factor=0.001 memory.per_class={n}" for n in (10, 20)]
    page = visit(site)
    page.set_viewport_size({"width": 390, "height": 800})
    visit(site, add_study(site, names))

    entries = shows(page, "accuracy").locator(".role-legend-label text")

    whole = [text.replace(" ", "") for text in entries.all_text_contents()]
    assert whole == [name.replace(" ", "") for name in names]
    assert page.locator(".figure").evaluate(IS_WHOLE)
    assert fits(page)


def test_a_figure_is_styled_for_a_paper_and_saved_as_shown(visit, site):
    page = visit(site, add_study(site, ["a=1", "a=2"]))
    figure = shows(page, "accuracy")
    page.get_by_text("For a paper").click()
    page.get_by_label("Width").select_option("column")
    page.get_by_label("Title", exact=True).select_option("false")
    for label, text in {"Label of a=1": "ours", "Range from": "0", "Range to": "200"}.items():
        page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
    expect(figure).to_contain_text("200")
    expect(figure.locator(".role-legend-label text")).to_have_text(["ours", "a=2"])

    svg = saved(page, lambda: page.get_by_label("Save").first.select_option("svg")).read_text()
    assert 'width="228pt"' in svg and ">ours<" in svg and ">200<" in svg
    assert "test split" not in svg
    expect(choose(page, "seen")).to_contain_text("ours")
    expect(figure).not_to_contain_text("200")

    for label, text in {"Range from": "9", "Range to": "1"}.items():
        page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
    expect(page.locator(".figure")).to_contain_text("the lower one first")
    assert "422" in visit.errors.pop()
    page.get_by_role("link", name="Clear the choices").click()
    expect(shows(page, "accuracy")).to_be_visible()
