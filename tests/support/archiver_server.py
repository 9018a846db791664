"""A fake EPICS Archiver Appliance: an HTTP server on loopback, with failure injection."""

import json
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


def create_sample(timestamp, value, severity=0, **extra_fields):
    """Return one sample in the archiver's JSON form. `timestamp` is in Unix seconds, and is rounded to 1 ms."""
    secs, nanos = divmod(round(timestamp * 1e3) * 10**6, 10**9)
    return {"secs": secs, "nanos": nanos, "val": value, "severity": severity, "status": 0, **extra_fields}


def encode_reply(pv, samples):
    """Return the JSON response body that holds `samples` of `pv`."""
    return json.dumps([{"meta": {"name": pv}, "data": samples}] if samples else []).encode()


def create_responder(samples_by_pv):
    """Return a `get_body` function for `ArchiverServer` that serves `samples_by_pv`.

    As in the real archiver, the last sample at or before `start` comes first, however old it is.
    """

    def get_body(pv, start, end):
        if pv not in samples_by_pv:
            return None
        timestamped = [(archived["secs"] + archived["nanos"] / 1e9, archived) for archived in samples_by_pv[pv]]
        preceding = [archived for timestamp, archived in timestamped if timestamp <= start][-1:]
        return encode_reply(
            pv, preceding + [archived for timestamp, archived in timestamped if start < timestamp <= end]
        )

    return get_body


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        server = self.server
        query = {key: value for key, (value,) in parse_qs(url.query).items()}
        interval = [datetime.fromisoformat(query[key]).timestamp() for key in ("from", "to")]
        server.requests.append((query["pv"], *interval))
        failure = next(server.failures.get(query["pv"], iter(())), None)
        body = server.get_body(query["pv"], *interval) if url.path == "/retrieval/data/getData.json" else None
        if failure == "hang":
            server.shutdown_event.wait(60)
            self.close_connection = True
            return
        self.send_response(failure if isinstance(failure, int) else 404 if body is None else 200)
        body = b"<html>" if isinstance(failure, int) or body is None else body
        if failure != "cut, with no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.close_connection = str(failure).startswith("cut")
        self.wfile.write(body[: len(body) // 2] if self.close_connection else body)

    def log_message(self, *_):
        pass


class ArchiverServer(ThreadingHTTPServer):
    """An archiver on a free loopback port, which serves inside a `with` block.

    `get_body(pv, start, end)` returns a response body, or None for a 404. `failures` maps a PV to the failures to
    inject into its next requests: an HTTP status, "hang", "cut" or "cut, with no length".
    """

    def __init__(self, get_body, failures=None):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.get_body = get_body
        self.requests = []
        self.shutdown_event = threading.Event()
        self.failures = {pv: iter(pv_failures) for pv, pv_failures in (failures or {}).items()}
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore the error, since a client may disconnect at any time."""
