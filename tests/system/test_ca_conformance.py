"""The Channel Access server answers as EPICS base's softIoc does. "OURS:X" and "BASE:X" hold the same value."""

import asyncio
import logging
import os
import re
import socket
import subprocess
from contextlib import AsyncExitStack, contextmanager

import caproto as ca
import pytest
from epics_harness import EpicsHarness, find_epics_tool

from beamtwin.config.pvs import PVSpec
from beamtwin.ioc.ca_addresses import parse_server_addresses
from beamtwin.ioc.channel_access import ChannelAccessServer
from beamtwin.ioc.loopback import find_free_port

LONG_NAME = "PREDICTION:OF:A:DIAGNOSTIC:WITH:A:LONG:NAME:OF:59:BYTE"
FLOAT_SPEC = {"kind": "float", "description": "Spot size", "units": "mm", "limits": (0, 9)}
PV_VALUES = [
    (PVSpec("FLOAT", **FLOAT_SPEC), 1.0625),
    (PVSpec(LONG_NAME, **FLOAT_SPEC), 1.0),
    (PVSpec("INTEGER", "integer", "", units="s", limits=(0, 9)), 7),
    (PVSpec("ENUM", "enum", "", states=("OFF", "ON")), "ON"),
    (PVSpec("STRING", "string", ""), "12"),
    (PVSpec("TEXT", "text", ""), "no ramp"),
    (PVSpec("WAVEFORM", "waveform", "", limits=(0, 9)), [1.0625, 2.0625, 3.0625]),
]
FLOAT_FIELDS = 'field(VAL, 1.0625) field(DESC, "Spot size") field(EGU, mm) field(HOPR, 9) field(PREC, 4)'
DATABASE = "\n".join(
    f'record({record_type}, "BASE:{name}") {{ {fields} field(PINI, YES) }}'
    for record_type, name, fields in [
        ("ai", "FLOAT", FLOAT_FIELDS),
        ("ai", LONG_NAME, FLOAT_FIELDS),
        ("longin", "INTEGER", "field(VAL, 7) field(EGU, s) field(HOPR, 9)"),
        ("mbbi", "ENUM", "field(VAL, 1) field(ZRST, OFF) field(ONST, ON)"),
        ("stringin", "STRING", "field(VAL, 12)"),
        ("waveform", "TEXT", f"field(FTVL, UCHAR) field(NELM, 2048) field(INP, {[*b'no ramp', 0]})"),
        (
            "waveform",
            "WAVEFORM",
            f"field(FTVL, DOUBLE) field(NELM, 1024) field(INP, {PV_VALUES[-1][1]}) field(HOPR, 9) field(PREC, 4)",
        ),
    ]
)


@contextmanager
def open_server(network, environment):
    """Serve `PV_VALUES` under "OURS:" on the client event loop, with the EPICS variables `environment`."""
    server = ChannelAccessServer("OURS:", [pv for pv, _ in PV_VALUES])
    server.publish([(pv.name, value) for pv, value in PV_VALUES])
    stack = AsyncExitStack()
    network.run_coroutine(stack.enter_async_context(server.open_server(parse_server_addresses(environment), None)))
    try:
        yield
    finally:
        network.run_coroutine(stack.aclose())


@pytest.fixture(scope="module")
def servers(loopback_network, epics_base, tmp_path_factory):
    """Yield a harness in which both servers run."""
    with (
        EpicsHarness(loopback_network, tmp_path_factory.mktemp("conformance")) as harness,
        open_server(loopback_network, loopback_network.get_environment("agent")),
    ):
        harness.start_soft_ioc(DATABASE)
        yield harness


def compare_caget(harness, options, names):
    """Assert that `caget` prints the same for both servers, except prefix, timestamps and ACKT. Return its output."""
    pvs = [prefix + name for prefix in ("OURS:", "BASE:") for name in names]
    result = harness.run_tool("caget", "-w", 15, *options, *pvs)
    assert "***" not in result.stdout
    assert (result.returncode, result.stderr.replace("osiLocalAddr(): only loopback found\n", "")) == (0, "")
    output = re.sub(r"(Timestamp|Ack transient\?):.*", "", result.stdout)
    replies = re.split(r"^(?:OURS|BASE):", output, flags=re.MULTILINE)[1:]
    assert [reply.replace("OURS:", "BASE:") for reply in replies[: len(names)]] == replies[len(names) :]
    return output


@pytest.mark.parametrize("dbr_type", [*range(35), "DBR_STSACK_STRING", "DBR_CLASS_NAME"])
def test_every_data_type_matches_soft_ioc(servers, dbr_type):
    is_enum_type = dbr_type in range(3, 35, 7)  # softIoc cannot convert a string to it
    names = ["FLOAT", "INTEGER", "ENUM", "TEXT", "WAVEFORM", *([] if is_enum_type else ["STRING"])]
    compare_caget(servers, ["-d", dbr_type], names)


@pytest.mark.parametrize("options", [[], ["-#", 2], ["-d", "DBR_STRING"]])
def test_array_filters_match_soft_ioc(servers, options):
    filters = ["[0:4]", "[1:2:5]", "[-3:-2]", "VAL[3:]", '{"arr":{"s":1,"e":2}}', "[0:2000000000]"]
    compare_caget(servers, options, [*(f"TEXT.{text}" for text in filters), "WAVEFORM.[1:2]"])


def test_archiver_fields_match_soft_ioc(servers):
    compare_caget(servers, [], [f"FLOAT.{field}" for field in ("ADEL", "MDEL", "SCAN", "RTYP", "NAME")])
    output = compare_caget(servers, ["-S"], [f"{LONG_NAME}.NAME$", "FLOAT.DESC$", "STRING.$"])
    assert f" OURS:{LONG_NAME}\n" in output


def test_long_name_is_monitored_whole(servers):
    assert servers.monitor(f"OURS:{LONG_NAME}.NAME$", datatype=None) == [f"OURS:{LONG_NAME}"]


def test_client_connects_by_name_server(servers):
    name_server = f"127.0.0.1:{servers.network.ports['agent']}"
    environment = {**os.environ, "EPICS_CA_ADDR_LIST": "", "EPICS_CA_NAME_SERVERS": name_server}
    command = [find_epics_tool("caget"), "-t", "-w", "15", "OURS:FLOAT", "OURS:ENUM"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.stdout.split() == ["1.0625", "ON"], result.stderr


def search_names(port, names, source_host):
    """Search `port` for `names` from `source_host`. Return the UDP socket that gets the replies."""
    client = socket.socket(type=socket.SOCK_DGRAM)
    client.bind((source_host, 0))
    client.settimeout(15)
    searches = [ca.SearchRequest(name, index, ca.DEFAULT_PROTOCOL_VERSION) for index, name in enumerate(names)]
    client.sendto(b"".join(map(bytes, searches)), ("127.0.0.1", port))
    return client


def test_invalid_names_are_not_found(servers):
    names = ["FLOAT.XYZ", "FLOAT.$", "TEXT.[0:0:4]", "TEXT.[a]", "TEXT.[1:1:1:1]", "TEXT.{", 'TEXT.{"arr":1}', "TEXT"]
    with search_names(servers.network.ports["agent"], [f"OURS:{name}" for name in names], "127.0.0.1") as client:
        replies = ca.Broadcaster(ca.CLIENT).recv(*client.recvfrom(1024))
    assert [names[reply.cid] for reply in replies] == ["TEXT"]


def test_searches_from_ignored_hosts_get_no_reply(loopback_network):
    port = find_free_port()
    variables = {"EPICS_CAS_SERVER_PORT": str(port), "EPICS_CAS_IGNORE_ADDR_LIST": "127.0.0.2 127.0.0.3:5064"}
    with (
        open_server(loopback_network, os.environ | variables),
        search_names(port, ["OURS:FLOAT"], "127.0.0.2") as first_ignored_client,
        search_names(port, ["OURS:FLOAT"], "127.0.0.3") as second_ignored_client,
        search_names(port, ["OURS:FLOAT"], "127.0.0.1") as client,
    ):
        assert client.recv(1024)  # the server answers in order
        for ignored_client in (first_ignored_client, second_ignored_client):
            ignored_client.setblocking(False)
            with pytest.raises(BlockingIOError):
                ignored_client.recv(1024)


def test_beacons_follow_the_configured_period(loopback_network):
    with socket.socket(type=socket.SOCK_DGRAM) as repeater:
        repeater.bind(("127.0.0.1", 0))
        repeater.settimeout(10)  # less than the default period, which applies from the tenth beacon
        variables = {"SERVER_PORT": find_free_port(), "BEACON_PORT": repeater.getsockname()[1], "BEACON_PERIOD": 0.01}
        environment = os.environ | {f"EPICS_CAS_{name}": str(value) for name, value in variables.items()}
        with open_server(loopback_network, environment):
            beacons = [ca.Broadcaster(ca.CLIENT).recv(*repeater.recvfrom(1024))[0] for _ in range(15)]
    assert [beacon.beacon_id for beacon in beacons] == list(range(15))


def test_log_names_the_bound_pva_port_when_the_requested_one_is_taken(monkeypatch, caplog):
    pv_access = pytest.importorskip("beamtwin.ioc.pv_access", reason="needs the pva extra")

    async def connect_to_logged_port():
        async with pv_access.PVAccessServer("OURS:", []).open_server(None):
            port = int(re.search(r"on 127\.0\.0\.1, TCP port (\d+)", caplog.text)[1])
            with socket.create_connection(("127.0.0.1", port), timeout=15) as connection:
                return connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as other_server, caplog.at_level(logging.INFO, pv_access.log.name):
        monkeypatch.setenv("EPICS_PVAS_SERVER_PORT", str(other_server.getsockname()[1]))
        assert asyncio.run(connect_to_logged_port()) == b"\xca"  # the magic byte of PV Access
