"""Generation of a commented config template from data files."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError, format_suggestion
from beamtwin.config.section import NAME_PATTERN
from beamtwin.training.readers.optimizer_logs import OptimizerLog
from beamtwin.training.readers.stacked_table import StackedTable
from beamtwin.training.readers.vocs import Vocs

from .cleaning import find_failure_sentinels

log = logging.getLogger(__name__)

PV_NAME_PATTERN = r"[!-~]+:[!-.0-~][!-~]*"
READBACK_PATTERN = r"(?i)(RBV?|RD|ACT|MON|[-:_]I)$"
MAX_NAME_LENGTH = 34  # leaves room for the PV prefix and the longest PV suffix

HEADER_TEMPLATE = """\
# A starter config. It trains as it is:
#   beamtwin train THIS_FILE --data DATA --out model
# To follow a machine, fill in the PVs below, then run `beamtwin check THIS_FILE`.
name: {name}
prefix: "TWIN:"  # of the PVs that the agent serves
# model: model  # the default. Without one the agent learns from observations alone
state: state  # the journal and the observations; paths are relative to this file
device: auto  # CUDA when there is a GPU, else the CPU

# Every value is in the PV's own units. Where the data's units differ, write
# `column: {{name: ..., scale: ..., offset: ...}}` (value = scale * column + offset), and convert `range`.
inputs:
"""

INPUT_TEMPLATE = """\
  {name}:
    column: {column}
    range: [{low}, {high}]  # where the model is trained
    # units: A
    # setpoint: {setpoint}
    # readback: {readback}  # optional; predictions follow it
    # default: {median:.6g}  # in place of a PV
    # tune: {{limits: [{low}, {high}], max_step: {step:.2g}, ramp_rate: {rate:.2g}}}  # lets proposals move it
"""

OUTPUT_TEMPLATE = """\
  {name}:
    column: {column}
    # units: mm
    # measured: {measured}  # optional
"""

ARRAY_TEMPLATE = """\
  {name}:
    column: {column}
    shape: {shape}
"""

ARRAY_INPUT_TEMPLATE = """\
    # readback: {array}
    # normalize: false  # true, as for any image, where only its form counts and not its brightness
"""

OBJECTIVES_TEMPLATE = "# objectives: {{{first}: minimize}}  # or maximize, or {{target: VALUE}}\n"
CONSTRAINTS_TEMPLATE = "# constraints: {{{last}: {{max: {bound:.3g}}}}}  # min, max or both\n"

FOOTER = """
# With no operators the agent only advises: it never writes to the machine.
# safety:
#   operators: [{user: opr, host: 127.0.0.1}]
#   permits: {"MPS:BEAM_OK": 1}
"""


def render_config_template(
    name: str, tables: Sequence[TableColumns], inputs: Sequence[str], outputs: Sequence[str]
) -> str:
    """Return the YAML text of a config called `name` for the columns `inputs` and `outputs` of `tables`.

    If `inputs` or `outputs` is empty, it is taken from the VOCS of the optimizer logs among `tables`.
    """
    table = (
        tables[0]
        if len(tables) == 1
        else StackedTable(tables[0].source, {source_table.source: source_table for source_table in tables})
    )
    vocs = Vocs()
    for source_table in tables:
        if isinstance(source_table, OptimizerLog):
            source_table.merge_vocs_into(vocs)
    inputs = inputs or [column_name for column_name in vocs.ranges if column_name not in outputs]
    outputs = outputs or [
        column_name
        for column_name in vocs.outputs
        if column_name not in inputs and _is_output(table, vocs, column_name)
    ]
    for option, names in (("--inputs", inputs), ("--outputs", outputs)):
        if not names:
            raise BeamtwinError(f"{option}: required for {table.source}; choose from: {', '.join(table.headers)}")
    headers = [_require_header(table, column_name) for column_name in (*inputs, *outputs)]
    if duplicates := [header for header in headers if headers.count(header) > 1]:
        raise BeamtwinError(f"the column '{duplicates[0]}' is listed twice; name it once, as an input or an output")
    keys = dict(zip(headers, map(_format_yaml_key, _derive_variable_names(headers)), strict=True))
    text = HEADER_TEMPLATE.format(name=_quote_yaml(name))
    medians: dict[str, float] = {}  # of the scalar outputs
    for index, (header, key) in enumerate(keys.items()):
        if index == len(inputs):
            text += "\noutputs:\n"
        fields = {"name": key, "column": _quote_yaml(header), **_suggest_pv_names(header, key)}
        if header in tables[0].arrays and math.prod(shape := list(tables[0].arrays[header].shape[1:])) > 1:
            template = ARRAY_TEMPLATE + ARRAY_INPUT_TEMPLATE if index < len(inputs) else ARRAY_TEMPLATE
            text += template.format(**fields, shape=shape)
        elif index < len(inputs):
            text += INPUT_TEMPLATE.format(**fields, **_compute_range_fields(table, header, vocs.ranges.get(header, [])))
        else:
            text += OUTPUT_TEMPLATE.format(**fields)
            medians[header] = np.median(_read_valid_values(table, header))
    return f"{text}\n{_render_goals(vocs, keys, medians)}{FOOTER}"


def _is_output(table: TableColumns, vocs: Vocs, name: str) -> bool:
    """Return whether `name` is an objective, a constraint or a numeric observable (not a file name or waveform)."""
    try:
        return (
            name in vocs.objectives
            or name in vocs.constraints
            or bool(len(_read_valid_values(table, _require_header(table, name))))
        )
    except BeamtwinError as error:
        log.warning("skipped the observable %s: %s", name, error)
        return False


def _read_valid_values(table: TableColumns, header: str) -> FloatArray:
    values = table.read_numbers(header)
    if not len(values := values[np.isfinite(values) & ~find_failure_sentinels(values)]):
        raise BeamtwinError(f"{table.source}: the column '{header}' is empty; omit it")
    return values


def _compute_range_fields(table: TableColumns, header: str, declared_range: list[float]) -> dict[str, Any]:
    """Return the range fields of `INPUT_TEMPLATE`. A bound of `declared_range` is exact unless the data exceeds it."""
    values = _read_valid_values(table, header)
    all_values = np.r_[values, declared_range]
    if not (span := np.ptp(all_values)):
        raise BeamtwinError(f"{table.source}: '{header}' is {values[0]:g} in every row; omit it from --inputs")
    bounds = zip((all_values.min(), all_values.max()), _round_range_outward(all_values), strict=True)
    low, high = (repr(float(bound)) if bound in declared_range else rounded for bound, rounded in bounds)
    return {"low": low, "high": high, "median": np.median(values), "step": span / 10, "rate": span / 50}


def _suggest_pv_names(header: str, key: str) -> dict[str, str]:
    stem = "MY:" + key.strip('"').upper()
    pvs = {
        "setpoint": f"{stem}:SP",
        "readback": f"{stem}:RB",
        "measured": f"{stem}:MEAS",
        "array": f"{stem}:ARRAY",
    }
    if re.fullmatch(PV_NAME_PATTERN, header):
        role = "readback" if re.search(READBACK_PATTERN, header) else "setpoint"
        pvs |= dict.fromkeys((role, "measured", "array"), _quote_yaml(header))
    return pvs


def _render_goals(vocs: Vocs, keys: dict[str, str], medians: dict[str, float]) -> str:
    """Return the YAML for the objectives and constraints of `vocs`, or commented examples where it has none."""
    objectives = [f"  {keys[name]}: {goal}\n" for name, goal in vocs.objectives.items() if name in medians]
    constraints = [
        f"  {keys[name]}: {{{', '.join(f'{bound_name}: {value!r}' for bound_name, value in bounds.items())}}}\n"
        for name, bounds in vocs.constraints.items()
        if name in medians
    ]
    for name in {*vocs.objectives, *vocs.constraints} - medians.keys():
        log.warning("skipped the optimiser's objective or constraint on %s, which is not among the outputs", name)
    names = [keys[header] for header in medians] or ["OUTPUT"]
    text = "".join(["objectives:\n", *objectives]) if objectives else OBJECTIVES_TEMPLATE.format(first=names[0])
    if constraints:
        return "".join([text, "constraints:\n", *constraints])
    bound = list(medians.values())[-1] if medians else 1
    return text + CONSTRAINTS_TEMPLATE.format(last=names[-1], bound=bound)


def _require_header(table: TableColumns, column_name: str) -> str:
    if (header := table.find_header(column_name)) is None:
        raise BeamtwinError(
            f"{table.source}: no column '{column_name}'; {format_suggestion(column_name, table.headers)}"
        )
    return str(header)


def _derive_variable_names(headers: Sequence[str]) -> list[str]:
    """Return a unique variable name for each of `headers`, changed only as far as PV naming requires."""
    names: list[str] = []
    for header in headers:
        name = "_".join(re.findall(NAME_PATTERN, header))[:MAX_NAME_LENGTH] or "column"
        reserved_names = {f"{other}{suffix}".upper() for other in names for suffix in ("", "_sigma")}
        while name.upper() in reserved_names or f"{name}_sigma".upper() in reserved_names:
            name = f"{name}_"
        names.append(name)
    return names


def _round_range_outward(values: FloatArray) -> tuple[str, str]:
    unit = Decimal(1).scaleb(math.floor(math.log10(np.ptp(values))) - 2)
    low = (Decimal(str(values.min())) / unit).to_integral_value(ROUND_FLOOR) * unit
    high = (Decimal(str(values.max())) / unit).to_integral_value(ROUND_CEILING) * unit
    return repr(float(low)), repr(float(high))


def _quote_yaml(text: str) -> str:
    """Quote `text` as a JSON string, which is also a YAML string and cannot be parsed as YAML syntax."""
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _format_yaml_key(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) and name.lower() != "null" else _quote_yaml(name)
