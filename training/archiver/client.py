"""HTTP client for an EPICS Archiver Appliance, with retries on transient errors."""

from __future__ import annotations

import logging
import math
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, ProtocolError

from beamtwin.config.errors import BeamtwinError
from beamtwin.training.readers.archiver_replies import decode_reply, parse_reply
from beamtwin.training.readers.series import NO_DATA_SENTINEL, SampleSeries, merge_series

logging.getLogger("urllib3").setLevel(logging.ERROR)  # it would log a warning for each retry

RETRIEVAL_PATH = "/retrieval/data/getData.json"
MAX_CONCURRENT_REQUESTS = 4
MAX_REDIRECTS = 3  # the appliances of a cluster redirect to each other
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


class UnknownPVError(BeamtwinError):
    """The archiver does not have the requested PV (HTTP 404)."""


@dataclass(frozen=True)
class FetchLimits:
    """Timeouts, retries and size limits of archiver requests."""

    timeout: float = 60.0  # s per read; a complete reply may take ten times as long
    retry_count: int = 3  # for each kind of failure: connection, read and HTTP status
    backoff_factor: float = 2.0  # s; the retry delays are 0, 2 and 4 times this
    target_chunk_bytes: int = 4 * 2**20
    max_reply_bytes: int = 64 * 2**20  # a larger reply is requested again in shorter chunks


ChunkFuture = Future[tuple[SampleSeries, int, int]]  # samples, end time in Unix s, reply size in bytes


class ArchiverClient:
    """A context manager that fetches PV samples in background threads."""

    def __init__(self, url: str, limits: FetchLimits) -> None:
        self.url, self._headers = _parse_url(url)
        self._limits = limits
        self._parse_lock = threading.Lock()  # parsed JSON takes up to ten times the memory of its text

    def __enter__(self) -> None:
        self._http = urllib3.PoolManager(maxsize=MAX_CONCURRENT_REQUESTS, headers=self._headers)
        self._executor = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)
        self._stopped = threading.Event()

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._executor.shutdown()
        self._http.clear()

    def submit_fetch(self, pv: str, start: int, end: int, after: float = -math.inf) -> ChunkFuture:
        """Request the samples of `pv` from `start` to `end` that are later than `after`, all in Unix s.

        The chunk ends before `end` if the reply would exceed `max_reply_bytes`.
        """
        return self._executor.submit(self._fetch_chunk, pv, start, end, after)

    def _fetch_chunk(self, pv: str, start: int, end: int, after: float) -> tuple[SampleSeries, int, int]:
        source = f"{self.url}: {pv}"
        retry = _make_retry_policy(self._limits, self._stopped)
        try:
            while not self._stopped.is_set():
                with self._send_request(pv, start, end, retry) as reply:
                    try:
                        if (body := self._read_body(reply)) is not None:
                            return self._parse_body(source, body, after), end, len(body)
                    except HTTPError as error:  # urllib3 does not apply `retry` to a streamed body
                        retry = retry.increment("GET", self.url, error=error)
                        retry.sleep()
                        continue
                if end - start <= 1:
                    raise BeamtwinError(f"{source}: 1 s of samples exceeds {self._limits.max_reply_bytes:,} bytes")
                end = start + math.ceil((end - start) / 16)
        except HTTPError as error:
            raise BeamtwinError(
                f"{source}: the request from {_format_iso_time(start)} failed after "
                f"{self._limits.retry_count} retries: {getattr(error, 'reason', error)}"
            ) from error
        raise CancelledError

    def _send_request(self, pv: str, start: int, end: int, retry: urllib3.Retry) -> urllib3.BaseHTTPResponse:
        """Return the successful reply to a request for `pv` from `start` to `end`, with its body unread."""
        fields = {"pv": pv.removeprefix("pva://"), "from": _format_iso_time(start), "to": _format_iso_time(end)}
        reply = self._http.request(
            "GET", self.url, fields=fields, timeout=self._limits.timeout, retries=retry, preload_content=False
        )
        if reply.status == 200:
            return reply
        reply.close()
        error_type = UnknownPVError if reply.status == 404 else BeamtwinError
        raise error_type(f"{self.url}: {pv}: the archiver returned {reply.status} {reply.reason}")

    def _read_body(self, reply: urllib3.BaseHTTPResponse) -> bytes | None:
        """Return the body of `reply`, or None if it exceeds `max_reply_bytes`."""
        blocks = []
        byte_count = 0
        max_seconds = 10 * self._limits.timeout
        deadline = time.monotonic() + max_seconds
        while not self._stopped.is_set() and (block := reply.read1(1 << 20)):
            blocks.append(block)
            byte_count += len(block)
            if byte_count > self._limits.max_reply_bytes:
                return None
            if time.monotonic() > deadline:
                raise ProtocolError(f"the reply took over {max_seconds:g} s")
        return b"".join(blocks)

    def _parse_body(self, source: str, body: bytes, after: float) -> SampleSeries:
        with self._parse_lock:
            try:
                reply = decode_reply(body)
            except BeamtwinError as error:  # without a Content-Length, this is the only sign of truncation
                raise ProtocolError(str(error)) from error
            pv_series = parse_reply(source, reply, after)
            del reply
        return merge_series(NO_DATA_SENTINEL[:0], *(series for _, series in pv_series))


def _make_retry_policy(limits: FetchLimits, stopped: threading.Event) -> urllib3.Retry:
    """Return the retry policy for `limits`. It raises `CancelledError` instead of retrying once `stopped` is set."""

    class CancellableRetry(urllib3.Retry):
        def sleep(self, response: object = None) -> None:
            if stopped.wait(self.get_backoff_time()):
                raise CancelledError

    return CancellableRetry(
        total=None,  # it would include the redirects
        connect=limits.retry_count,
        read=limits.retry_count,
        status=limits.retry_count,
        other=limits.retry_count,
        redirect=MAX_REDIRECTS,
        raise_on_redirect=False,
        status_forcelist=TRANSIENT_STATUS_CODES,
        backoff_factor=limits.backoff_factor,
    )


def _parse_url(url: str) -> tuple[str, dict[str, str]]:
    """Return the retrieval URL without credentials, and the request headers, which carry any credentials."""
    try:
        parts = urllib3.util.parse_url(url.strip().replace("pbraw://", "http://", 1))
    except LocationParseError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host:
        raise BeamtwinError("--archiver: expected a URL such as http://archiver.example.org:17668")
    path = (parts.path or "").partition("/retrieval")[0].rstrip("/") + RETRIEVAL_PATH
    headers = urllib3.make_headers(accept_encoding="gzip", basic_auth=parts.auth and unquote(parts.auth))
    return urllib3.util.Url(parts.scheme, None, parts.host, parts.port, path).url, headers


def _format_iso_time(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.000Z"
