from contextlib import closing
from functools import cache

import pytest
from playwright.sync_api import expect

from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings
from support.browser import PATIENCE_MS, chromium
from support.runs import tiny
from support.site import Site


@cache
def _study(service):
    """Three seeds of two methods with every analysis, trained once on each service."""
    variants = {"replay": {}, "cosine": {"model.head": "cosine", "model.head_scale": 8}}
    overrides = ("training.epochs=3", "training.checkpoint_seconds=60", "evaluation.first_steps=3")
    overrides += ("evaluation.metrics=[ece]",)
    spec = tiny(*overrides, name="study", variants=variants, seeds=[0, 1, 2])
    analyses = {"analysis": ["probe", "cka", "tsne"], "analysis_options": {"tsne_images": 5}}
    return _succeeded(service.finish(spec | analyses))


@cache
def _swept(service):
    spec = tiny("training.epochs=1", name="swept", sweep={"memory.per_class": [1, 4]}, seeds=[0, 1])
    return _succeeded(service.finish(spec))


@cache
def _layered(service):
    classifiers = ["head", {"name": "nmc", "layer": 1, "label": "shallow"}, "nmc"]
    spec = tiny("training.epochs=1", name="layered", evaluation={"classifiers": classifiers})
    return _succeeded(service.finish(spec))


def _succeeded(experiment):
    assert experiment["status"] == "succeeded", [run["reason"] for run in experiment["runs"]]
    return experiment


@pytest.fixture
def conn(database):
    with database.write() as opened:
        yield opened


@pytest.fixture
def sqlite_conn(tmp_path):
    """For what no database could do differently."""
    opened = open_database(Settings(home=tmp_path / "home"))
    with opened.write() as conn:
        yield conn
    opened.engine.dispose()


@pytest.fixture
def study(service):
    return _study(service)


@pytest.fixture
def swept(service):
    return _swept(service)


@pytest.fixture
def layered(service):
    return _layered(service)


@pytest.fixture
def sqlite_layered(sqlite_service):
    return _layered(sqlite_service)


@pytest.fixture
def sqlite_study(sqlite_service):
    return _study(sqlite_service)


@pytest.fixture
def sqlite_swept(sqlite_service):
    return _swept(sqlite_service)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The service that the dashboard's tests share: on SQLite, and without Ray."""
    with closing(Site(tmp_path_factory.mktemp("site"))) as running:
        yield running.start()


@pytest.fixture(scope="session")
def postgresql_site(tmp_path_factory, postgres):
    with closing(Site(tmp_path_factory.mktemp("site"), **postgres.new_database())) as running:
        yield running.start()


@pytest.fixture(params=["site", "postgresql_site"])
def each_site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def browser(need):
    """One for each file, since no other test can start an event loop beside Playwright's."""
    with chromium(need) as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens the link that `stabgap serve` prints, then a page.

    The test fails on a console error or an outside request.
    """
    context, errors, requests, origins = browser.new_context(), [], [], []
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    context.on("request", lambda request: requests.append(request.url))

    def go(service, place="#/", signed_in=True):
        if service.url not in origins:
            origins.append(service.url)
            service.http.get("/static/vega.js")  # which takes a service seconds to build
            page.goto(f"{service.url}/#token={service.token}" if signed_in else service.url)
            expect(page.locator("main > *").first).to_be_visible()
        page.evaluate("place => { location.hash = place }", place)
        return page

    go.errors = errors
    yield go
    cookies = context.cookies()
    context.close()
    assert errors == []
    assert cookies == []
    ours = tuple(f"{scheme}{origin}/" for origin in origins for scheme in ("", "blob:"))
    assert [url for url in requests if not url.startswith(ours) or "token=" in url] == []
