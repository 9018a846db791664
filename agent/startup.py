"""Preconditions for starting an agent, shared with the `check` command."""

from __future__ import annotations

import socket

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config

from .control.commands import OperatorAllowlist


def require_input_sources(config: Config) -> None:
    """Raise `BeamtwinError` if an input of `config` has neither a PV nor a default."""
    for name, spec in config.inputs.items():
        if not spec.pvs and spec.default is None:
            raise BeamtwinError(f"{config.file}: inputs.{name}: has no value; add `setpoint`, `readback` or `default`")
    for name, array in config.array_inputs.items():
        if not array.readback:
            raise BeamtwinError(f"{config.file}: inputs.{name}: has no value; add `readback`")


def make_model_free_config(config: Config) -> Config:
    """Return `config` restricted to its measured outputs, or raise `BeamtwinError` if it requires a model."""
    if config.array_inputs or not config.calibrated_outputs:
        requirement = (
            "array inputs require a model"
            if config.array_inputs
            else "to run without a model, an output needs `measured`"
        )
        raise BeamtwinError(
            f"{config.file}: {config.model}: no model found, and {requirement}; make one with `beamtwin train`"
        )
    for name in (*config.objectives, *config.constraints):
        if not config.outputs[name].measured:
            raise BeamtwinError(f"{config.file}: outputs.{name}: no model predicts it; add `measured`, or train one")
    measured_outputs = {name: spec for name, spec in config.outputs.items() if spec.measured}
    return config.model_copy(update={"outputs": measured_outputs, "array_outputs": {}})


def resolve_operators(config: Config) -> OperatorAllowlist:
    """Resolve the host names in `config.safety.operators` and return the allowlist of users and IP addresses."""
    user_addresses = []
    for index, operator in enumerate(config.safety.operators):
        try:
            addresses = socket.getaddrinfo(operator.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise BeamtwinError(
                f"{config.file}: safety.operators.{index}.host: '{operator.host}' has no address ({error}); "
                "give an IP address, or one host's name"
            ) from error
        user_addresses += [(operator.user, str(address[0])) for *_, address in addresses]
    return OperatorAllowlist(user_addresses)
