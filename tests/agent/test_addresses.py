"""The CA server's listen and beacon addresses, as parsed from the environment. No socket is opened."""

import pytest

from beamtwin import BeamtwinError
from beamtwin.ioc import ca_addresses
from beamtwin.ioc.ca_addresses import ServerAddresses, parse_server_addresses
from beamtwin.ioc.ca_interfaces import (
    IFF_BROADCAST,
    IFF_LOOPBACK,
    IFF_POINTOPOINT,
    IFF_UP,
    NetworkInterface,
    list_network_interfaces,
)

INTERFACES = [
    NetworkInterface("127.0.0.1", "255.0.0.0", IFF_UP | IFF_LOOPBACK, "127.0.0.1"),
    NetworkInterface("192.0.2.5", "255.255.255.0", IFF_UP | IFF_BROADCAST, "192.0.2.255"),
    NetworkInterface("198.51.100.5", "255.255.255.128", IFF_UP | IFF_BROADCAST, "0.0.0.0"),
    NetworkInterface("198.51.100.200", "255.255.255.128", IFF_BROADCAST, "198.51.100.255"),  # down
    NetworkInterface("203.0.113.1", "255.255.255.255", IFF_UP | IFF_POINTOPOINT, "203.0.113.2"),
]


@pytest.fixture(autouse=True)
def replace_interfaces(monkeypatch):
    monkeypatch.setattr(ca_addresses, "list_network_interfaces", lambda: INTERFACES)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (("0.0.0.0",), 5064, (("192.0.2.255", 5065), ("198.51.100.127", 5065), ("203.0.113.2", 5065)))),
        (
            {"EPICS_CAS_INTF_ADDR_LIST": "192.0.2.5", "EPICS_CAS_BEACON_ADDR_LIST": "203.0.113.9:7000"},
            (("192.0.2.5",), 5064, (("203.0.113.9", 7000), ("192.0.2.255", 5065))),
        ),
        ({"EPICS_CAS_AUTO_BEACON_ADDR_LIST": "no", "EPICS_CA_SERVER_PORT": "6000"}, (("0.0.0.0",), 6000, ())),
        (
            {"EPICS_CA_AUTO_ADDR_LIST": "NO", "EPICS_CA_ADDR_LIST": "127.0.0.1:7000 127.0.0.1:7001"},
            (("0.0.0.0",), 5064, (("127.0.0.1", 5065),)),
        ),
        (
            {
                "EPICS_CAS_INTF_ADDR_LIST": "127.0.0.1",
                "EPICS_CAS_SERVER_PORT": "6001",
                "EPICS_CA_SERVER_PORT": "6000",
            },
            (("127.0.0.1",), 6001, (("127.0.0.1", 5065),)),
        ),
    ],
)
def test_addresses_follow_epics_base_environment_variables(environment, expected):
    assert parse_server_addresses(environment) == ServerAddresses(*expected)


def test_host_interfaces_include_loopback():
    (loopback,) = [interface for interface in list_network_interfaces() if interface.address == "127.0.0.1"]
    assert loopback.netmask == "255.0.0.0"
    assert loopback.flags & (IFF_UP | IFF_LOOPBACK | IFF_BROADCAST) == IFF_UP | IFF_LOOPBACK


def test_server_beacon_period_overrides_the_client_variable():
    assert parse_server_addresses({}).beacon_period == 15
    assert parse_server_addresses({"EPICS_CA_BEACON_PERIOD": "3"}).beacon_period == 3
    assert (
        parse_server_addresses({"EPICS_CA_BEACON_PERIOD": "3", "EPICS_CAS_BEACON_PERIOD": "0.5"}).beacon_period == 0.5
    )


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "often"])
def test_invalid_beacon_period_error_names_the_variable(text):
    with pytest.raises(BeamtwinError, match=f"EPICS_CAS_BEACON_PERIOD: '{text}'"):
        parse_server_addresses({"EPICS_CAS_BEACON_PERIOD": text})


def test_invalid_port_error_names_the_variable():
    with pytest.raises(BeamtwinError, match="EPICS_CAS_SERVER_PORT: '70000'"):
        parse_server_addresses({"EPICS_CAS_SERVER_PORT": "70000"})
