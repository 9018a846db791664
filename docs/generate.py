"""Regenerate the tables of the reference pages from the code: python docs/generate.py

Only the text between `<!-- TABLE NAME -->` and `<!-- end -->` is replaced. The rest is written by hand.
"""

import inspect
import re
from pathlib import Path

import typer

from beamtwin.cli.main import app
from beamtwin.config.load import parse_config
from beamtwin.config.pv_documentation import PV_DOCUMENTATION
from beamtwin.config.pvs import iter_agent_pvs
from beamtwin.config.section import ConfigSection

PAGES = [Path(__file__).parent / "reference" / name for name in ("config.md", "pvs.md", "commands.md")]
GENERATED_BLOCK_PATTERN = re.compile(r"(<!-- (\w+) ?([\w-]*) -->).*?(<!-- end -->)", re.DOTALL)

INTERNAL_KEYS = ("array_inputs", "array_outputs")  # a file lists these under `inputs` and `outputs`
JSON_TYPE_LABELS = {"number": "number", "integer": "integer", "string": "text", "boolean": "`true` or `false`"}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
PV_TYPE_LABELS = {
    "float": "double",
    "integer": "long",
    "string": "string",
    "text": "char waveform",
    "waveform": "waveform",
    "array": "waveform; NTNDArray over PV Access",
    "table": "NTTable; PV Access only",
}
ALL_PVS_CONFIG = b"""
inputs: {IN: {range: [0, 1], setpoint: SET, tune: {limits: [0, 1], max_step: 1, ramp_rate: 1}}}
outputs: {OUT: {measured: GET}, ARRAY: {shape: 2}}
objectives: {OUT: {target: 0}}
constraints: {OUT: {max: 1}}
"""


def format_table(header, rows):
    """Return a Markdown table with the cells of `header` and `rows`."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def format_code(values):
    """Return `values` as comma-separated Markdown code spans."""
    return ", ".join(f"`{value}`" for value in values)


def iter_sections(base=ConfigSection):
    """Yield all direct and indirect subclasses of `base`."""
    for section in base.__subclasses__():
        yield section
        yield from iter_sections(section)


def format_type(schema):
    """Describe the type in the JSON `schema`. A config section becomes a link to its heading."""
    if "anyOf" in schema:
        return format_type(schema["anyOf"][0])  # the second alternative is null
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2].removesuffix("Choice").lower()
        return f"[{name}](#{name})"
    if "enum" in schema:
        return format_code(schema["enum"])
    if "prefixItems" in schema:
        return "`[low, high]`"
    if schema["type"] == "array":
        return f"list of {format_type(schema['items'])}"
    if schema["type"] == "object":
        return f"map of {format_type(schema['additionalProperties'])}"
    bounds = ", ".join(f"{symbol} {schema[key]:,}" for key, symbol in BOUND_SYMBOLS.items() if key in schema)
    return f"{schema.get('format', JSON_TYPE_LABELS[schema['type']])} {bounds}".strip()


def format_default(field):
    """Return the table cell for the default of the pydantic `field`."""
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, "", ()):
        return ""
    if isinstance(field.default, bool):
        return format_code([str(field.default).lower()])
    return f"{field.default:g}" if isinstance(field.default, int | float) else format_code([field.default])


def format_key_table(name):
    """Return the table of the keys that the section class `name` declares, without the inherited ones."""
    (section,) = (section for section in iter_sections() if section.__name__ == name)
    schemas = section.model_json_schema()["properties"]
    declared_keys = inspect.get_annotations(section)
    rows = []
    for key, field in section.model_fields.items():
        if key in declared_keys and key not in INTERNAL_KEYS:
            if not field.description:
                raise SystemExit(f"{name}.{key} needs Field(description=...)")
            rows.append([format_code([key]), format_type(schemas[key]), format_default(field), field.description])
    return format_table(["Key", "Type", "Default", "Meaning"], rows)


def get_served_pvs():
    """Return the agent's PVs by name, with <IN>, <OUT> or <ARRAY> in place of variable names."""
    pv_specs = iter_agent_pvs(parse_config(ALL_PVS_CONFIG, Path("machine.yaml")), {})
    return {re.sub(r":(IN|OUT|ARRAY)\b", r":<\1>", pv.name): pv for pv in pv_specs}


def format_pv_table(group):
    """Return the table of the PVs in `group` of `PV_DOCUMENTATION`."""
    pv_specs = get_served_pvs()
    rows = []
    for name, description in PV_DOCUMENTATION[group].items():
        pv = pv_specs[name]
        kind = f"enum: {format_code(pv.states)}" if pv.states else PV_TYPE_LABELS[pv.kind]
        rows.append([format_code([name]), kind, pv.writers, description])
    return format_table(["PV", "Type", "Who may put", "Meaning"], rows)


def format_command_tables(_):
    """Return the summary table of the commands, followed by a section for each command."""
    commands = typer.main.get_command(app).commands
    summary = format_table(
        ["Command", "Does"], [[f"[`{name}`](#{name})", command.help] for name, command in commands.items()]
    )
    return "\n".join([summary, *(format_command_table(name, command) for name, command in commands.items())])


def format_command_table(name, command):
    """Return the heading, usage line and parameter table of the CLI `command` called `name`."""
    context = typer.Context(command)
    usage = ["beamtwin", name]
    rows = []
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        syntax = parameter.metavar if is_argument else parameter.get_help_record(context)[0]
        if is_argument or parameter.required:
            usage.append(syntax if parameter.required or syntax.startswith("[") else f"[{syntax}]")
        default = parameter.default
        if isinstance(default, bool):
            default = parameter.opts[0] if default else None
        default_text = "" if default is None else format_code([default])
        rows.append([format_code([syntax]), "required" if parameter.required else default_text, parameter.help or ""])
    return f"## {name}\n\n{format_code([' '.join(usage)])}\n\n{format_table(['Parameter', 'Default', 'Meaning'], rows)}"


TABLE_FORMATTERS = {"keys": format_key_table, "pvs": format_pv_table, "commands": format_command_tables}


def regenerate_tables(text):
    """Return the Markdown `text` with every generated block replaced by its current content."""
    return GENERATED_BLOCK_PATTERN.sub(
        lambda match: f"{match[1]}\n\n{TABLE_FORMATTERS[match[2]](match[3])}\n{match[4]}", text
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerate_tables(page.read_text("utf-8")), "utf-8")
