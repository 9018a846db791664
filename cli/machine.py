"""The `machine` command."""

import os
from typing import Annotated

import typer

from .arguments import ConfigArgument, ErrorsOption
from .service_logging import configure_service_logging


def run_virtual_machine(
    config: ConfigArgument,
    errors: ErrorsOption = None,
    detuned: Annotated[bool, typer.Option("--detuned", help="Start away from the inputs' defaults.")] = False,
    noise: Annotated[
        float, typer.Option(min=0, max=100, metavar="PERCENT", help="Noise on each diagnostic's reading.")
    ] = 0.5,
    lag: Annotated[float, typer.Option(min=0, max=3600, metavar="SECONDS", help="Each supply's time constant.")] = 0.0,
    hysteresis: Annotated[
        float,
        typer.Option(min=0, max=100, metavar="PERCENT", help="Loop width, relative to each input's range."),
    ] = 0.0,
    drift: Annotated[
        float,
        typer.Option(min=0, max=1e4, metavar="PERCENT", help="Drift per hour, relative to each input's range."),
    ] = 0.0,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="Overrides EPICS_CAS_SERVER_PORT.")
    ] = None,
) -> None:
    """Serve a virtual accelerator as an IOC, on 127.0.0.1 only."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.ioc.ca_addresses import parse_server_addresses
    from beamtwin.ioc.common import run_until_signal
    from beamtwin.ioc.loopback import build_loopback_environment
    from beamtwin.ioc.machine_ioc import MachineIOC
    from beamtwin.physics.virtual_machine import MachineImperfections, VirtualMachine

    virtual_machine = VirtualMachine(
        machine_config, MachineImperfections(errors, noise / 100, lag, hysteresis / 100, drift=drift / 100)
    )
    if detuned:
        virtual_machine.detune_knobs()
    port_override = {"EPICS_CAS_SERVER_PORT": str(port)} if port else {}
    addresses = parse_server_addresses({**os.environ, **build_loopback_environment(), **port_override})
    configure_service_logging()
    run_until_signal(MachineIOC(machine_config, virtual_machine).serve(addresses))
