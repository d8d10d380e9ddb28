"""The service behind nginx, under a path, with the `Authorization` header taken."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from stabgap import Client, ServiceError
from stabgap_service.errors import SetupError
from stabgap_service.settings import load_settings
from support import nginx
from support.browser import TRAINING_MS, chromium
from support.runs import Gate, tiny
from support.service import Service

KEPT = "/node/gpu07/8000"


@pytest.mark.parametrize("typed", ["/a/b@c", "a/b@c", "/a/b@c/", "/a/b%40c/"])
def test_a_prefix_is_read_however_it_is_typed(typed):
    assert load_settings(path_prefix=typed).path_prefix == "/a/b@c"


def test_a_whole_address_is_no_prefix():
    with pytest.raises(SetupError, match=r"STABGAP_PATH_PREFIX.*path alone"):
        load_settings(path_prefix="https://lab.example/a")


@pytest.fixture(scope="module")
def behind(tmp_path_factory, need):
    need(nginx.PROGRAM, "nginx")
    folder = tmp_path_factory.mktemp("portal")
    with (
        closing(Service(folder, path_prefix=KEPT, idle_seconds=1800)) as service,
        nginx.portal(folder, service.start().url, KEPT) as origin,
    ):
        yield service, origin


def signed_in(origin, path):
    return origin.replace("//", "//{username}:{password}@".format(**nginx.LOGIN)) + path


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/removed", KEPT])
def test_the_client_and_the_dashboard_see_a_run_while_it_trains(behind, path, need, tmp_path):
    (service, origin), gate, errors = behind, Gate(tmp_path), []
    with Client(signed_in(origin, path), service.token) as client, chromium(need) as browser:
        page = browser.new_context(http_credentials=nginx.LOGIN).new_page()
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        try:
            run = client.submit(gate.spec)["runs"][0]["id"]
            # Were nginx to buffer the stream, nothing would come before the gate opens.
            events = client.follow(run)
            assert next(event for event in events if event.kind == "evaluation")
            page.goto(f"{origin}{path}/#token={service.token}")
            expect(page.get_by_role("link", name="New experiment")).to_be_visible()
            page.evaluate("place => { location.hash = place }", f"#/runs/{run}")
            expect(page.locator(".figure").first).to_have_attribute("data-points", "18")
            expect(status := page.locator(".heading .status").first).to_have_text("running")
        finally:
            gate.open()
        expect(status).to_have_text("succeeded", timeout=TRAINING_MS)
        assert [e.data["status"] for e in events if e.kind == "status"][-1] == "succeeded"
        assert page.evaluate("Object.keys(localStorage)") == [f"stabgap-token{path}"]
    assert errors == []


@pytest.mark.slow
def test_the_portals_login_is_no_token_and_is_never_shown(behind):
    service, origin = behind
    with pytest.raises(ServiceError, match="stabgap token"):
        Client(signed_in(origin, KEPT), "wrong").experiment(1)
    with pytest.raises(ServiceError, match="/elsewhere/v1/experiments/1 answered 404") as refusal:
        Client(signed_in(origin, "/elsewhere"), service.token).experiment(1)
    assert nginx.LOGIN["password"] not in str(refusal.value)


@pytest.mark.slow
def test_a_new_experiments_location_holds_the_prefix(behind):
    service, origin = behind
    with Client(signed_in(origin, KEPT), service.token) as client:
        made = client.request("POST", "/v1/experiments", json=tiny())
        client.cancel(made.json())
    assert made.headers["Location"] == f"{KEPT}/v1/experiments/{made.json()['id']}"
