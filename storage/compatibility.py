"""Check that a model is compatible with a config."""

from typing import NoReturn

from beamtwin.config.errors import BeamtwinError, format_suggestion
from beamtwin.config.schema import Config

from .manifest import Manifest


def check_compatibility(config: Config, manifest: Manifest) -> None:
    """Raise `BeamtwinError` unless the variables, units, shapes and ranges of `config` match `manifest`."""

    def raise_mismatch(key: str, message: str) -> NoReturn:
        raise BeamtwinError(f"{config.file}: {key}: {message}, or `beamtwin train` a model for this config")

    for section, specs, model_variables in (
        ("inputs", config.inputs, manifest.inputs),
        ("outputs", config.predicted_outputs, manifest.outputs),
        ("inputs", config.array_inputs, manifest.array_inputs),
        ("outputs", config.array_outputs, manifest.array_outputs),
    ):
        for name, spec in specs.items():
            key = f"{section}.{name}"
            if name not in model_variables:
                raise_mismatch(
                    key, f"not among the model's {section} ({format_suggestion(name, model_variables)}); rename it"
                )
            units = model_variables[name].units
            column = model_variables[name].column
            if spec.units and units and spec.units != units:
                raise_mismatch(f"{key}.units", f"the model is in {units}, not {spec.units}; change the units")
            if spec.column and column and spec.column.name == column.name and spec.column != column:
                conversion = f"scale {column.scale:g} and offset {column.offset:g}"
                raise_mismatch(f"{key}.column", f"the model was trained with {conversion}; restore them")
    for name in (*manifest.inputs, *manifest.array_inputs):
        if name not in config.all_inputs:
            raise_mismatch("inputs", f"the model also needs '{name}'; add it")
    for name, array in config.arrays.items():
        key = f"{'inputs' if name in config.array_inputs else 'outputs'}.{name}"
        model_array = (manifest.array_inputs | manifest.array_outputs)[name]
        if array.shape != model_array.shape:
            raise_mismatch(f"{key}.shape", f"the model's shape is {list(model_array.shape)}; change the shape")
        if array.axes and model_array.axes and array.axes != model_array.axes:
            axes = ", ".join(f"{axis.name} {list(axis.range)} {axis.units}".rstrip() for axis in model_array.axes)
            raise_mismatch(f"{key}.axes", f"the model's axes are {axes}; change the axes")
        if name in config.array_inputs and config.array_inputs[name].normalized != model_array.normalized:
            raise_mismatch(f"{key}.normalize", f"the model's value is {str(model_array.normalized).lower()}; change it")
    for name, model_input in manifest.inputs.items():
        low, high = model_input.range
        range_message = f"outside the model's trained range [{low:g}, {high:g}]"
        input_spec = config.inputs[name]
        if input_spec.tune and not (low <= input_spec.tune.limits[0] and input_spec.tune.limits[1] <= high):
            raise_mismatch(f"inputs.{name}.tune.limits", f"{range_message}; narrow the limits")
        if not (low <= input_spec.range[0] and input_spec.range[1] <= high):
            raise_mismatch(f"inputs.{name}.range", f"extends {range_message}; narrow the range")
        for key, sign in (("at_least", 1), ("at_most", -1)):
            model_bound = getattr(model_input, key)
            config_bound = getattr(input_spec, key)
            if model_bound and not (
                config_bound
                and config_bound.input == model_bound.input
                and sign * (config_bound.offset - model_bound.offset) >= 0
            ):
                raise_mismatch(f"inputs.{name}", f"the model was trained with `{key}: {model_bound}`; add that")
