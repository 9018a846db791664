"""The port of the metrics endpoint."""

import logging
import re
import socket

from beamtwin.agent.metrics import AgentMetrics
from beamtwin.config.schema import Metrics


def test_two_agents_with_default_port_both_serve_metrics(caplog):
    caplog.set_level(logging.INFO)
    with AgentMetrics().serve_http(Metrics()), AgentMetrics().serve_http(Metrics()):
        ports = set(re.findall(r"Metrics are at http://127\.0\.0\.1:(\d+)/metrics", caplog.text))
        assert len(ports) == 2
        for port in ports:
            socket.create_connection(("127.0.0.1", int(port))).close()


def test_configured_port_in_use_is_reported_and_not_replaced(caplog):
    caplog.set_level(logging.INFO)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with AgentMetrics().serve_http(Metrics(port=port)):
            (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert f"{port}: Address already in use. Choose another `metrics.port`" in record.message
