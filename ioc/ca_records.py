"""The Channel Access server's records, the channels that clients open on them, and their monitors. No I/O."""

from __future__ import annotations

import struct
import time
from collections.abc import Mapping
from typing import Any, Protocol

import caproto as ca

from beamtwin.config.pvs import THROTTLED_EVENT_MASK, Alarm, PVSpec

from .ca_encoding import (
    convert_to_elements,
    encode_elements,
    encode_metadata,
    encode_string,
    encode_time_fields,
    get_native_type,
)
from .ca_fields import SEVERITIES, build_field_pv, get_record_type
from .common import get_initial_value

VALUE_EVENTS = int(ca.SubscriptionType.DBE_VALUE | ca.SubscriptionType.DBE_LOG)
ALARM_EVENT = int(ca.SubscriptionType.DBE_ALARM)
PADDED_DOUBLE = struct.Struct("!4xd")  # what follows the time fields in DBR_TIME_DOUBLE, the usual monitor type
HEADER_BYTES = 16


class Subscriber(Protocol):
    """The connection of a client that has monitors."""

    is_paused: bool  # events are off, or the client is stalled

    def send_updates(self, updates: list[bytes]) -> None:
        """Write the encoded `updates` to the client without blocking."""

    def queue_update(self, monitor: Monitor) -> None:
        """Send the value of `monitor` later, as it is then."""


class Record:
    """One PV or field: its latest value and its monitors."""

    def __init__(self, pv: PVSpec, full_name: str, record_type: str | None = None) -> None:
        self.pv = pv
        self.full_name = full_name
        self.record_type = record_type or get_record_type(pv)
        self.value, self.alarm = get_initial_value(pv)
        self.timestamp = time.time_ns()
        self.monitors: list[Monitor] = []
        self.fields: dict[str, Record] = {}

    def get_field(self, name: str) -> Record:
        """Return the read-only field `name`, created on first use. Raise KeyError if it is unknown."""
        if name == "VAL":
            return self
        if name not in self.fields:
            spec, value = build_field_pv(self.pv, name, self.full_name, self.alarm)
            field = self.fields[name] = Record(spec, name, self.record_type)
            field.value = value
            field.alarm = Alarm.NONE
        return self.fields[name]


class Channel:
    """The record that `name` selects from `records`, with its `$` modifier and `filters`. May raise KeyError."""

    def __init__(self, name: str, records: Mapping[str, Record], filters: Any) -> None:
        self.record = records.get(name) or _find_record(name, records)
        modifiers = None if name in records else ca.parse_record_field(name).modifiers
        self._is_long_string = ca.RecordModifiers.long_string in (modifiers or ())
        if self._is_long_string and self.record.pv.kind not in ("string", "text"):
            raise KeyError(name)
        self.filters = filters
        self.native_type, max_length = get_native_type(self.record.pv, self._is_long_string)
        self._selection = slice(None)
        if (array_filter := filters.arr) and max_length > 1:  # as in EPICS base, a scalar ignores the filter
            if array_filter.i is not None and array_filter.i < 1:
                raise KeyError(name)
            stop = None if array_filter.e in (None, -1) else array_filter.e + 1  # the filter includes its end
            self._selection = slice(array_filter.s, stop, array_filter.i)
        self.max_length = max(len(range(max_length)[self._selection]), 1)

    def encode_value(self, data_type: ca.ChannelType, requested_count: int) -> tuple[bytes, int]:
        """Return the payload and element count of a reply. A `requested_count` of 0 means the current length.

        Raise ValueError if the value cannot be given as `data_type`, or `requested_count` is too large.
        """
        record = self.record
        if requested_count > self.max_length:
            raise ValueError(f"{requested_count} elements were requested of {self.max_length}")
        if data_type == ca.ChannelType.CLASS_NAME:
            return encode_string(record.record_type) * (requested_count or 1), requested_count or 1
        elements = convert_to_elements(record.pv, record.value, self._is_long_string)[self._selection]
        count = requested_count or len(elements)
        timestamp = time.time_ns() if self.filters.ts else record.timestamp
        metadata = encode_metadata(record.pv, record.alarm, timestamp, data_type)
        # A reply with no elements still has space for one.
        return metadata + encode_elements(record.pv, elements, data_type, max(count, 1)), count


def _find_record(name: str, records: Mapping[str, Record]) -> Record:
    record_and_field, record_name, field_name, _ = ca.parse_record_field(name)
    return records.get(record_and_field) or records[record_name].get_field(field_name or "VAL")


class Monitor:
    """One client's subscription to one channel, from its EventAddRequest `request`."""

    def __init__(self, subscriber: Subscriber, channel: Channel, request: Any) -> None:
        self.subscriber = subscriber
        self.record = channel.record
        self.request = request
        self.mask = int(request.mask)
        self.is_deferrable = bool(self.mask & THROTTLED_EVENT_MASK)
        self.deadband = channel.filters.dbnd if self.record.pv.kind in ("float", "integer") else None
        self.last_sent: Any = self.record.value
        self._channel = channel
        self.header: bytes | None = None  # set for the fast path, where an update is header + time fields + double
        is_unfiltered_float = self.record.pv.kind == "float" and not any(channel.filters)
        if is_unfiltered_float and request.data_type == ca.ChannelType.TIME_DOUBLE:
            self.header = self.encode_update()[:HEADER_BYTES]

    def is_within_deadband(self) -> bool:
        """Return whether the channel's `dbnd` filter suppresses the record's value."""
        if self.deadband is None:
            return False
        width = self.deadband.d * (abs(self.last_sent) / 100 if self.deadband.m == "rel" else 1)
        return bool(abs(self.record.value - self.last_sent) <= width)

    def encode_update(self) -> bytes:
        """Return the message with the record's present value."""
        request = self.request
        self.last_sent = self.record.value
        if self.header:
            time_fields = encode_time_fields(self.record.alarm, self.record.timestamp)
            return self.header + time_fields + PADDED_DOUBLE.pack(self.last_sent)
        payload, count = self._channel.encode_value(request.data_type, request.data_count)
        return bytes(ca.EventAddResponse(payload, request.data_type, count, 1, request.subscriptionid))


def post_update(
    record: Record,
    value: Any,
    alarm: Alarm,
    timestamp: int,
    time_fields: bytes,
    outgoing: dict[Subscriber, list[bytes]],
) -> None:
    """Store `value` in `record`, and queue each monitor's update in `outgoing` or on its subscriber."""
    has_alarm_changed = alarm is not record.alarm
    events = VALUE_EVENTS | ALARM_EVENT if has_alarm_changed else VALUE_EVENTS
    record.value = value
    record.alarm = alarm
    record.timestamp = timestamp
    for monitor in record.monitors:
        if not monitor.mask & events or (monitor.deadband and not has_alarm_changed and monitor.is_within_deadband()):
            continue
        subscriber = monitor.subscriber
        if subscriber.is_paused or monitor.is_deferrable:
            subscriber.queue_update(monitor)
        elif monitor.header:
            outgoing.setdefault(subscriber, []).append(monitor.header + time_fields + PADDED_DOUBLE.pack(value))
        else:
            outgoing.setdefault(subscriber, []).append(monitor.encode_update())
    if has_alarm_changed and (severity := record.fields.get("SEVR")):
        post_update(severity, SEVERITIES[alarm.value[0]], Alarm.NONE, timestamp, time_fields, outgoing)
