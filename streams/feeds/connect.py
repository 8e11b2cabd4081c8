"""Kafka Connect and Debezium logical types, from the schema or inferred where there is none.

A value that is not a reading is wrapped in a subclass of its JSON type. It remains usable as a
name or a timestamp, and is skipped or rejected only if its field is selected as a reading.
"""

import base64
import functools
import re
from collections.abc import Container
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

from .field_names import split_words


class ConnectTimestamp(int):
    """An epoch number, whose unit is inferred from its magnitude."""


class EpochDays(int):
    """A date, as days since 1970."""


class TimeOfDay(int):
    """The time since midnight."""


class UnscaledDecimal(str):
    """Text that looks like a base64 decimal, whose scale is in a schema that was not sent."""


DECIMAL_HINT = (
    "set decimal.handling.mode to double or string in the connector, or schemas.enable=true"
)
MAX_EPOCH_DAYS = 65_744
"""Derived: 2150-01-01, the end of the supported times."""

_MIN_EPOCH_DAYS = 3_652
"""Derived: 1980-01-01."""
_MIN_EPOCH_S, _MAX_EPOCH_S = 946_684_800, 4_102_444_800
"""Derived: the years 2000 and 2100."""
_RECENT_MS = 400 * 86_400_000
"""Tuned: a number this close to the event's time is a millisecond timestamp under any name."""

_TEMPORAL_TYPES: dict[str, type[int]] = {
    f"{package}.{precision}{name}": wrapper_type
    for package in ("org.apache.kafka.connect.data", "io.debezium.time")
    for precision in ("", "Micro", "Nano")
    for name, wrapper_type in (
        ("Timestamp", ConnectTimestamp),
        ("Date", EpochDays),
        ("Time", TimeOfDay),
    )
}
_TIME_WORDS = frozenset(
    [
        "at",
        "time",
        "timestamp",
        "datetime",
        "ts",
        "date",
        "epoch",
        "created",
        "updated",
        "modified",
        "inserted",
    ]
)
_PADDED_BASE64 = re.compile(r"(?:[\w+/]{4}){0,5}[\w+/]{2}[\w+/=]=", re.ASCII)
# Without padding, only mixed case distinguishes base64 from a word ("Idle") or a code ("P101").
_UNPADDED_BASE64 = re.compile(r"(?=.*[a-z])(?=.+[A-Z+/]|[+/])[A-Z+/][A-Za-z0-9+/]{3}")


def apply_schema(value: Any, schema: dict[str, Any]) -> Any:
    """Return `value` with decimals decoded and temporal types wrapped.

    Parameters
    ----------
    value : Any
        A parsed JSON value. Objects are modified in place.
    schema : dict
        The Kafka Connect schema of `value`.
    """
    name = schema.get("name")
    value_type = type(value)
    if value_type is dict:
        if name == "io.debezium.data.VariableScaleDecimal":
            return _decode_decimal(value["value"], value["scale"])
        for field in schema.get("fields", ()):
            if ("name" in field or "fields" in field) and field["field"] in value:
                value[field["field"]] = apply_schema(value[field["field"]], field)
    elif value_type is str and name == "org.apache.kafka.connect.data.Decimal":
        return _decode_decimal(value, schema["parameters"]["scale"])
    elif value_type is int and name in _TEMPORAL_TYPES:
        return _TEMPORAL_TYPES[name](value)
    return value


def infer_types(document: Any, arrival_s: float | None, reserved_columns: Container[str]) -> None:
    """Infer and apply the logical types of a row or change event that has no schema.

    Parameters
    ----------
    document : Any
        The parsed message. Modified in place.
    arrival_s : float or None
        The message's timestamp in seconds, used if it has no `source.ts_ms`.
    reserved_columns : container of str
        Columns that hold the name or the timestamp, whose types are not inferred.
    """
    if type(document) is not dict:
        return
    row = after if type(after := document.get("after")) is dict else document
    for column, value in row.items():
        if (value_type := type(value)) is float or (
            column in reserved_columns and value_type is not dict
        ):
            continue
        if value_type is int:
            if value >= _MIN_EPOCH_DAYS:
                row[column] = _infer_temporal_type(column, value, document, arrival_s)
        elif value_type is str:
            if not len(value) % 4 and (
                _PADDED_BASE64.fullmatch(value) or _UNPADDED_BASE64.fullmatch(value)
            ):
                row[column] = UnscaledDecimal(value)
        elif value_type is dict and value.keys() == {"scale", "value"}:
            with suppress(ValueError, TypeError):
                row[column] = _decode_decimal(value["value"], value["scale"])


def format_date(days: int) -> str:
    """Return midnight UTC of the date `days` after 1970-01-01, in RFC 3339."""
    days = max(-MAX_EPOCH_DAYS, min(days, MAX_EPOCH_DAYS + 1))  # Out of range stays out of range.
    return f"{date(1970, 1, 1) + timedelta(days)}T00:00:00Z"


def _infer_temporal_type(column: str, value: int, document: Any, arrival_s: float | None) -> int:
    if value < _MIN_EPOCH_S:
        return EpochDays(value) if value < MAX_EPOCH_DAYS and _is_date_name(column) else value
    if value < _MAX_EPOCH_S:
        return ConnectTimestamp(value) if _is_time_name(column) else value
    if _MIN_EPOCH_S <= value // 1000 < _MAX_EPOCH_S:  # A byte count can have this size too.
        if _is_time_name(column):
            return ConnectTimestamp(value)
        source = document.get("source")
        changed_ms = source.get("ts_ms") if type(source) is dict else None
        reference_ms = changed_ms if type(changed_ms) is int else (arrival_s or 0) * 1000
        return ConnectTimestamp(value) if abs(value - reference_ms) < _RECENT_MS else value
    seconds = value // (10**6 if value < 10**17 else 10**9)
    return ConnectTimestamp(value) if _MIN_EPOCH_S <= seconds < _MAX_EPOCH_S else value


@functools.lru_cache(maxsize=256)
def _is_time_name(column: str) -> bool:
    return not _TIME_WORDS.isdisjoint(split_words(column))


@functools.lru_cache(maxsize=256)
def _is_date_name(column: str) -> bool:
    words = split_words(column)
    return "date" in words or words == ["day"] or column.lower().endswith("ed_on")


def _decode_decimal(encoded: str, scale: str | int) -> float:
    """Decode `encoded`, a big-endian two's-complement integer in base64, times 10**-scale."""
    unscaled = int.from_bytes(base64.b64decode(encoded, validate=True), signed=True)
    return float(f"{unscaled}e{-int(scale)}")
