"""The JSON description of a machine for the console's page, which takes all PV names from it."""

from __future__ import annotations

from typing import Any

from beamtwin.config import pvs
from beamtwin.config.pvs import CommandName, DemoFault, PVSpec
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input, Output

COMMON_PVS = {
    "heartbeat": pvs.HEARTBEAT,
    "trust": pvs.TRUST,
    "model": pvs.MODEL,
    "message": pvs.MESSAGE,
    "history": pvs.HISTORY,
    "config": pvs.CONFIG,
    "permitted": pvs.PERMITTED,
    "id": pvs.PROPOSAL_ID,
    "state": pvs.PROPOSAL_STATE,
    "kind": pvs.PROPOSAL_KIND,
    "moves": pvs.PROPOSAL_MOVES,
    "done": pvs.PROPOSAL_DONE,
    "option": pvs.PROPOSAL_OPTION,
    "undoId": pvs.UNDO_ID,
    "whatifMessage": pvs.WHATIF_MESSAGE,
    "calMessage": pvs.CAL_MESSAGE,
    "visits": pvs.CAL_VISITS,
} | {command.name.lower(): command for command in CommandName}


class ConsoleLayout:
    """The layout `document` for the page, the `pv_specs` of every PV that it names, and the `trend_pvs` in order."""

    def __init__(self, config: Config, is_demo: bool) -> None:
        self._config = config
        self._agent_pvs = {pv.name: pv for pv in pvs.iter_agent_pvs(config, {})}
        self.pv_specs: dict[str, PVSpec] = {}
        self.trend_pvs: list[str] = []
        demo_faults = {fault.name.lower(): fault for fault in DemoFault if is_demo and config.knobs}
        self.document = {
            "name": config.name,
            "digest": pvs.compute_config_digest(config),
            "advisory": not config.safety.operators,
            "mostMoves": config.safety.runs.max_moves if config.safety.runs else None,
            "hasPermits": bool(config.safety.permits),
            "pvs": self._register_pvs(COMMON_PVS),
            "mishaps": demo_faults,
            "inputs": [self._describe_input(name, spec) for name, spec in config.inputs.items()],
            "outputs": [self._describe_output(name, spec) for name, spec in config.outputs.items()],
            "arrays": [
                {"name": name, "units": spec.units, "axes": [axis.model_dump() for axis in spec.axes]}
                | {"dimensions": len(spec.shape), "size": spec.size}
                | self._register_pvs({"pv": pvs.get_prediction_pv(name)})
                for name, spec in config.array_outputs.items()
            ],
        }
        self.pv_specs |= {fault: PVSpec(fault, "integer", "") for fault in demo_faults.values()}

    def is_whatif(self, pv: str) -> bool:
        """Return whether the full name `pv` is a what-if input."""
        return any(pv == self._config.prefix + pvs.get_whatif_pv(name) for name in self._config.inputs)

    def _register_pvs(self, names: dict[str, str]) -> dict[str, str]:
        """Add those PVs of `names` that the agent serves to `pv_specs`, and return their full names by JSON key."""
        served_pvs = {key: self._agent_pvs[name] for key, name in names.items() if name in self._agent_pvs}
        self.pv_specs |= {self._config.prefix + pv.name: pv for pv in served_pvs.values()}
        return {key: self._config.prefix + pv.name for key, pv in served_pvs.items()}

    def _describe_input(self, name: str, spec: Input) -> dict[str, Any]:
        low, high = pvs.get_travel_bound_pvs(name)
        pv_names = {
            "present": pvs.get_input_pv(name),
            "whatif": pvs.get_whatif_pv(name),
            "proposed": pvs.get_proposed_pv(name),
            "share": pvs.get_contribution_pv(name),
            "result": pvs.get_result_pv(name),
            "low": low,
            "high": high,
            "lock": pvs.get_override_pv(CommandName.LOCK, name),
            **_pair_with_sigma("gain", pvs.get_gain_pv(name)),
            **_pair_with_sigma("offset", pvs.get_offset_pv(name)),
        }
        return {
            **spec.model_dump(include={"units", "description", "range"}),
            "name": name,
            "decimals": max(self._agent_pvs[pvs.get_input_pv(name)].precision - 1, 0),
            **self._register_pvs(pv_names),
        }

    def _describe_output(self, name: str, spec: Output) -> dict[str, Any]:
        objective = self._config.objectives.get(name)
        pv_names = self._register_pvs(
            {
                **_pair_with_sigma("predicted", pvs.get_prediction_pv(name)),
                **_pair_with_sigma("whatif", pvs.get_whatif_prediction_pv(name)),
                **_pair_with_sigma("expected", pvs.get_proposal_prediction_pv(name)),
                "measured": pvs.get_measured_pv(name),
                "options": pvs.get_options_pv(name),
                **dict(zip(("gain", "gainLow", "gainHigh"), pvs.get_improvement_pvs(name), strict=True)),
            }
        )
        trend_columns = {}
        for key in ("predicted", "predictedSigma", "measured"):
            if key in pv_names:
                self.trend_pvs.append(pv_names[key])
                trend_columns[key] = len(self.trend_pvs)  # column 0 is the time
        return {
            **spec.model_dump(include={"units", "description", "position"}),
            "name": name,
            "goal": objective.goal if objective else None,
            "bounded": name in self._config.constraints,
            "trend": trend_columns,
            **pv_names,
        }


def _pair_with_sigma(key: str, pv: str) -> dict[str, str]:
    """Return `pv` under the JSON key `key`, and its sigma PV under that key with the suffix "Sigma"."""
    return {key: pv, f"{key}Sigma": pvs.get_sigma_pv(pv)}
