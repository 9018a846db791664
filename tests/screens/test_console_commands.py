"""The console's access control, escaping and commands, in headless Chromium. One agent serves the whole file."""

import http.client
import json
import signal
from urllib.parse import urlsplit

import aioca
import pytest
import toy_machine
from browser import locate_pv, open_page, start_console
from playwright.sync_api import expect

MARKUP = '<img src=x onerror="window.ran=1"><b>x</b>'
CONFIG_CHANGES = {
    "name": MARKUP,
    "inputs.a.description": MARKUP,
    "outputs.spot.description": MARKUP,
    "outputs.halo.units": "<b>mm",
    "objectives.halo": "minimize",
}
PROPOSE_BODY = {"pv": "TWIN:PROPOSE", "value": 1}
ABORT_BODY = {"pv": "TWIN:ABORT", "value": 1}


@pytest.fixture(scope="module")
def view_url(module_harness):
    """Return the URL of a view-only console, which this module's tests share."""
    return start_console(module_harness, "toy.yaml", process_name="view-console")


@pytest.fixture
def view_page(chromium, view_url):
    """Yield an open page of the view-only console."""
    with open_page(chromium, view_url) as page:
        yield page
        assert page.errors == []


@pytest.fixture
def start_operator_console(module_harness):
    """Yield a function that starts a console with `--operate` on a config file, and returns its URL with the token."""
    yield lambda config: start_console(module_harness, config, "--operate", ready_text="To operate")
    module_harness.stop_process("console")


def send_request(url, path="/put", body=None, **headers):
    """GET `path` from the console at `url`, or POST `body` as JSON if it is given. Return (status, text)."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)
    headers = {"Content-Type": "application/json"} | headers
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    response = connection.getresponse()
    result = response.status, response.read().decode()
    connection.close()
    return result


def test_view_console_allows_only_abort_and_what_if(view_url, view_page):
    expect(view_page.locator("#rights")).to_have_text("Viewing only")
    expect(view_page.locator("#propose")).to_be_hidden()
    status, text = send_request(view_url, body=PROPOSE_BODY)
    assert (status, text) == (403, "This console is for viewing; start it with --operate to give commands.")
    assert send_request(view_url, body=ABORT_BODY)[0] == 204
    assert send_request(view_url, body={"pv": "TWIN:WHATIF:B", "value": 7})[0] == 204
    for pv in ("TOY:A:SP", "TWIN:MESSAGE", "DEMO:DETUNE"):
        assert send_request(view_url, body={"pv": pv, "value": 0})[0] == 403


@pytest.mark.parametrize("body", [[1], {"pv": "TWIN:ABORT"}, ABORT_BODY | {"value": "1"}, ABORT_BODY | {"pv": []}])
def test_malformed_put_is_rejected(view_url, body):
    assert send_request(view_url, body=body)[0] == 400


def test_foreign_host_or_origin_header_is_rejected(view_url):
    for path in ("/", "/feed", "/rights"):
        assert send_request(view_url, path, Host="example.org")[0] == 403
        assert send_request(view_url, path, Origin="http://example.org")[0] == 403
    assert send_request(view_url, body=ABORT_BODY, Origin="null")[0] == 403


def test_markup_in_config_is_escaped(view_page):
    expect(view_page.locator("h1")).to_have_text(f"beamtwin {MARKUP}")
    expect(view_page.locator("#outputs .name").filter(has_text="spot")).to_have_attribute("title", f"spot {MARKUP}")
    expect(view_page.locator("#trends .gtitle").filter(has_text="halo")).to_have_text("halo, <b>mm")
    assert view_page.evaluate("[window.ran, document.querySelectorAll('img').length]") == [None, 0]


def test_invalid_input_is_displayed(module_harness, view_page):
    module_harness.put("TOY:SOURCE", float("nan"))
    expect(locate_pv(view_page, "PRED:SPOT")).to_have_text("INVALID")
    expect(view_page.locator("#banner")).to_contain_text("INVALID: source")
    module_harness.put("TOY:SOURCE", 10)
    expect(view_page.locator("#banner")).to_be_hidden()


def test_abort_to_frozen_agent_is_sent_on_reconnect(module_harness, view_page):
    abort_count = module_harness.get("TWIN:HISTORY", datatype=aioca.DBR_CHAR_STR).count("ABORT")
    module_harness.send_signal("agent", signal.SIGSTOP)
    try:
        expect(view_page.locator("#banner")).to_contain_text("NO CONNECTION to the agent")
        view_page.click("#abort")
        expect(view_page.locator("#refusal")).to_contain_text("as soon as")
    finally:
        module_harness.send_signal("agent", signal.SIGCONT)
    expect(view_page.locator("#banner")).to_be_hidden()
    expect(view_page.locator("#history li", has_text="ABORT")).to_have_count(abort_count + 1)


def test_token_holder_can_propose_choose_and_disable_writes(module_harness, start_operator_console, chromium):
    token_url = start_operator_console("toy.yaml")
    url = token_url.split("#")[0]
    assert send_request(url, body=PROPOSE_BODY)[0] == 403
    assert send_request(url, body=PROPOSE_BODY, Authorization="Bearer é")[0] == 403
    page = open_page(chromium, token_url)
    assert page.url == url
    page.click("#propose")
    page.click("text=Option 2")
    expect(page.locator("#id")).to_have_text("2")
    expect(page.locator("#knobs tr").first).to_contain_text(f"{module_harness.get('TWIN:PROPOSAL:SET:A'):.3f}")
    assert "127.0.0.1 puts 2 to 'TWIN:CHOOSE'" in module_harness.read_log("console")
    expect(page.locator("#pareto .point")).to_have_count(module_harness.get("TWIN:PROPOSAL:OPTIONS"))
    page.evaluate(
        """() => new Promise((done) => {
            new MutationObserver(() => enable.ariaPressed === "true" && done(enable.click()))
                .observe(enable, {childList: true});
            enable.click();
        })"""
    )
    page.click("#reject")
    expect(page.locator("#state")).to_have_text("REJECTED")
    assert module_harness.get("TWIN:ENABLE") == 0
    assert page.errors == []
    page.close()


def test_console_with_different_config_allows_only_stop_commands(module_harness, start_operator_console, chromium):
    (module_harness.directory / "other.yaml").write_text(toy_machine.format_config({"inputs.b.tune": None}))
    url, token = start_operator_console("other.yaml").split("#token=")
    page = chromium.new_page()
    page.goto(url)
    expect(page.locator("#banner")).to_contain_text("ANOTHER CONFIG")
    assert send_request(url, body=PROPOSE_BODY, Authorization=f"Bearer {token}")[0] == 409
    assert send_request(url, body=ABORT_BODY)[0] == 204
    assert module_harness.get("TOY:A:SP") == pytest.approx(toy_machine.START_SETTINGS["a"])
    page.close()
