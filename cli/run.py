"""The `run` command."""

import os

from .arguments import ConfigArgument, StateOption
from .service_logging import configure_service_logging


def run_agent(
    config: ConfigArgument,
    state: StateOption = None,
) -> None:
    """Run the agent and its IOC. Uses the EPICS_* environment variables."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config, state)

    from beamtwin.agent.startup import make_model_free_config, require_input_sources
    from beamtwin.ioc.ca_addresses import parse_server_addresses
    from beamtwin.storage.model_directory import check_model
    from beamtwin.storage.model_store import ModelStore

    require_input_sources(machine_config)
    if not ModelStore(machine_config).list_numbers():  # otherwise a promoted model may replace the config's
        if machine_config.has_model:
            check_model(machine_config)
        else:
            make_model_free_config(machine_config)
    addresses = parse_server_addresses(os.environ)

    from beamtwin.agent.model_reloader import load_initial_model
    from beamtwin.ioc.agent_ioc import serve_agent
    from beamtwin.ioc.common import run_until_signal

    configure_service_logging()
    run_until_signal(serve_agent(load_initial_model(machine_config), addresses))
