"""Prometheus metrics and their HTTP endpoint."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from beamtwin.config import schema
from beamtwin.config.pvs import ProposalState
from beamtwin.storage.journal_entry import EntryKind, JournalEntry

log = logging.getLogger(__name__)

LATENCY_BUCKETS_SECONDS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.05, 0.25, 1.0)
SEARCH_BUCKETS_SECONDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0)
UNDONE = "UNDONE"
OUTCOMES = (
    ProposalState.READY,
    ProposalState.NO_GAIN,
    ProposalState.APPLIED,
    ProposalState.REJECTED,
    ProposalState.EXPIRED,
    ProposalState.ABORTED,
    ProposalState.FAILED,
    UNDONE,
)


class _CallbackGauge(Collector):
    """A labelled gauge that is evaluated at scrape time, so that it adds no prediction latency."""

    def __init__(self, name: str, description: str, label: str, get_values: Callable[[], Mapping[str, float]]) -> None:
        self._name = name
        self._description = description
        self._label = label
        self._get_values = get_values

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauge with one sample per label value."""
        family = GaugeMetricFamily(f"beamtwin_{self._name}", self._description, labels=[self._label])
        for label, value in dict(self._get_values()).items():
            family.add_metric([label], float(value))
        yield family


class AgentMetrics:
    """The agent's Prometheus registry, histograms and counters."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.prediction_seconds = Histogram(
            "beamtwin_prediction_seconds",
            "Time from an input's arrival to publishing its prediction",
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.search_seconds = Histogram(
            "beamtwin_search_seconds", "One search", buckets=SEARCH_BUCKETS_SECONDS, registry=registry
        )
        self._refusal_counter = Counter("beamtwin_refusals", "Refused commands", registry=registry)
        self._proposal_counter = Counter("beamtwin_proposals", "Proposals by outcome", ["outcome"], registry=registry)
        for outcome in OUTCOMES:
            self._proposal_counter.labels(outcome)

    def register_gauge(
        self, name: str, description: str, label: str, get_values: Callable[[], Mapping[str, float]]
    ) -> None:
        """Register the gauge `beamtwin_<name>`. `get_values` returns its samples, keyed by the value of `label`."""
        self._registry.register(_CallbackGauge(name, description, label, get_values))

    def count_entry(self, entry: JournalEntry) -> None:
        """Increment the refusal or proposal counter that corresponds to the journal `entry`, if any."""
        if entry.kind == EntryKind.REFUSAL:
            self._refusal_counter.inc()
        elif entry.kind in (EntryKind.PROPOSAL, EntryKind.OUTCOME, EntryKind.NOTE):
            state = entry.details.get("state", ProposalState.READY)
            self._proposal_counter.labels(UNDONE if state == ProposalState.IDLE else state).inc()

    @contextmanager
    def serve_http(self, endpoint: schema.Metrics) -> Iterator[None]:
        """Serve the metrics at `endpoint` within the context. If the bind fails, log an error and continue."""
        try:
            server = self._start_server(endpoint)
        except OSError as error:
            log.error(
                "No metrics: %s:%d: %s. Choose another `metrics.port`.", endpoint.host, endpoint.port, error.strerror
            )
            yield
            return
        log.info("Metrics are at http://%s:%d/metrics", endpoint.host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()

    def _start_server(self, endpoint: schema.Metrics) -> WSGIServer:
        """Start the HTTP server at `endpoint`, or on a free port if the default port is in use."""
        try:
            return start_http_server(endpoint.port, endpoint.host, self._registry)[0]
        except OSError as error:
            if error.errno != errno.EADDRINUSE or "port" in endpoint.model_fields_set:
                raise
        log.warning("The default metrics port %d is in use; set `metrics.port` for a fixed one.", endpoint.port)
        return start_http_server(0, endpoint.host, self._registry)[0]
