"""The PVs that supply each variable, and the conditions under which their readings are valid."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from beamtwin.config.columns import VariableLike
from beamtwin.config.schema import Config, Safety
from beamtwin.config.variables import Condition, Input, Measured, Output, Tolerance
from beamtwin.storage.manifest import ModelInput


@dataclass(frozen=True)
class ImportPlan:
    """The variables, permits, context PVs and settling time that define an import."""

    inputs: Mapping[str, Input]
    outputs: Mapping[str, Output]
    permits: Mapping[str, Condition] = field(default_factory=dict)
    context: tuple[str, ...] = ()
    settle_seconds: float = field(default_factory=lambda: Safety().settle)

    @property
    def variables(self) -> dict[str, Input | Output]:
        return {**self.inputs, **self.outputs}

    @property
    def measured(self) -> dict[str, Measured]:
        return {name: spec.measured for name, spec in self.outputs.items() if spec.measured}

    @property
    def global_conditions(self) -> list[tuple[str, Condition]]:
        """The (PV, condition) pairs that apply to every output."""
        return [
            *self.permits.items(),
            *(pair for spec in self.inputs.values() for pair in spec.valid_when.items()),
        ]

    @property
    def condition_pvs(self) -> list[str]:
        return [*dict(self.global_conditions), *(pv for name in self.measured for pv in self.outputs[name].valid_when)]

    @property
    def pvs(self) -> list[str]:
        variable_pvs = [pv for spec in self.inputs.values() for pv in spec.pvs]
        variable_pvs += [pv for spec in self.measured.values() for pv in spec.sources]
        return list(dict.fromkeys([*variable_pvs, *self.condition_pvs, *self.context]))

    def exclude_pvs(self, pvs: Collection[str]) -> ImportPlan:
        """Return a copy without the conditions, contexts, setpoints and readbacks that use any of `pvs`."""

        def filter_conditions(conditions: Mapping[str, Condition]) -> dict[str, Condition]:
            return {pv: condition for pv, condition in conditions.items() if pv not in pvs}

        inputs = {
            name: spec.model_copy(
                update={key: None for key in ("setpoint", "readback") if getattr(spec, key) in pvs}
                | {
                    "valid_when": filter_conditions(spec.valid_when),
                    "tolerance": spec.tolerance or _get_setpoint_tolerance(spec),
                }
            )
            for name, spec in self.inputs.items()
        }
        outputs = {
            name: spec.model_copy(update={"valid_when": filter_conditions(spec.valid_when)})
            for name, spec in self.outputs.items()
        }
        context = () if set(self.context) & set(pvs) else self.context  # a partial context would be a different one
        return ImportPlan(inputs, outputs, filter_conditions(self.permits), context, self.settle_seconds)


def _get_setpoint_tolerance(spec: Input) -> Tolerance | None:
    """Return the tolerance that a setpoint implies, which still applies if that setpoint is not archived."""
    return Tolerance(absolute=spec.get_tolerance(0)) if spec.setpoint else None


def build_plan_from_config(config: Config) -> ImportPlan:
    """Return the import plan for the variables and safety settings of `config`."""
    return ImportPlan(config.inputs, config.outputs, config.safety.permits, config.context, config.safety.settle)


def build_plan_from_model(
    model_inputs: Mapping[str, Input | ModelInput], model_outputs: Mapping[str, VariableLike]
) -> ImportPlan:
    """Return the import plan for a model's variables, which have PV names but no conditions."""
    inputs = {
        name: Input.model_construct(
            range=spec.range,
            column=spec.column,
            default=spec.default,
            readback=next(iter(spec.pvs), None),
            setpoint=next(iter(spec.pvs[1:]), None),
        )
        for name, spec in model_inputs.items()
    }
    outputs = {
        name: Output.model_construct(
            column=spec.column, measured=Measured.model_construct(pv=spec.pvs[0]) if spec.pvs else None
        )
        for name, spec in model_outputs.items()
    }
    return ImportPlan(inputs, outputs)
