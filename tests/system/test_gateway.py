"""Reads prove that the IOC answered: directly, through a caching CA gateway, and through p4p's PVA gateway."""

import json
import os
import sys
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import aioca
import pytest
import toy_machine
from caching_gateway import CachingGateway
from epics_harness import find_epics_tool, wait_until

from beamtwin.agent.pv.client import PVClient
from beamtwin.agent.pv.transport import UNRESPONSIVE
from beamtwin.ioc.loopback import find_free_port

DATABASE = """
record(bo, "GW:PERMIT") { field(VAL, 1) field(PINI, YES) field(ZNAM, Off) field(ONAM, On) }
record(ao, "GW:SP") { field(VAL, 5) field(MDEL, 0.5) field(DRVL, -1) field(DRVH, 9) field(PINI, YES) }
record(stringin, "GW:{SPECIES}") { field(VAL, "H2+") field(PINI, YES) }
record(ai, "GW:UNDEFINED") {}
record(waveform, "GW:EMPTY") { field(FTVL, DOUBLE) field(NELM, 4) field(PINI, YES) }
record(waveform, "GW:SHOTS") { field(FTVL, DOUBLE) field(NELM, 20000) field(INP, [1, 2, 3]) field(PINI, YES) }
record(waveform, "GW:BYTES") { field(FTVL, UCHAR) field(NELM, 8) field(INP, [1, 200]) field(PINI, YES) }
"""
CAPROTO_IOC = """
from caproto import ChannelDouble
from caproto.server import run
async def announce(_):
    print("Serving", flush=True)
run({"GW:SP": ChannelDouble(value=5.0)}, interfaces=["127.0.0.1"], startup_hook=announce)
"""
PVA_SERVER = """
import sys
from p4p.nt import NTScalar
from p4p.server import Server
from p4p.server.thread import SharedPV
with Server([{"GW:PERMIT": SharedPV(nt=NTScalar("d"), initial=1.0)}]):
    print("Serving", flush=True)
    sys.stdin.read()
"""


class GatewayNetwork:
    """A `PVClient`, and an IOC that it reaches through `gateways`, of which the last has the port of "machine"."""

    def __init__(self, harness, exit_stack):
        self.harness = harness
        self.run_coroutine = harness.network.run_coroutine
        self.gateways = []
        self.client = PVClient()
        self._exit_stack = exit_stack
        self.call_in_loop(aioca.get_channel_infos)  # libca reads its timeout now, before the client shortens it
        exit_stack.callback(self.call_in_loop, self.client.close)

    def call_in_loop(self, function, *arguments):
        async def call_function():
            return function(*arguments)

        return self.run_coroutine(call_function())

    def start_servers(self, gateway_count, name_pattern=".*", database=DATABASE, is_caproto=False):
        ports = [*(find_free_port() for _ in range(gateway_count)), self.harness.network.ports["machine"]]
        environment = dict.fromkeys(("EPICS_CA_SERVER_PORT", "EPICS_CAS_SERVER_PORT"), str(ports[0]))
        if is_caproto:
            self.harness.start_process("ioc", [sys.executable, "-c", CAPROTO_IOC], None, "Serving", environment)
        else:
            (self.harness.directory / "ioc.db").write_text(database)
            command = [find_epics_tool("softIoc"), "-d", "ioc.db"]
            self.harness.start_process("ioc", command, None, "All initialization complete", environment)
        for upstream_port, port in pairwise(ports):
            gateway = CachingGateway(port, upstream_port, name_pattern)
            self.run_coroutine(gateway.start())
            self._exit_stack.callback(lambda gateway=gateway: self.run_coroutine(gateway.stop()))
            self.gateways.append(gateway)

    def monitor_pv(self, pv):
        """Monitor `pv`, as the agent does, which keeps a gateway's cache alive. Return the list of updates."""
        updates = []
        self.call_in_loop(self.client.monitor_pv, pv, updates.append)
        wait_until(lambda: any(update.fault != "is disconnected" for update in updates))
        return updates

    def read_pv(self, pv, **options):
        return self.run_coroutine(self.client.read_pvs([pv], **{"timeout": 15} | options))[pv]

    def freeze_ioc(self):
        self.harness.send_signal("ioc", SIGSTOP)
        os.waitpid(self.harness.processes["ioc"].pid, os.WUNTRACED)


@pytest.fixture
def network(harness, epics_base, monkeypatch):
    monkeypatch.setenv("EPICS_CA_CONN_TMO", "30")  # restores the variable, which the client sets
    with ExitStack() as exit_stack:
        yield GatewayNetwork(harness, exit_stack)


@pytest.mark.parametrize("gateway_count", [0, 1])
@pytest.mark.parametrize(("pv", "is_caproto"), [("GW:PERMIT", False), ("GW:SP", True)])
def test_frozen_ioc_does_not_answer_until_it_resumes(network, gateway_count, pv, is_caproto):
    network.start_servers(gateway_count, is_caproto=is_caproto)
    expected_reading = network.monitor_pv(pv)[-1]
    assert network.read_pv(pv) == expected_reading
    network.freeze_ioc()
    if gateway_count:
        assert network.harness.get(pv, datatype=None) == expected_reading.value  # the cache
    for _ in range(2):
        assert network.read_pv(pv, timeout=0.2) is UNRESPONSIVE
    network.harness.send_signal("ioc", SIGCONT)
    assert network.read_pv(pv) == expected_reading


@pytest.mark.parametrize("wait", [True, False])
def test_change_within_the_deadband_is_read_with_its_timestamp(network, wait):
    network.start_servers(1)
    updates = network.monitor_pv("GW:SP")
    readings = [network.read_pv("GW:SP")]
    for value in (5.3, 5.1):
        assert network.run_coroutine(network.client.write_pv("GW:SP", value, wait, 15)) is None
        readings.append(network.read_pv("GW:SP"))
    assert [reading.value for reading in readings] == [5.0, 5.3, 5.1]
    assert 0 < readings[0].timestamp < readings[1].timestamp < readings[2].timestamp
    assert network.read_pv("GW:SP", with_limits=["GW:SP"]) == (5.1, 0, None, (-1, 9))
    assert updates[-1].value == network.harness.get("GW:SP") == 5.0


def test_every_type_and_name_reads_as_its_monitor_does(network):
    network.start_servers(1)
    pvs = ["GW:{SPECIES}", "GW:{SPECIES}.VAL$", "GW:UNDEFINED", "GW:SHOTS", "GW:SHOTS.[1:2]", "GW:BYTES"]
    for pv in [*pvs, "GW:EMPTY", "GW:SP.VAL", "GW:SP.DRVH", 'GW:SP.{"dbnd":{"abs":1}}']:
        expected_reading = network.monitor_pv(pv)[-1]
        assert repr(network.read_pv(pv)) == repr(expected_reading), pv


def test_polling_leaves_no_channels_and_sends_no_searches(network):
    network.start_servers(1)
    (gateway,) = network.gateways
    network.monitor_pv("GW:SP")
    network.read_pv("GW:SP")
    expected_state = set(gateway.pvs), gateway.search_counts.copy()
    for timeout in [15, 0.0001, 0.001] * 10 + [15]:
        reading = network.read_pv("GW:SP", timeout=timeout)
    assert reading.value == 5
    wait_until(lambda: sum(pv.channel_count for pv in gateway.pvs.values()) == 1)  # the monitor's
    assert (set(gateway.pvs), gateway.search_counts) == expected_state


def test_reads_resume_after_their_circuit_is_dropped(network):
    network.start_servers(1)
    network.monitor_pv("GW:SP")
    assert network.read_pv("GW:SP").value == 5
    for writer in network.gateways[0].client_writers[1:]:  # the first is libca's
        network.call_in_loop(writer.close)
    assert network.harness.put("GW:SP", 5.3)
    assert wait_until(lambda: not (reading := network.read_pv("GW:SP")).fault and reading).value == 5.3


def test_direct_ioc_keeps_only_the_connection_of_libca(network):
    network.start_servers(0)
    assert network.read_pv("GW:SP").value == 5
    established_entry = f"0100007F:{network.harness.network.ports['machine']:04X} 01 "
    wait_until(lambda: Path("/proc/net/tcp").read_text().count(established_entry) == 1)


@pytest.mark.parametrize(
    ("gateway_count", "name_pattern", "expected_reason"),
    [(2, ".*", "two gateways in series"), (1, "GW:[A-Z]+", "it does not serve GW:PERMIT.[0:")],
)
def test_cache_that_cannot_be_bypassed_is_a_fault(network, gateway_count, name_pattern, expected_reason):
    network.start_servers(gateway_count, name_pattern)
    assert network.monitor_pv("GW:PERMIT")[-1].value == 1
    fault = network.read_pv("GW:PERMIT").fault
    assert "cannot be read past the cache of the gateway" in fault
    assert expected_reason in fault


def test_agent_moves_through_a_gateway_but_not_while_the_ioc_is_frozen(network, toy_model):
    network.start_servers(1, database=toy_machine.DATABASE + toy_machine.PERMIT_DATABASE)
    harness = network.harness
    toy_machine.start_agent(harness, toy_model)
    proposal_id = harness.propose()
    network.freeze_ioc()
    assert not harness.put("TWIN:ACCEPT", proposal_id)
    harness.wait_for_message("does not answer")
    harness.send_signal("ioc", SIGCONT)
    assert network.read_pv("TOY:A:SP").value == toy_machine.START_SETTINGS["a"]
    harness.wait_for_value("TWIN:TRUST", "OK", "EXTRAPOLATING")
    assert harness.put("TWIN:ACCEPT", harness.propose()), harness.message
    assert harness.wait_for_outcome() == "APPLIED", harness.message


def test_pva_gateway_forwards_every_read(network):
    pytest.importorskip("p4p", reason="needs the pva extra")
    harness = network.harness
    ioc_port = find_free_port()
    environment = {"EPICS_PVAS_BROADCAST_PORT": str(ioc_port), "EPICS_PVAS_SERVER_PORT": "0"}
    harness.start_process("ioc", [sys.executable, "-c", PVA_SERVER], None, "Serving", environment)
    loopback = {"addrlist": "127.0.0.1", "autoaddrlist": False}
    server = {"interface": ["127.0.0.1"], "serverport": 0, "bcastport": harness.network.pva_ports["machine"]}
    gateway_config = {
        "version": 2,
        "clients": [{"name": "ioc", "bcastport": ioc_port, **loopback}],
        "servers": [{"name": "gateway", "clients": ["ioc"], **server, **loopback}],
    }
    (harness.directory / "gateway.json").write_text(json.dumps(gateway_config))
    harness.start_process("gateway", [sys.executable, "-m", "p4p.gw", "gateway.json"])
    network.monitor_pv("pva://GW:PERMIT")
    assert network.read_pv("pva://GW:PERMIT").value == 1
    network.freeze_ioc()
    assert network.read_pv("pva://GW:PERMIT", timeout=0.3) is UNRESPONSIVE
