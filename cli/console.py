"""The `console` command."""

from typing import Annotated

import typer

from .arguments import ConfigArgument
from .service_logging import configure_service_logging


def run_console(
    config: ConfigArgument,
    operate: Annotated[
        bool, typer.Option("--operate", help="Enable commands for clients that have the printed token.")
    ] = False,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The listen address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 selects a free port.")] = 8750,
    name: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="HOST", help="An additional allowed host name; repeatable."),
    ] = None,
) -> None:
    """Serve the web console. Uses the EPICS_CA_* environment variables."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.ioc.common import run_until_signal
    from beamtwin.screens.console.access import AccessPolicy, ConsoleMode
    from beamtwin.screens.console.server import serve_console

    access = AccessPolicy(machine_config, ConsoleMode.OPERATE if operate else ConsoleMode.VIEW, host, name or ())

    def print_address(address: str) -> None:
        print(f"The console is at {address}", flush=True)
        if operate:
            print(f"To operate, open {address}#token={access.token}", flush=True)

    configure_service_logging()
    run_until_signal(serve_console(machine_config, access, port, print_address))
