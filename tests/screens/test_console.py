"""The console in headless Chromium, on the real demo and on a C IOC with invalid proposal PVs."""

import os
import re
import signal
from pathlib import Path

import toy_machine
from browser import locate_pv, open_page, start_console, wait_for_console_url
from epics_harness import BEAMTWIN_COMMAND, wait_until
from playwright.sync_api import expect

# A substitute for an agent with a run that is READY. A record without PINI is INVALID, and knob b's bounds are absent.
INVALID_BOUNDS_DATABASE = """
record(calc, "TWIN:HEARTBEAT") { field(SCAN, "1 second") field(CALC, "VAL+1") }
record(stringin, "TWIN:PROPOSAL:STATE") { field(VAL, READY) field(PINI, YES) }
record(stringin, "TWIN:PROPOSAL:KIND") { field(VAL, RUN) field(PINI, YES) }
record(ai, "TWIN:PROPOSAL:GAIN:SPOT") { field(VAL, 0.5) field(PINI, YES) }
record(ai, "TWIN:PROPOSAL:GAIN:SPOT:LOW") {}
record(ai, "TWIN:PROPOSAL:GAIN:SPOT:HIGH") { field(VAL, 0.75) field(PINI, YES) }
record(ai, "TWIN:PROPOSAL:SET:A") { field(VAL, 0.25) field(PINI, YES) }
record(ai, "TWIN:PROPOSAL:LOW:A") {}
record(ai, "TWIN:PROPOSAL:HIGH:A") { field(VAL, 0.5) field(PINI, YES) }
record(ai, "TWIN:PROPOSAL:SET:B") { field(VAL, 4) field(PINI, YES) }
"""


def read_number(page, pv):
    """Wait until the element of TWIN:`pv` displays a number, and return it."""
    return float(wait_until(lambda: re.findall(r"-?[\d.]+", locate_pv(page, pv).inner_text()))[0])


def test_console_tunes_demo_and_displays_faults(harness, chromium):
    harness.start_process("demo", [*BEAMTWIN_COMMAND, "demo"], ready_text="Open the console")
    page = open_page(chromium, wait_for_console_url(harness, "demo"))
    state = page.locator("#state")
    accept = page.locator("#accept")
    banner = page.locator("#banner")
    expect(accept).to_have_text("Accept proposal 1")
    initial_text = locate_pv(page, "MEAS:TRANSMISSION").inner_text()
    expect(locate_pv(page, "MEAS:TRANSMISSION")).not_to_have_text(initial_text)
    assert float(initial_text) < 80
    page.click("#auto")

    # Delay the click on proposal 1 so that it reaches the agent after proposal 2 is ready.
    delayed_routes = []
    page.route("**/put", lambda route: delayed_routes.append(route), times=1)
    accept.click()
    page.evaluate(
        """() => new MutationObserver(() => (window.buttonStates ??= []).push([accept.textContent, accept.disabled,
            performance.now()])).observe(accept, {attributes: true, childList: true})"""
    )
    page.click("#propose")
    expect(accept).to_have_text("Accept proposal 2")
    button_states = [button_state for button_state in page.evaluate("buttonStates") if "2" in button_state[0]]
    assert button_states[0][1]
    assert next(timestamp for _, disabled, timestamp in button_states if not disabled) - button_states[0][2] > 1900
    delayed_routes[0].continue_()
    expect(page.locator("#refusal")).to_contain_text("not the ID of the proposal that is ready")

    accept.click()
    expect(state).to_have_text("APPLYING")
    page.click("#abort")
    expect(state).to_have_text("ABORTED")
    expect(page.locator("#knobs")).to_contain_text("STOPPED")
    page.click("#propose")
    accept.click()
    expect(state).to_have_text("APPLIED")
    wait_until(lambda: read_number(page, "MEAS:TRANSMISSION") > 92)
    expect(page.locator("#history")).to_contain_text("Proposal 3 applied")
    expect(page.locator("#trends .scatterlayer").first.locator(".trace")).to_have_count(3)

    tuned_transmission = read_number(page, "MEAS:TRANSMISSION")
    page.click("text=Copy machine")
    wait_until(lambda: abs(read_number(page, "WHATIF:PRED:TRANSMISSION") - tuned_transmission) < 3)
    page.get_by_label("What-if solenoid1", exact=True).fill("190")
    wait_until(lambda: read_number(page, "WHATIF:PRED:TRANSMISSION") < tuned_transmission - 5)
    page.click("#no-permit")
    expect(banner).to_contain_text("A permit is missing")
    page.click("#no-permit")
    page.click("#detune")
    wait_until(lambda: read_number(page, "MEAS:TRANSMISSION") < tuned_transmission - 3)
    page.click("#drift")
    expect(page.locator("#drift")).to_have_text("Stop the drift")

    (agent_pid,) = (
        pid for pid in harness.get_child_pids("demo") if b"agent" in Path(f"/proc/{pid}/cmdline").read_bytes()
    )
    os.kill(agent_pid, signal.SIGKILL)
    expect(banner).to_contain_text("NO CONNECTION to the agent", timeout=2500)  # shorter than any watchdog timeout
    expect(locate_pv(page, "PRED:TRANSMISSION")).to_have_text("no link")
    expect(accept).to_be_disabled()
    expect(locate_pv(page, "PRED:TRANSMISSION")).to_have_text(re.compile(r"\d"), timeout=60_000)
    expect(page.locator("#history")).to_contain_text("Proposal 3 applied")
    assert page.errors == []
    assert harness.stop_process("demo", signal.SIGINT) == 0
    expect(banner).to_contain_text("NO CONNECTION to the console")
    page.close()


def test_proposal_with_invalid_bounds_is_displayed(harness, epics_base, chromium):
    harness.start_soft_ioc(INVALID_BOUNDS_DATABASE, "agent")
    (harness.directory / "toy.yaml").write_text(toy_machine.format_config())
    with open_page(chromium, start_console(harness, "toy.yaml")) as page:
        improvements = page.locator("#gains")
        expect(improvements).to_contain_text("Expected gain 0.500 (95 %: INVALID to 0.750)")
        expect(page.locator("#knobs tr").nth(0)).to_contain_text(re.compile(r"→0\.250.*INVALID … 0\.500"))
        expect(page.locator("#knobs tr").nth(1)).to_contain_text(re.compile(r"→4\.00.*INVALID … INVALID"))
        assert harness.put("TWIN:PROPOSAL:GAIN:SPOT:LOW", 0.25)
        expect(improvements).to_contain_text("Expected gain 0.500 (95 %: 0.250 to 0.750)")
        assert page.errors == []
