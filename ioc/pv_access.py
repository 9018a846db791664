"""The PV Access server: the same PVs as normative types, with the same rules for puts."""

from __future__ import annotations

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

import numpy as np
import p4p
from p4p.nt import NTEnum, NTNDArray, NTScalar, NTTable
from p4p.server import Server, StaticProvider
from p4p.server.raw import SharedPV

from beamtwin.agent.control.commands import CommandRefusedError, normalize_address
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.pvs import TABLE_COLUMNS, Alarm, PVSpec, PVValue
from beamtwin.storage.journal_entry import ClientIdentity

from .common import PutHandler, get_initial_value, require_writable

log = logging.getLogger(__name__)

TYPE_CODES = {"float": "d", "waveform": "ad", "integer": "i", "string": "s", "text": "s"}
COLUMN_CODES = {int: "ai", float: "ad", str: "as"}
RECORD_STATUS = 3  # the PV Access alarm status for an alarm that a record raises
ALARM_MESSAGES = {
    Alarm.NONE: "",
    Alarm.WARNING: "extrapolating",
    Alarm.NO_INPUT: "no data",
    Alarm.UNDEFINED: "undefined",
}
DESCRIPTION_FIELD = [("display", ("S", None, [("description", "s")]))]


def _build_normative_value(pv: PVSpec) -> Any:
    """Return a value of the normative type of `pv`, with its metadata."""
    if pv.kind == "table":
        columns = [(name, COLUMN_CODES[kind]) for name, kind in TABLE_COLUMNS.items()]
        return p4p.Value(NTTable.buildType(columns), {"labels": list(TABLE_COLUMNS), "descriptor": pv.description})
    if pv.kind == "array":
        return _build_ndarray_value(pv)
    if pv.kind == "enum":
        fields = {"value.choices": list(map(str, pv.states)), "display.description": pv.description}
        return p4p.Value(NTEnum.buildType(extra=DESCRIPTION_FIELD), fields)
    is_numeric = pv.kind in ("float", "integer")
    value = p4p.Value(NTScalar.buildType(TYPE_CODES[pv.kind], display=True, control=is_numeric, form=is_numeric))
    value["display.description"] = pv.description
    if is_numeric:
        value["display.units"] = pv.units
        value["display.precision"] = pv.precision if pv.kind == "float" else 0
        for structure in ("display", "control"):
            value[f"{structure}.limitLow"], value[f"{structure}.limitHigh"] = pv.limits
    return value


def _build_ndarray_value(pv: PVSpec) -> Any:
    """Return an NTNDArray for `pv`, with dimensions from the fastest index to the slowest, and axes as attributes."""
    attributes: dict[str, Any] = {"ColorMode": 0, "Units": pv.units}
    for index, axis in enumerate(reversed(pv.axes)):
        axis_attributes = {"Name": axis.name, "Units": axis.units, "Low": axis.range[0], "High": axis.range[1]}
        attributes |= {f"Dimension{index}{key}": value for key, value in axis_attributes.items()}
    byte_count = 8 * math.prod(pv.shape)
    return p4p.Value(
        NTNDArray.buildType(),
        {
            "dimension": [{"size": length, "fullSize": length, "binning": 1} for length in reversed(pv.shape)],
            "attribute": [{"name": name, "value": value} for name, value in attributes.items()],
            "compressedSize": byte_count,
            "uncompressedSize": byte_count,
        },
    )


class _Channel:
    """The handler of one PV, which p4p calls from its own threads. Updates are posted only once it is open."""

    def __init__(self, pv: PVSpec, server: PVAccessServer) -> None:
        self.pv = pv
        self._server = server
        self.latest: tuple[PVValue, Alarm, int] = (*get_initial_value(pv), time.time_ns())
        self._type: Any = None
        self._frame_ids = count(1)
        self.is_open = False
        self.shared_pv = SharedPV(handler=self)

    def fill_value(self, update: Any) -> Any:
        value, alarm, timestamp = self.latest
        if self.pv.kind == "enum":
            update["value.index"] = self.pv.states.index(value)
        elif self.pv.kind == "array":
            update["value"] = "doubleValue", np.ravel(np.asarray(value, np.float64))
            update["uniqueId"] = next(self._frame_ids) % 2**31  # viewers skip a frame with a repeated ID
            update["dataTimeStamp.secondsPastEpoch"], update["dataTimeStamp.nanoseconds"] = divmod(timestamp, 10**9)
        else:
            update["value"] = int(value) if self.pv.kind == "integer" else value  # type: ignore[arg-type]
        update["alarm.severity"] = alarm.value[0]
        update["alarm.message"] = ALARM_MESSAGES[alarm]
        update["alarm.status"] = RECORD_STATUS if alarm.value[0] else 0
        update["timeStamp.secondsPastEpoch"], update["timeStamp.nanoseconds"] = divmod(timestamp, 10**9)
        return update

    def build_update(self) -> Any:
        return self.fill_value(p4p.Value(self._type))

    def onFirstConnect(self, shared: Any) -> None:  # noqa: N802 (p4p's name)
        self._server.loop.call_soon_threadsafe(self._open)

    def _open(self) -> None:
        if not self.is_open:
            self.shared_pv.open(self.fill_value(_build_normative_value(self.pv)))
            self._type = self.shared_pv.current().type()
            self.is_open = True

    def put(self, shared: Any, operation: Any) -> None:
        asyncio.run_coroutine_threadsafe(self._handle_put(operation), self._server.loop)

    async def _handle_put(self, operation: Any) -> None:
        address = normalize_address(operation.peer().rpartition(":")[0].strip("[]"))
        try:
            require_writable(self.pv)
            if operation.value().changedSet() != {"value"}:
                raise CommandRefusedError("only the value can be put")
            await self._server.put_handler(
                self.pv.name, float(operation.value()["value"]), ClientIdentity(operation.account(), "", address)
            )
        except CommandRefusedError as refusal:
            operation.done(error=str(refusal))
        else:
            operation.done()


class PVAccessServer:
    """A `Publisher` that serves `pvs` under `prefix` over PV Access, configured by the EPICS_PVAS_* variables."""

    put_handler: PutHandler

    def __init__(self, prefix: str, pvs: Iterable[PVSpec]) -> None:
        self.loop = asyncio.get_running_loop()
        self._channels = {pv.name: _Channel(pv, self) for pv in pvs}
        self._provider = StaticProvider()
        for name, channel in self._channels.items():
            self._provider.add(prefix + name, channel.shared_pv)

    def publish(
        self, values: Iterable[tuple[str, PVValue]], alarm: Alarm = Alarm.NONE, timestamp: int | None = None
    ) -> None:
        """Post the (name, value) pairs in `values`. `timestamp` is Unix time in ns, or None for now."""
        timestamp = timestamp or time.time_ns()
        updates = []
        for name, value in values:
            channel = self._channels[name]
            channel.latest = value, alarm, timestamp
            if channel.is_open:
                updates.append((channel.shared_pv, channel.build_update()))
        for shared_pv, update in updates:  # consecutively, so that p4p's thread batches them
            shared_pv.post(update)

    @asynccontextmanager
    async def open_server(self, put_handler: PutHandler) -> AsyncIterator[None]:
        """Listen for the duration of the context, and pass each put to `put_handler`."""
        self.put_handler = put_handler
        try:
            server = Server([self._provider])
        except RuntimeError as error:
            raise BeamtwinError(f"cannot serve PV Access: {error}; check EPICS_PVAS_*, or set `pva: false`") from error
        settings = server.conf()  # its interface list has the requested port, even if another one was bound
        log.info(
            "Serving the PVs over PV Access on %s, TCP port %s, search port %s.",
            re.sub(r":\d+(?!\S)", "", settings["EPICS_PVAS_INTF_ADDR_LIST"]),
            settings["EPICS_PVAS_SERVER_PORT"],
            settings["EPICS_PVAS_BROADCAST_PORT"],
        )
        try:
            yield
        finally:
            server.stop()
