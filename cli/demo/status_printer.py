"""The demo's status output in the terminal."""

from __future__ import annotations

import asyncio
import os
import shlex
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

import aioca

from beamtwin.agent.pv.ca_transport import install_libca_exception_handler
from beamtwin.config import pvs
from beamtwin.config.pvs import CommandName, ProposalState
from beamtwin.config.schema import Config

READ_PERIOD_SECONDS = 0.25
REPORT_PERIOD_SECONDS = 10.0  # between status lines, unless a state changes
MAX_PRINTED_OUTPUTS = 3


class StatusPrinter:
    """A Channel Access client that prints the agent's predictions, state and proposals."""

    def __init__(self, config: Config, console_url: str) -> None:
        self._config = config
        self._console_url = console_url
        measured = [name for name, spec in config.predicted_outputs.items() if spec.measured]
        ranked_outputs = dict.fromkeys([*config.objectives, *measured[-2:], *config.predicted_outputs])
        self._outputs = list(ranked_outputs)[:MAX_PRINTED_OUTPUTS]

    async def run(self) -> None:
        """Print the instructions, then print status lines until cancelled."""
        install_libca_exception_handler()
        names = [pvs.TRUST, pvs.PROPOSAL_STATE]
        for name in self._outputs:
            names += [pvs.get_prediction_pv(name), pvs.get_sigma_pv(pvs.get_prediction_pv(name))]
            if self._config.outputs[name].measured:
                names.append(pvs.get_measured_pv(name))
        full_names = [self._config.prefix + name for name in names]
        print(f"\nThe virtual {self._config.name} is running. Ctrl-C stops the demo.\n")
        print(f"  Open the console:  {self._console_url}\n", flush=True)
        if self._config.knobs and self._config.objectives:
            self._print_instructions()
        aioca.camonitor(self._config.prefix + pvs.PROPOSAL_ID, self._print_accept_command)
        states: list[Any] = []
        last_report_time = 0.0
        while True:
            await asyncio.sleep(READ_PERIOD_SECONDS)
            values = await aioca.caget(full_names, datatype=aioca.DBR_ENUM_STR, throw=False)
            is_due = values[:2] != states or time.monotonic() > last_report_time + REPORT_PERIOD_SECONDS
            if all(value.ok for value in values) and is_due:
                states = values[:2]
                last_report_time = time.monotonic()
                print(self._format_status(dict(zip(names, values, strict=True))), flush=True)

    def _print_instructions(self) -> None:
        print("It is detuned, and the agent proposes by itself. You can also use another terminal:\n")
        print(f"  To ask for a proposal:\n    {self._format_put_command(CommandName.PROPOSE, 1)}")
        if runs := self._config.safety.runs:
            print(f"  To ask for a run of many moves:\n    {self._format_put_command(CommandName.RUN, runs.max_moves)}")
        print(
            f"  To accept a proposal, put its ID:\n    {self._format_put_command(CommandName.ACCEPT, 1)}\n", flush=True
        )

    def _print_accept_command(self, proposal_id: int) -> None:
        if proposal_id:
            print(f"\n  To accept proposal {proposal_id}, open {self._console_url} or run:")
            print(f"    {self._format_put_command(CommandName.ACCEPT, proposal_id)}\n", flush=True)

    def _format_status(self, values: Mapping[str, Any]) -> str:
        fields = []
        for name in self._outputs:
            mean = values[pvs.get_prediction_pv(name)]
            sigma = values[pvs.get_sigma_pv(pvs.get_prediction_pv(name))]
            field = f"{name} predicted {mean:.4g} +-{sigma:.2g}"
            if pvs.get_measured_pv(name) in values:
                field += f" measured {values[pvs.get_measured_pv(name)]:.4g}"
            fields.append(f"{field} {self._config.outputs[name].units}".rstrip())
        state = values[pvs.PROPOSAL_STATE]
        return " | ".join([*fields, values[pvs.TRUST] + ("" if state == ProposalState.IDLE else f" {state}")])

    def _format_put_command(self, command_name: CommandName, value: int) -> str:
        """Return a shell command that puts `value` to `command_name`, with caput if installed, else with caproto."""
        caproto_put = [sys.executable, "-m", "caproto.commandline.put", "--no-repeater"]
        put = ["caput"] if shutil.which("caput") else caproto_put
        addresses = shlex.quote(os.environ["EPICS_CA_ADDR_LIST"])
        command = shlex.join([*put, self._config.prefix + command_name, str(value)])
        return f"EPICS_CA_AUTO_ADDR_LIST=NO EPICS_CA_ADDR_LIST={addresses} {command}"
