"""Export of a model as one ONNX file."""

from __future__ import annotations

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from onnx import helper
from onnxscript import opset18 as op
from torch import Tensor
from torch.overrides import TorchFunctionMode

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.osutil.atomic_write import write_file
from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.model import Model

from .model_export import ExportWrapper, get_output_units, get_trace_inputs, wrap_export_errors

PRODUCER = "beamtwin"
OPSET = 18
INTERNAL_PREFIX = "network/"  # avoids collisions with variable names, which contain no slash
SERIES_THRESHOLD = 1e-3  # below this, a two-term Taylor series is accurate to 1e-13 and the closed forms are not


def check_replaceable(file: Path) -> None:
    """Raise `BeamtwinError` unless `file` is absent or is an ONNX file that beamtwin wrote."""
    try:
        is_replaceable = not file.exists() or (
            file.is_file() and onnx.load_model_from_string(file.read_bytes()).producer_name == PRODUCER
        )
    except DecodeError:
        is_replaceable = False
    if not is_replaceable:
        raise BeamtwinError(f"{file}: exists, and is not an ONNX file that beamtwin wrote; choose another name")


class Exporter:
    """A model converted to ONNX, with an onnxruntime session to verify it."""

    def __init__(self, model: Model) -> None:
        self._input_names = list(model.manifest.inputs)
        with wrap_export_errors(model, "ONNX"):
            self._serialized = _annotate_model(_convert_to_onnx(model), model.manifest).SerializeToString()
            onnx.checker.check_model(self._serialized)
            self._session = onnxruntime.InferenceSession(self._serialized, providers=["CPUExecutionProvider"])

    def predict(self, rows: FloatArray) -> FloatArray:
        """Return onnxruntime's means and sigmas [n, 2 * outputs] for `rows` [n, inputs]."""
        return np.column_stack(self._session.run(None, dict(zip(self._input_names, rows.T.copy(), strict=True))))

    def write(self, path: Path) -> None:
        """Write the ONNX file to `path` atomically."""
        check_replaceable(path)  # the path may have changed since the first check
        write_file(path, self._serialized)


class _Float64Constants(TorchFunctionMode):
    """A mode that turns Python floats into float64 tensors, which the exporter does not round to float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64:
            args = [torch.tensor(arg, dtype=torch.float64) if isinstance(arg, float) else arg for arg in args]
        return func(*args, **(kwargs or {}))


class _ColumnWrapper(ExportWrapper):
    def forward(self, columns: list[Tensor]) -> tuple[Tensor, ...]:  # type: ignore[override]
        with _Float64Constants():
            return super().forward(torch.stack(columns, dim=1)).unbind(1)


def _convert_to_onnx(model: Model) -> onnx.ModelProto:
    columns = [column.clone() for column in get_trace_inputs(model).T]
    aten = torch.ops.aten
    row_dimension = torch.export.Dim("rows")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # torch's internals emit warnings
        program = torch.onnx.export(
            _ColumnWrapper(model.network).eval(),
            (columns,),
            dynamic_shapes=([{0: row_dimension}] * len(columns),),
            opset_version=OPSET,
            custom_translation_table={
                aten.asinh.default: _emit_asinh,
                aten.sinh.default: _emit_sinh,
                aten.cosh.default: _emit_cosh,
                aten.hypot.default: _emit_hypot,
            },
            optimize=False,  # the optimizer rounds constants near 0 or 1 to exactly 0 or 1
            verbose=False,
        )
    assert program
    return program.model_proto


def _annotate_model(converted: onnx.ModelProto, manifest: Manifest) -> onnx.ModelProto:
    """Return `converted` with the variables' names, units and ranges, and without metadata that holds local paths."""
    inner_graph = onnx.compose.add_prefix_graph(converted.graph, INTERNAL_PREFIX)
    outputs = get_output_units(manifest)
    for item in (*inner_graph.node, *inner_graph.initializer):
        item.ClearField("metadata_props")
    links = [
        *zip(manifest.inputs, (value.name for value in inner_graph.input), strict=True),
        *zip((value.name for value in inner_graph.output), outputs, strict=True),
    ]
    identity_nodes = [helper.make_node("Identity", [source], [target]) for source, target in links]
    input_count = len(manifest.inputs)
    nodes = [*identity_nodes[:input_count], *inner_graph.node, *identity_nodes[input_count:]]
    used_names = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        manifest.name or PRODUCER,
        [_make_column_info(name, spec.units) for name, spec in manifest.inputs.items()],
        [_make_column_info(name, units) for name, units in outputs.items()],
        [tensor for tensor in inner_graph.initializer if tensor.name in used_names],
    )
    annotated = helper.make_model(
        graph,
        producer_name=PRODUCER,
        ir_version=converted.ir_version,
        opset_imports=converted.opset_import,
        functions=converted.functions,
    )
    variables = manifest.model_dump(mode="json", include={"inputs", "outputs"}, exclude_none=True)
    helper.set_model_props(
        annotated, {"version": manifest.version} | {key: json.dumps(specs) for key, specs in variables.items()}
    )
    return annotated


def _make_column_info(name: str, units: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, ["rows"], doc_string=units)


# onnxruntime implements these operators only up to float32, which cannot resolve 1 Hz in 476 MHz.


def _make_constant(number: float, x: Any) -> Any:
    constant: Any = op.Constant(value=helper.make_tensor("", onnx.TensorProto.DOUBLE, [], [number]))
    return op.CastLike(constant, x)


def _emit_odd_function(x: Any, cubic_coefficient: float, value_at_abs: Any) -> Any:
    """Emit an odd function: x + `cubic_coefficient` * x**3 near 0, and sign(x) * `value_at_abs` elsewhere."""
    series = op.Add(x, op.Mul(op.Mul(op.Mul(x, x), x), _make_constant(cubic_coefficient, x)))
    return op.Where(op.Less(op.Abs(x), _make_constant(SERIES_THRESHOLD, x)), series, op.Mul(op.Sign(x), value_at_abs))


def _emit_asinh(x: Any) -> Any:
    return _emit_odd_function(x, -1 / 6, op.Log(op.Add(op.Abs(x), _emit_hypot(x, _make_constant(1, x)))))


def _emit_sinh(x: Any) -> Any:
    difference = op.Sub(op.Exp(op.Abs(x)), op.Exp(op.Neg(op.Abs(x))))
    return _emit_odd_function(x, 1 / 6, op.Mul(difference, _make_constant(0.5, x)))


def _emit_cosh(x: Any) -> Any:
    return op.Mul(op.Add(op.Exp(x), op.Exp(op.Neg(x))), _make_constant(0.5, x))


def _emit_hypot(x: Any, y: Any) -> Any:
    return op.Sqrt(op.Add(op.Mul(x, x), op.Mul(y, y)))
