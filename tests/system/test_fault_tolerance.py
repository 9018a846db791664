"""The agent's tolerance of crashes, frozen processes and update floods, against C IOCs."""

import asyncio
import csv
import io
import json
import os
import re
import signal
import urllib.request
from pathlib import Path

import aioca
import pytest
import toy_machine
from epics_harness import find_epics_tool, wait_until
from p4p.client.thread import Context, RemoteError
from toy_machine import START_SETTINGS, start_ramp

from beamtwin.config.measurements import INVALID_SEVERITY
from beamtwin.storage.journal import read_journal


def test_agent_recovers_from_late_frozen_and_restarted_ioc(harness, epics_base, toy_model):
    harness.start_agent(toy_machine.write_config(harness.directory, toy_model), environment={"EPICS_CA_CONN_TMO": "30"})
    assert harness.get("TWIN:TRUST") == "NO_DATA"
    assert harness.get("TWIN:PRED:SPOT").severity == INVALID_SEVERITY
    assert "TOY:A:RB is disconnected" in harness.message

    harness.start_soft_ioc(toy_machine.DATABASE)
    harness.wait_for_value("TWIN:TRUST", "OK")
    harness.send_signal("machine", signal.SIGSTOP)
    harness.wait_for_value("TWIN:TRUST", "NO_DATA", timeout=15)  # libca alone would take 35 s
    harness.send_signal("machine", signal.SIGCONT)
    harness.wait_for_value("TWIN:TRUST", "OK")

    harness.stop_process("machine", signal.SIGKILL)
    harness.wait_for_value("TWIN:TRUST", "NO_DATA", timeout=3)
    for suffix in ("", ":SIGMA", ":RESIDUAL"):
        assert harness.get(f"TWIN:PRED:SPOT{suffix}").severity == INVALID_SEVERITY
    harness.start_soft_ioc(toy_machine.DATABASE)
    harness.wait_for_value("TWIN:TRUST", "OK", timeout=40)
    assert harness.get("TWIN:PRED:SPOT") == pytest.approx(toy_machine.compute_spot(**START_SETTINGS), rel=0.02)
    assert "Traceback" not in harness.read_log("agent")


def test_agent_killed_during_ramp_restarts_without_writing_and_offers_undo(start_toy_agent, run_cli):
    harness = start_toy_agent()
    proposal_id = start_ramp(harness)
    (worker_pid,) = harness.get_child_pids("agent")
    harness.stop_process("agent", signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{worker_pid}/fd/0").exists(), message="the worker process outlived the agent")
    updates = harness.monitor("TOY:A:SP")

    start_toy_agent()
    assert harness.wait_for_outcome() == "FAILED"
    assert f"Proposal {proposal_id} was interrupted" in harness.message
    assert f"a is at {updates[0]:.6g}" in harness.message
    assert f"UNDO {proposal_id}" in harness.message
    assert "another agent" in run_cli("run", "toy.yaml", fails=True).stderr
    assert len(updates) == 1
    assert harness.put("TWIN:UNDO", proposal_id)
    assert harness.wait_for_outcome() == "IDLE"
    assert (harness.get("TOY:A:SP"), harness.get("TOY:B:SP")) == (START_SETTINGS["a"], START_SETTINGS["b"])
    assert harness.propose() == proposal_id + 1


def test_sigterm_aborts_ramp_and_history_records_it(start_toy_agent, run_cli):
    harness = start_toy_agent()
    proposal_id = start_ramp(harness)
    assert harness.stop_process("agent") == 0
    final_setpoint = harness.get("TOY:A:SP")
    assert final_setpoint < -0.15

    assert "aborted: the agent is shutting down" in run_cli("history", "toy.yaml").stdout
    rows = list(csv.DictReader(io.StringIO(run_cli("history", "toy.yaml", "--format", "csv").stdout)))
    assert [row["address"] for row in rows if row["kind"] == "command"] == ["127.0.0.1"] * 2
    assert json.loads(rows[-1]["details"])["left"]["a"] == [final_setpoint]
    for snapshot_kind, value in (("before", START_SETTINGS["a"]), ("after", final_setpoint)):
        lines = run_cli(
            "history", "toy.yaml", "--proposal", proposal_id, "--snapshot", snapshot_kind
        ).stdout.splitlines()
        snapshot_rows = {row["PV"]: row for row in csv.DictReader(line for line in lines if not line.startswith("#"))}
        assert float(snapshot_rows["TOY:A:SP"]["VALUE"]) == value
        assert re.fullmatch(r"\d+\.\d{9}", snapshot_rows["TOY:A:SP"]["TIMESTAMP"])

    start_toy_agent()
    assert harness.put("TWIN:ENABLE", 0)
    assert harness.stop_process("agent", signal.SIGINT) == 0
    start_toy_agent()
    assert harness.get("TWIN:ENABLE") == 0
    assert harness.get("TWIN:UNDO:ID") == proposal_id
    assert harness.get("TOY:A:SP") == final_setpoint


def test_ramp_fails_on_disconnect_and_does_not_resume_on_reconnect(start_toy_agent):
    harness = start_toy_agent()
    start_ramp(harness)
    harness.stop_process("machine", signal.SIGKILL)
    harness.purge_channels("TOY:")
    assert harness.wait_for_outcome() == "FAILED"
    harness.start_soft_ioc(toy_machine.DATABASE)
    harness.wait_for_value("TWIN:TRUST", "OK", timeout=40)
    assert harness.get("TOY:A:SP") == START_SETTINGS["a"]


def test_crashed_worker_is_restarted_and_metrics_count_failure(start_toy_agent):
    harness = start_toy_agent()
    harness.propose()
    (worker_pid,) = harness.get_child_pids("agent")
    os.kill(worker_pid, signal.SIGSTOP)
    assert harness.put("TWIN:PROPOSE", 1)
    harness.wait_for_heartbeat(0.2)
    assert harness.get("TWIN:PROPOSAL:STATE") == "SEARCHING"
    os.kill(worker_pid, signal.SIGKILL)
    assert harness.wait_for_outcome() == "FAILED"
    assert "search failed" in harness.message
    harness.propose()

    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", harness.read_log("agent"))[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        metrics = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines() if line[0] != "#")
    assert metrics['beamtwin_proposals_total{outcome="READY"}'] == "2.0"
    assert metrics['beamtwin_proposals_total{outcome="FAILED"}'] == "1.0"
    assert metrics['beamtwin_trust{state="OK"}'] == metrics['beamtwin_pv_connected{pv="TOY:A:SP"}'] == "1.0"
    assert metrics[f'beamtwin_model_info{{version="{harness.get("TWIN:MODEL")}"}}'] == "1.0"
    assert abs(float(metrics['beamtwin_residual{output="spot"}'])) < 0.05
    assert float(metrics["beamtwin_prediction_seconds_count"]) >= 1


def test_heartbeat_and_abort_work_under_flood_with_stalled_client(start_toy_agent):
    harness = start_toy_agent({"inputs.a.tune.ramp_rate": 0.01})
    names = [f"TWIN:PRED:{name}{suffix}" for name in ("SPOT", "HALO") for suffix in ("", ":SIGMA")]

    harness.start_process(
        "stalled", ["stdbuf", "-oL", find_epics_tool("camonitor"), "-g", 12, *names * 10], ready_text="HALO:SIGMA"
    )
    harness.send_signal("stalled", signal.SIGSTOP)
    assert harness.put("TWIN:ACCEPT", harness.propose())
    heartbeats = harness.monitor("TWIN:HEARTBEAT")
    predictions = harness.monitor("TWIN:PRED:SPOT")
    log = harness.read_log("agent")

    async def put_flood(seconds):
        for burst in range(round(seconds * 200)):
            await aioca.caput(["TOY:SOURCE"] * 25, [10 + (25 * burst + index) * 1e-6 for index in range(25)])
            await asyncio.sleep(0.001)

    flood_future = asyncio.run_coroutine_threadsafe(put_flood(3), harness.network.loop)
    wait_until(lambda: len(heartbeats) >= 3 or flood_future.done())
    assert harness.read_log("agent") == log
    assert harness.put("TWIN:ABORT", 1)
    assert harness.wait_for_outcome() == "ABORTED"
    flood_future.result()
    harness.put("TOY:SOURCE", 9)
    wait_until(lambda: predictions[-1].raw_stamp == harness.get("TOY:SOURCE").raw_stamp)
    assert len(predictions) > 500
    assert len(heartbeats) >= 2

    harness.send_signal("stalled", signal.SIGCONT)
    wait_until(
        lambda: f"{predictions[-1]:.12g}" in harness.read_log("stalled"),
        message="the stalled client never got the last value",
    )
    assert harness.read_log("stalled").count("PRED:SPOT ") < 10 * len(predictions)


def test_stale_diagnostic_on_connected_ioc_becomes_invalid(start_toy_agent):
    harness = start_toy_agent(
        {"inputs.source.valid_when": {"max_age": 3600}, "outputs.spot.valid_when": {"max_age": 0.6}}
    )
    wait_until(lambda: harness.get("TWIN:PRED:SPOT:RESIDUAL").severity == INVALID_SEVERITY)
    assert harness.get("TWIN:PRED:SPOT").severity == 0
    harness.put("TOY:SPOT.SCAN", ".1 second")  # reprocesses with an unchanged value, which posts no monitor update
    wait_until(lambda: harness.get("TWIN:PRED:SPOT:RESIDUAL").severity == 0)


def test_agent_starts_with_corrupt_journal_and_proposals_fail(toy_iocs, start_toy_agent):
    (toy_iocs.directory / "state").mkdir()
    (toy_iocs.directory / "state" / "journal.sqlite").write_text("not a database, but someone's notes" * 100)
    harness = start_toy_agent()
    assert "journal cannot be opened" in harness.message
    harness.put("TWIN:PROPOSE", 1)
    assert harness.wait_for_outcome() == "FAILED"
    assert (harness.directory / "state" / "journal.sqlite").read_text().startswith("not a database")


@pytest.mark.parametrize(
    ("operators", "expected_text", "can_propose"),
    [
        (None, "no operators", True),
        ([{"host": "127.0.0.1", "user": "chief"}, {"host": "127.0.0.2"}], "not an operator", False),
    ],
)
def test_non_operator_can_abort_but_not_change_state(start_toy_agent, operators, expected_text, can_propose):
    harness = start_toy_agent({"safety.operators": operators})
    assert harness.put("TWIN:PROPOSE", 1) == can_propose
    assert harness.wait_for_outcome() == ("READY" if can_propose else "IDLE")
    for verb in ("ACCEPT", "REJECT", "UNDO", "RESTORE", "ENABLE", "LOCK:A"):
        assert not harness.put(f"TWIN:{verb}", 1)
        assert expected_text in harness.message
    with Context("pva") as pva_client, pytest.raises(RemoteError, match=expected_text):
        pva_client.put("TWIN:ACCEPT", 1, wait=True)
    assert harness.put("TWIN:ABORT", 1)
    assert harness.get("TOY:A:SP") == START_SETTINGS["a"]


def test_accept_and_check_reject_integer_setpoint(toy_iocs, start_toy_agent, run_cli):
    toy_iocs.stop_process("permits")
    integer_record = 'record(longout, "TOY:COUNTS") { field(VAL, 2) field(PINI, YES) }'
    toy_iocs.start_soft_ioc(toy_machine.PERMIT_DATABASE + integer_record, "permits")
    harness = start_toy_agent({"inputs.b.setpoint": "TOY:COUNTS", "inputs.b.readback": None})
    assert not harness.put("TWIN:ACCEPT", harness.propose())
    assert "TOY:COUNTS is not floating-point" in harness.message
    assert "TOY:COUNTS is not floating-point" in run_cli("check", "toy.yaml", fails=True).stdout


def test_abort_halts_self_ramping_supply_without_waiting_for_frozen_ioc(start_toy_agent):
    harness = start_toy_agent({"inputs.b.tune.ramp": "device", "inputs.b.tune.timeout": 30})
    harness.put("TOY:B:STUCK", 1)
    start_ramp(harness)
    harness.send_signal("permits", signal.SIGSTOP)
    wait_until(lambda: harness.count_unread_bytes("permits"), message="the agent sent no read to the frozen IOC")
    harness.put("TWIN:ABORT", 1)
    assert harness.wait_for_outcome() == "ABORTED"
    assert "ABORT 1 by" in harness.message
    assert harness.get("TOY:B:SP") == START_SETTINGS["b"]


def test_every_command_in_burst_is_journaled(start_toy_agent):
    harness = start_toy_agent()
    harness.get("TWIN:ACCEPT")
    harness.network.run_coroutine(aioca.caput(["TWIN:ACCEPT"] * 400, range(400), wait=True, timeout=60, throw=False))
    assert [entry.details["value"] for entry in read_journal(harness.directory / "state")] == list(range(400))
