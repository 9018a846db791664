"""The agent's PVs, as read by EPICS base's tools, libca, pyepics, p4p and PyDM. One agent serves the whole file."""

import json
import math
import socket
import subprocess
import sys
from importlib.util import find_spec

import aioca
import pytest
import toy_machine
from epics_harness import wait_until
from p4p.client.thread import Context, RemoteError
from toy_machine import START_SETTINGS

from beamtwin import load_model
from beamtwin.config.pvs import THROTTLED_EVENT_MASK, iter_agent_pvs

CONFIG_CHANGES = {"outputs.spot.description": "spot in µm " * 9}
PV_TABLE = {f"TWIN:{pv.name}": pv for pv in iter_agent_pvs(toy_machine.create_config(), {})}
CA_PV_NAMES = [name for name, pv in PV_TABLE.items() if pv.kind != "table"]


@pytest.fixture
def harness(module_harness):
    """Return the shared harness, with the inputs reset to their start values."""
    for pv, value in (("TOY:A:SP", START_SETTINGS["a"]), ("TOY:B:SP", START_SETTINGS["b"]), ("TOY:SOURCE", 10)):
        module_harness.put(pv, value)
    module_harness.wait_for_value("TWIN:TRUST", "OK")
    return module_harness


@pytest.fixture
def pva_client():
    """Yield a PV Access client that returns raw structures."""
    with Context("pva", nt=False) as context:
        yield context


def test_each_input_update_publishes_prediction_with_input_timestamp(harness, toy_model):
    predictions = harness.monitor("TWIN:PRED:SPOT")
    readbacks = harness.monitor("TOY:B:RB")
    settings = [index / 10 for index in range(30, 90)]
    for value in settings:
        harness.put("TOY:B:SP", value)
        # Wait for each prediction, because a CPU-starved agent coalesces updates.
        wait_until(
            lambda expected_value=value: (
                readbacks[-1] == expected_value and predictions[-1].raw_stamp == readbacks[-1].raw_stamp
            )
        )
    expected = load_model(toy_model).predict({"a": START_SETTINGS["a"], "b": readbacks[1:], "source": 10})
    assert predictions[-len(settings) :] == pytest.approx(expected["spot"], rel=1e-5)
    assert [value.raw_stamp for value in predictions[-len(settings) :]] == [value.raw_stamp for value in readbacks[1:]]
    assert harness.get("TWIN:PRED:SPOT:SIGMA") == pytest.approx(expected["spot_sigma"][-1], rel=1e-3)
    wait_until(
        lambda: harness.get("TWIN:PRED:SPOT:RESIDUAL") == pytest.approx(harness.get("TOY:SPOT") - predictions[-1])
    )


def test_prediction_alarms_follow_inputs(harness):
    severities = harness.monitor("TWIN:PRED:SPOT.SEVR")
    alarm_updates = harness.monitor("TWIN:PRED:HALO", events=aioca.DBE_ALARM)
    for value, trust in ((10.1, "OK"), (13, "EXTRAPOLATING"), (math.inf, "NO_DATA"), (10, "OK")):
        harness.put("TOY:SOURCE", value)
        harness.wait_for_value("TWIN:TRUST", trust)
        assert math.isnan(harness.get("TWIN:PRED:SPOT")) == (trust == "NO_DATA")
    assert severities == ["NO_ALARM", "MINOR", "INVALID", "NO_ALARM"]
    assert [value.severity for value in alarm_updates] == [0, 1, 3, 0]


def test_what_if_does_not_write_to_machine(harness):
    for name, value in (("A", 0.3), ("B", 6), ("SOURCE", 10)):
        assert harness.run_tool("caput", "-t", f"TWIN:WHATIF:{name}", value).stdout.strip() == str(value)
    assert harness.get("TWIN:WHATIF:PRED:SPOT") == pytest.approx(1, abs=0.02)
    assert not harness.put("TWIN:WHATIF:A", math.nan)
    assert harness.put("TWIN:WHATIF:A", 5)
    assert harness.get("TWIN:WHATIF:PRED:SPOT").severity == 1
    assert harness.get("TOY:A:SP") == START_SETTINGS["a"]


def test_proposal_id_is_published_after_its_values(harness):
    order = []

    async def subscribe():
        for pv in ("ID", "STATE", "SET:A", "PRED:SPOT"):
            aioca.camonitor(f"TWIN:PROPOSAL:{pv}", lambda _, pv=pv: order.append(pv), all_updates=True)

    harness.network.run_coroutine(subscribe())
    wait_until(lambda: len(order) == 4)
    harness.propose()
    wait_until(lambda: order.count("STATE") == 3)
    assert sorted(order[-4:-2]) == ["PRED:SPOT", "SET:A"]
    assert order[-2:] == ["ID", "STATE"]


@pytest.mark.parametrize("pv", ["PRED:SPOT", "TRUST", "PROPOSAL:ID", "PRED:SPOT.DESC", "ACCEPT.HOPR", "WHATIF:A.EGU"])
def test_results_and_fields_are_read_only(harness, pv):
    before = harness.get(f"TWIN:{pv}")
    assert not harness.put(f"TWIN:{pv}", 1)
    assert harness.get(f"TWIN:{pv}") == before


def test_refused_put_reports_reason_and_raises_no_alarm(harness):
    assert not harness.put("TWIN:ENABLE", 7)
    assert "put 0 or 1" in harness.message
    assert "put a finite number" in harness.run_tool("caput", "TWIN:WHATIF:A", "nan").stderr
    for value in ("x", "", "1 2"):
        harness.run_tool("caput", "-c", "TWIN:ENABLE", value)
    assert harness.get("TWIN:ENABLE") == 1
    assert {harness.get(f"TWIN:{pv}").severity for pv in ("ENABLE", "PRED:SPOT", "HEARTBEAT")} == {0}


@pytest.mark.parametrize("dbr_type", ["DBR_CTRL_DOUBLE", "DBR_TIME_STRING", "DBR_GR_LONG", "DBR_CLASS_NAME"])
def test_caget_reads_every_pv(harness, dbr_type):
    scalars = [name for name in CA_PV_NAMES if PV_TABLE[name].kind not in ("string", "text")]
    result = harness.run_tool("caget", "-d", dbr_type, *scalars)
    assert (result.returncode, result.stderr, result.stdout.count("Request type")) == (0, "", len(scalars))
    assert "***" not in result.stdout


def test_caget_reads_text_and_fields(harness):
    assert harness.run_tool("caget", "-t", "TWIN:MODEL").stdout.startswith("toy-")
    assert harness.run_tool("caget", "-tS", "TWIN:MESSAGE").stdout.strip() == harness.message
    fields = harness.run_tool(
        "caget", "-t", *(f"TWIN:PROPOSAL:SET:A.{name}" for name in ("DESC", "EGU", "PREC", "LOPR", "RTYP"))
    )
    assert fields.stdout.split("\n") == ["Proposed a", "A", "4", "-0.9", "ai", ""]
    assert harness.run_tool("caget", "-w", 0.3, "-d", "DBR_DOUBLE", "TWIN:MODEL").stderr  # refused, and no traceback
    assert harness.get("TWIN:PRED:SPOT.DESC").startswith("Predicted spot in µm")


def test_monitors_support_data_types_event_masks_and_deadband(harness):
    text_updates = harness.monitor("TWIN:MESSAGE", datatype=aioca.DBR_CHAR_STR, count=-1)
    string_updates = harness.monitor("TWIN:PRED:SPOT", datatype=str)
    metadata_updates = harness.monitor("TWIN:PRED:SPOT", format=aioca.FORMAT_CTRL, events=aioca.DBE_PROPERTY)
    deadband_updates = harness.monitor('TWIN:PRED:SPOT.{"dbnd":{"abs":0.5}}')
    for value in (2.01, 2.02, 6):
        harness.put("TOY:B:SP", value)
    harness.put("TWIN:ABORT", 1)
    wait_until(lambda: len(string_updates) == 4 and "no ramp is running" in text_updates[-1])
    assert float(string_updates[-1]) == pytest.approx(harness.get("TWIN:PRED:SPOT"))
    assert (len(metadata_updates), len(deadband_updates), metadata_updates[0].units) == (1, 2, "mm")


def test_server_survives_malformed_client_data(harness):
    for payload in (b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 64, b"\0" * 7):
        with socket.create_connection(("127.0.0.1", harness.network.ports["agent"])) as connection:
            connection.sendall(payload)
    assert harness.run_tool("caget", "-t", "TWIN:TRUST").stdout == "OK\n"


def run_client(script, *arguments):
    """Run the Python source `script` in a subprocess, and return its last line of output parsed as JSON."""
    command = [sys.executable, "-P", "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_pyepics_reads_every_pv_with_its_metadata(harness):
    script = """
import json, sys, epicscorelibs.path.pyepics, epics
pvs = [epics.PV(name, form="time") for name in sys.argv[1:]]
print(json.dumps({
    pv.pvname: [pv.get(as_string=True, timeout=10), pv.units, pv.enum_strs, pv.write_access,
                epics.caget(pv.pvname + ".DESC")]
    for pv in pvs
}))
"""
    for name, (value, units, states, writable, description) in run_client(script, *CA_PV_NAMES).items():
        pv = PV_TABLE[name]
        assert (value == "") if pv.name == "WHATIF:MESSAGE" else value
        assert (units or "", tuple(states or ()), writable) == (pv.units, pv.states, pv.writers != "nobody")
        assert description[:5] == pv.description[:5]


@pytest.mark.skipif(not find_spec("pydm"), reason="PyDM is not installed; see the `pydm` extra")
def test_pydm_shows_every_pv_with_its_metadata(harness):
    script = """
import json, os, sys, time
os.environ["QT_QPA_PLATFORM"] = "offscreen"
import epicscorelibs.path.pyepics
from pydm import PyDMApplication
from pydm.widgets import PyDMLabel
application = PyDMApplication(use_main_window=False)
labels = {name: PyDMLabel(init_channel="ca://" + name) for name in sys.argv[1:]}
for label in labels.values():
    label.showUnits = True
labels["TWIN:MESSAGE"].displayFormat = PyDMLabel.DisplayFormat.String

def is_displayed(name):
    return labels[name]._connected and name not in labels[name].text()

def has_metadata():
    enum_labels = labels["TWIN:TRUST"], labels["TWIN:PROPOSAL:STATE"]
    return labels["TWIN:PRED:SPOT"]._unit and all(label.enum_strings for label in enum_labels)

deadline = time.monotonic() + 40
while time.monotonic() < deadline and not (all(map(is_displayed, labels)) and has_metadata()):
    application.processEvents()
    for label in labels.values():
        # PyDM's threads can deliver the initial "disconnected" signal after the value, so subscribe again.
        if label.value is not None and not label._connected:
            label.value = None
            label.channels()[0].disconnect()
            label.channels()[0].connect()
print(json.dumps({name: [label._connected, label.text()] for name, label in labels.items()}), flush=True)
os._exit(0)
"""
    harness.propose()
    labels = run_client(script, *CA_PV_NAMES)
    assert all(connected and name not in text for name, (connected, text) in labels.items())
    assert labels["TWIN:PRED:SPOT"][1] == f"{harness.get('TWIN:PRED:SPOT'):.4f} mm"
    assert (labels["TWIN:TRUST"][1], labels["TWIN:PROPOSAL:STATE"][1]) == ("OK", "READY")
    assert labels["TWIN:MESSAGE"][1] == harness.message


def test_pvget_reads_every_pv(harness, epics_base_pva):
    result = harness.run_tool("pvget", "-v", *PV_TABLE)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("epics:nt/NT") == len(PV_TABLE)
    assert "ID" in harness.run_tool("pvput", "TWIN:ACCEPT", 9999).stderr


def test_pv_access_serves_same_values_as_ca(harness, pva_client):
    updates = []
    with pva_client.monitor("TWIN:PRED:SPOT", lambda value: updates.append(value.todict())):
        wait_until(lambda: updates)
        harness.put("TOY:SOURCE", 13)
        wait_until(lambda: updates[-1]["alarm"]["severity"] == 1)
    ca_value = harness.get("TWIN:PRED:SPOT")
    pva_value = updates[-1]
    assert pva_value["value"] == ca_value
    assert (pva_value["display"]["units"], pva_value["display"]["precision"]) == ("mm", 4)
    assert (pva_value["timeStamp"]["secondsPastEpoch"], pva_value["timeStamp"]["nanoseconds"]) == ca_value.raw_stamp


def test_pv_access_serves_proposal_table_and_accepts_commands(harness, pva_client):
    pva_client.put("TWIN:PROPOSE", 1, wait=True)
    assert harness.wait_for_outcome() == "READY"
    table = pva_client.get("TWIN:PROPOSAL:TABLE").value
    assert (list(table.name), set(table.id)) == (["a", "b", "spot", "halo"], {harness.get("TWIN:PROPOSAL:ID")})
    assert (table.present[0], table.proposed[0]) == (START_SETTINGS["a"], harness.get("TWIN:PROPOSAL:SET:A"))
    for pv, value, expected_text in (
        ("ACCEPT", 9999, "not the ID"),
        ("PRED:SPOT", 1, "read-only"),
        ("ENABLE", {"display.description": "mine"}, "only the value"),
    ):
        with pytest.raises(RemoteError, match=expected_text):
            pva_client.put(f"TWIN:{pv}", value, wait=True)
    pva_client.put("TWIN:ACCEPT", table.id[0], wait=True)
    assert harness.wait_for_outcome() == "APPLIED"


def test_throttled_monitor_skips_updates_but_delivers_last(harness):
    all_updates = harness.monitor("TWIN:PRED:HALO:RAW")
    throttled_updates = harness.monitor("TWIN:PRED:HALO:RAW", events=aioca.DBE_VALUE | THROTTLED_EVENT_MASK)

    async def put_burst():
        for step in range(1, 21):
            await aioca.caput("TOY:B:SP", 2 + step / 10)

    harness.network.run_coroutine(put_burst())
    wait_until(lambda: all_updates[-1] == pytest.approx(-0.2, abs=0.005) and throttled_updates[-1] == all_updates[-1])
    assert len(set(throttled_updates)) < len(set(all_updates))
