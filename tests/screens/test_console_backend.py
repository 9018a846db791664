"""The web console's layout, host checks and data downsampling, without a browser."""

import base64

import numpy as np
import pytest
import toy_machine

from beamtwin.config.builtin import list_builtin_machines
from beamtwin.config.load import load_config
from beamtwin.config.pvs import PVSpec, iter_agent_pvs
from beamtwin.screens.console.access import AccessPolicy, ConsoleMode
from beamtwin.screens.console.feed import MAX_HISTORY_VALUES, decimate_trend, encode_image
from beamtwin.screens.console.layout import ConsoleLayout


@pytest.mark.parametrize("name", list_builtin_machines())
def test_layout_references_only_served_pvs(name):
    config = load_config(name)
    served = {config.prefix + pv.name for pv in iter_agent_pvs(config, {})}
    assert {config.prefix + "HEARTBEAT"} < ConsoleLayout(config, is_demo=False).pv_specs.keys() <= served


@pytest.mark.parametrize(
    ("listen_address", "host", "is_allowed"),
    [
        ("127.0.0.1", "LOCALHOST:9000", True),
        ("127.0.0.1", "[::1]:8750", True),
        ("127.0.0.1", "twin.example.org", True),
        ("127.0.0.1", "127.0.0.1.example.org", False),
        ("127.0.0.1", "192.0.2.7", False),
        ("127.0.0.1", "[", False),
        ("192.0.2.7", "192.0.2.7:8750", True),
        ("192.0.2.7", "example.org", False),
    ],
)
def test_access_accepts_only_allowed_host_names(listen_address, host, is_allowed, monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda: "console.example.org")
    access = AccessPolicy(toy_machine.create_config(), ConsoleMode.VIEW, listen_address, ["twin.example.org"])
    assert (access.find_origin_error(host, f"http://{host}") is None) == is_allowed
    assert access.find_origin_error(host, "http://localhost:1")


@pytest.mark.parametrize(("column_count", "sample_count"), [(20, 600), (600, 75)])
def test_trend_history_is_downsampled_for_many_columns(column_count, sample_count):
    rows = decimate_trend([[timestamp] + [0.0] * column_count for timestamp in range(600)])
    assert (len(rows), rows[0][0] < 10, rows[-1][0]) == (sample_count, True, 599)
    assert np.size(rows) <= MAX_HISTORY_VALUES


def test_image_downsampling_preserves_single_pixel():
    image = np.zeros((1000, 300))
    image[999, 0] = 7
    encoded = encode_image(PVSpec("image", "array", "", shape=image.shape), image.ravel())
    levels = np.frombuffer(base64.b64decode(encoded["levels"]), np.uint8).reshape(encoded["shape"])
    assert (max(levels.shape), encoded["high"], levels[-1, 0], levels.sum()) == (125, 7, 255, 255)
