"""Export of a model as a lume-torch 3.0 directory: `model.yaml` and a pickled graph of torch operators.

The pickle is named after its hash, so replacing `model.yaml` switches the whole model atomically.
"""

from __future__ import annotations

import hashlib
import io
import logging
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.fx import GraphModule, symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.ranges import compute_initial_values
from beamtwin.osutil.atomic_write import write_directory
from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.model import Model

from .model_export import EXPORT_TOLERANCE, ExportWrapper, get_output_units, get_trace_inputs, wrap_export_errors

log = logging.getLogger(__name__)

CONFIG_FILE = "model.yaml"
GRAPH_FILE_GLOB = f"network-{'[0-9a-f]' * 12}.pt"
CONFIG_HEADER = b"# Written by beamtwin export\n"


def check_replaceable(directory: Path) -> None:
    """Raise `BeamtwinError` unless `directory` is absent, empty or a previous export."""
    config_path = directory / CONFIG_FILE
    is_previous_export = config_path.is_file() and config_path.read_bytes().startswith(CONFIG_HEADER)
    if directory.exists() and not is_previous_export and (not directory.is_dir() or any(directory.iterdir())):
        raise BeamtwinError(f"{directory}: exists, and is not a directory that beamtwin exported; choose another name")


class Exporter:
    """A model traced to a float64 `torch.fx` graph for lume-torch."""

    def __init__(self, model: Model) -> None:
        self._manifest = model.manifest
        with wrap_export_errors(model, "lume-torch"):
            self._graph = symbolic_trace(_BatchFlattener(_trace_in_float64(model)))
            for node in self._graph.graph.nodes:
                node.type = None  # string annotations cannot be pickled
            self._graph.recompile()
        for name, spec in model.manifest.inputs.items():
            low, high = spec.range
            if torch.finfo(torch.float32).eps * max(-low, high) > EXPORT_TOLERANCE * (high - low):
                log.warning("%s: pass lume-torch a float64 tensor; it rounds a Python float to float32", name)

    def predict(self, rows: FloatArray) -> FloatArray:
        """Return the graph's means and sigmas [n, 2 * outputs] for `rows` [n, inputs]."""
        with torch.inference_mode():
            predicted: FloatArray = self._graph(torch.from_numpy(rows)).numpy()
        return predicted

    def write(self, path: Path) -> None:
        """Write the export to the directory `path` atomically, and delete the graphs of previous exports."""
        buffer = io.BytesIO()
        torch.save(self._graph, buffer)
        graph = buffer.getvalue()
        graph_name = f"network-{hashlib.sha256(graph).hexdigest()[:12]}.pt"
        config = _build_lume_config(self._manifest, graph_name)
        config_text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None)
        check_replaceable(path)  # the path may have changed since the first check
        write_directory(path, {graph_name: graph, CONFIG_FILE: CONFIG_HEADER + config_text.encode()})
        for graph_file in path.glob(GRAPH_FILE_GLOB):
            if graph_file.name != graph_name:
                graph_file.unlink()


def _trace_in_float64(model: Model) -> GraphModule:
    """Trace `model` without casts to float32, because lume-torch converts all weights to one precision."""
    wrapper = ExportWrapper(deepcopy(model.network))
    trace = make_fx(lambda rows: wrapper(rows), tracing_mode="symbolic", _allow_non_fake_inputs=True)
    traced: GraphModule = trace(get_trace_inputs(model))
    for node in traced.graph.nodes:
        if node.kwargs.get("dtype") == torch.float32:
            node.update_kwarg("dtype", torch.float64)
    traced.recompile()
    return traced.double()


class _BatchFlattener(torch.nn.Module):
    """A wrapper that accepts any number of leading batch dimensions, as lume-torch and BoTorch require."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__()
        self.graph_of_rows = graph

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.graph_of_rows(inputs.reshape(-1, inputs.shape[-1]))
        return outputs.reshape(inputs.shape[:-1] + outputs.shape[-1:])


def _build_lume_config(manifest: Manifest, graph_file: str) -> dict[str, Any]:
    def describe_variable(units: str) -> dict[str, Any]:
        return {"variable_class": "TorchScalarVariable"} | ({"unit": units} if units else {})

    defaults = compute_initial_values(manifest.inputs)  # lume-torch requires a default for every input
    return {
        "model_class": "TorchModel",
        "model": graph_file,
        "precision": "double",
        "input_variables": {
            name: describe_variable(spec.units) | {"default_value": defaults[name], "value_range": list(spec.range)}
            for name, spec in manifest.inputs.items()
        },
        "output_variables": {name: describe_variable(units) for name, units in get_output_units(manifest).items()},
    }
