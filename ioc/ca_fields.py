"""The record type and the record fields that a PV presents over Channel Access."""

from __future__ import annotations

from beamtwin.config.pvs import Alarm, PVSpec, PVValue

SEVERITIES = ("NO_ALARM", "MINOR", "MAJOR", "INVALID")
SCAN_MODES = ("Passive", "Event", "I/O Intr")
RECORD_TYPE_PREFIXES = {"float": "a", "integer": "long", "enum": "mbb", "string": "string"}


def get_record_type(pv: PVSpec) -> str:
    """Return the EPICS record type that corresponds to `pv`, such as "ai"."""
    prefix = RECORD_TYPE_PREFIXES.get(pv.kind)
    input_suffix, output_suffix = ("i", "o") if pv.kind in ("float", "enum") else ("in", "out")
    suffix = input_suffix if pv.writers == "nobody" else output_suffix
    return prefix + suffix if prefix else "waveform"


def build_field_pv(pv: PVSpec, name: str, full_name: str, alarm: Alarm) -> tuple[PVSpec, PVValue]:
    """Return the record field `name` (such as EGU) of `pv` as a read-only PV and its value, or raise KeyError."""
    if name == "SEVR":
        return PVSpec(name, "enum", "", states=SEVERITIES), SEVERITIES[alarm.value[0]]
    if name == "SCAN":
        return PVSpec(name, "enum", "", states=SCAN_MODES), "Passive"
    if name == "PREC":
        return PVSpec(name, "integer", "", limits=pv.limits), pv.precision
    string_fields = {"DESC": pv.description, "EGU": pv.units, "NAME": full_name, "RTYP": get_record_type(pv)}
    if name in string_fields:
        return PVSpec(name, "string", ""), string_fields[name]
    low, high = pv.limits
    float_fields = {"LOPR": low, "HOPR": high, "DRVL": low, "DRVH": high, "ADEL": 0.0, "MDEL": 0.0}
    return PVSpec(name, "float", "", limits=pv.limits), float_fields[name]
