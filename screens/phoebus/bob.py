"""Serialization of displays in the Phoebus `.bob` XML format."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

# Phoebus treats a widget with a version lower than its own as a legacy widget, and converts it.
WIDGET_VERSIONS = {"action_button": "3.0.0", "textentry": "3.0.0", "xyplot": "3.0.0", "stripchart": "2.1.0"}
BASE_VERSION = "2.0.0"
ITEM_TAGS = {"states": "state", "tabs": "tab", "traces": "trace", "y_axes": "y_axis"}
# Characters that XML 1.0 forbids, and the control characters that it allows.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class Color(NamedTuple):
    """An RGB color with components in 0..255."""

    red: int
    green: int
    blue: int


class Font(NamedTuple):
    """A size and weight of Liberation Sans."""

    size: int  # px
    bold: bool = False


class Box(NamedTuple):
    """A rectangle in px, positioned by its top-left corner."""

    x: int
    y: int
    width: int
    height: int


class MacroText(str):
    """Text in which Phoebus expands macros. Any other string is escaped and displayed literally."""


def escape_text(text: str) -> str:
    """Return `text` on one line, with `$` escaped so that Phoebus expands no macro."""
    return UNPRINTABLE.sub(" ", text).replace("$", r"\$")


def make_element(tag: str, properties: Mapping[str, object], **attributes: str) -> Element:
    """Return the XML element `tag` with `attributes`, and a child for each of `properties`."""
    xml_element = Element(tag, attributes)
    for name, value in properties.items():
        _write_property(SubElement(xml_element, name), value)
    return xml_element


def make_widget_element(kind: str, box: Box, properties: Mapping[str, object]) -> Element:
    """Return the XML element of a widget of type `kind` at `box`, with `properties`."""
    properties = {"name": kind, **box._asdict(), **properties}
    return make_element("widget", properties, type=kind, version=WIDGET_VERSIONS.get(kind, BASE_VERSION))


def serialize_display(properties: Mapping[str, object], widgets: Iterable[Element]) -> str:
    """Return the XML of a display with `properties` and `widgets`, without the XML declaration."""
    root = make_element("display", properties, version=BASE_VERSION)
    root.extend(widgets)
    indent(root)
    return tostring(root, encoding="unicode") + "\n"


def _write_property(parent: Element, value: object) -> None:
    match value:
        case Color(red, green, blue):
            SubElement(parent, "color", red=str(red), green=str(green), blue=str(blue))
        case Font(size, bold):
            style = "BOLD" if bold else "REGULAR"
            SubElement(parent, "font", family="Liberation Sans", style=style, size=f"{size:.1f}")
        case dict():
            parent.extend(make_element("", value))
        case list():
            parent.extend(
                item if isinstance(item, Element) else make_element(ITEM_TAGS[parent.tag], item) for item in value
            )
        case MacroText():
            parent.text = value
        case str():
            parent.text = escape_text(value)
        case _:
            parent.text = str(value).lower()
