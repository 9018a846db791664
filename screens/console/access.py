"""Access control for the console: host, origin and token checks. The IOC's access rules apply in addition."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from ipaddress import ip_address
from urllib.parse import urlsplit

from beamtwin.config.pvs import DemoFault, iter_agent_pvs
from beamtwin.config.schema import Config

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


class ConsoleMode(StrEnum):
    """Who may send commands: nobody (VIEW), holders of the token (OPERATE) or anyone (DEMO)."""

    VIEW = "view"
    OPERATE = "operate"
    DEMO = "demo"


class AccessPolicy:
    """The access rules of a console that listens on `host` and also accepts the host names in `extra_hosts`."""

    def __init__(
        self, config: Config, mode: ConsoleMode, host: str = "127.0.0.1", extra_hosts: Iterable[str] = ()
    ) -> None:
        self.mode = mode
        self.host = host
        self.token = secrets.token_urlsafe(24)
        self._is_public = host not in LOOPBACK_NAMES
        local_hosts = [host, socket.gethostname(), socket.getfqdn()] if self._is_public else []
        self._allowed_hosts = {name.lower() for name in (*LOOPBACK_NAMES, *local_hosts, *extra_hosts)}
        self._writers = {config.prefix + pv.name: pv.writers for pv in iter_agent_pvs(config, {})}
        self._writers |= dict.fromkeys(DemoFault if mode == ConsoleMode.DEMO else (), "anyone")

    @property
    def url_host(self) -> str:
        name = socket.gethostname() if self.host in ("0.0.0.0", "::", "") else self.host
        return f"[{name}]" if ":" in name else name

    def find_origin_error(self, host: str, origin: str | None) -> str | None:
        """Return the reason to reject a request with the headers `host` and `origin` as cross-site, or None."""
        with suppress(ValueError):
            if not self._is_allowed_host(urlsplit(f"//{host}").hostname or ""):
                return "This host name is not allowed; start the console with --name."
            if origin is None or urlsplit(origin).netloc.lower() == host.lower():
                return None
        return "This console rejects cross-origin requests."

    def _is_allowed_host(self, name: str) -> bool:
        """Return whether `name` is allowed. Unlisted names may be DNS rebinding; IP addresses cannot be."""
        with suppress(ValueError):
            return name in self._allowed_hosts or bool(self._is_public and ip_address(name))
        return False

    def can_operate(self, token: str) -> bool:
        """Return whether a client with `token` may send operator commands."""
        is_valid_token = secrets.compare_digest(token.encode(errors="replace"), self.token.encode())
        return self.mode == ConsoleMode.DEMO or (self.mode == ConsoleMode.OPERATE and is_valid_token)

    def find_put_error(self, pv: str, token: str) -> str | None:
        """Return the reason why a client with `token` may not put to `pv`, or None."""
        writers = self._writers.get(pv, "nobody")
        if writers == "nobody":
            return "The console does not write to that PV."
        if writers == "anyone" or self.can_operate(token):
            return None
        if self.mode == ConsoleMode.VIEW:
            return "This console is for viewing; start it with --operate to give commands."
        return "Commands need the token that the console printed when it started."
