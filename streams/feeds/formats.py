"""Message formats. Each has a parser from payloads to documents, and a preset of paths."""

import functools
import re
from collections.abc import Callable, Container, Iterable, Iterator
from math import isfinite
from typing import Annotated, Any

import msgspec
import orjson

from ..schema.records import MAX_NAME_LENGTH
from ..skip_counters import SKIPPED_INPUT
from .connect import (
    MAX_EPOCH_DAYS,
    ConnectTimestamp,
    EpochDays,
    apply_schema,
    format_date,
    infer_types,
)

MAX_NUMBERS = 50_000
"""The limit per message on readings plus the features of each reading."""
TOO_MANY_NUMBERS = ("too_large", f"the message exceeds the limit of {MAX_NUMBERS:,} numbers")
TIME_FIELDS = ("time", "Time", "timestamp", "ts")

FORMAT_PRESETS: dict[str, dict[str, Any]] = {
    "native": {},
    "json": {},
    "connect": {},
    "debezium": {
        "values_path": "after",
        "time_path": (*(f"after.{name}" for name in TIME_FIELDS), "source.ts_ms"),
        "skip_when": ("op=[udtm]",),
    },
    "line": {"name_path": ("measurement", "tags"), "values_path": "fields"},
    "senml": {"name_path": ("name",), "values_path": "value", "time_unit": "s"},
    "tasmota": {
        "mqtt_topic": ("tele/+/SENSOR",),
        "name_path": ("$topic.1:-1",),
        "time_path": ("Epoch", *TIME_FIELDS),
        "skip_field": ("Epoch",),
        "skip_topic": ("*/LWT", "*/STATE", "*/INFO?", "cmnd/*", "stat/*", "tasmota/discovery/*"),
    },
    "telegraf": {
        "mqtt_topic": ("telegraf/#",),
        "batch_path": "metrics",
        "name_path": ("name", "tags"),
        "values_path": "fields",
    },
    "ttn": {
        "mqtt_topic": ("v3/+/devices/+/up",),
        "mqtt_version": 3,
        "name_path": ("end_device_ids.device_id",),
        "time_path": ("received_at",),
        "values_path": "uplink_message.decoded_payload",
    },
    "zigbee2mqtt": {
        "mqtt_topic": ("zigbee2mqtt/#",),
        "name_path": ("$topic.1:",),
        "time_path": ("last_seen",),
        "skip_topic": ("*/bridge/*", "*/set", "*/set/*", "*/get", "*/availability"),
        "skip_field": ("linkquality", "update", "device", "elapsed", "last_seen"),
        "changes_only": True,
    },
}
CONNECT_FORMATS = ("connect", "debezium")
BINARY_FORMATS = {"avro": "Avro", "protobuf": "Protobuf", "sparkplug": "Sparkplug B"}

_SIGNATURES = {
    b"\x00": "schema-registry framing (Avro, Protobuf or JSON Schema)",
    b"Obj\x01": "Avro",
    b"\xc3\x01": "Avro",
    b"\x08": "Protobuf, such as Sparkplug B",
    b"\x1f\x8b": "gzip",
}
_SENML_VERSION = 10
_SENML_MIN_ABSOLUTE_TIME_S = 2**28
"""Published (RFC 8428): smaller times are relative to the present."""
_MUST_UNDERSTAND = re.compile(rb'_"\s*:')
_OPENING_BRACE, _UNDERSCORE = b"{_"
_MAX_SENML_NAMES = 1_000_000
_MIN_SYNCHRONIZED_S = 946_684_800
"""Derived: the year 2000. An unsynchronized clock counts its uptime from 1970."""
# Strings are matched so that their contents are not replaced.
_STRING_OR_NON_FINITE = re.compile(
    rb'("(?:[^"\\]++|\\.)*+"?)|[-+]?\b(?:nan|inf|infinity)\b', re.IGNORECASE | re.DOTALL
)


class MessageError(Exception):
    """An error in a message or a part of one. `args` holds the reject reason and detail."""


UNDATED_REJECTION = (
    "undated",
    "the message is retained or redelivered and has no timestamp, so it may be a duplicate",
)

type Syntax = Callable[[bytes, float | None], Iterable[Any]]
"""Parses a payload into documents, given its arrival time in seconds (None if redelivered).

It raises `MessageError` for an invalid payload, and yields one in place of an invalid part.
"""


def detect_binary_format(topic: str, payload: bytes) -> str | None:
    """Return the name of the unsupported format that `topic` or `payload` indicates, or None."""
    if topic.startswith("spBv1.0/"):
        return BINARY_FORMATS["sparkplug"]
    return next(
        (name for signature, name in _SIGNATURES.items() if payload.startswith(signature)), None
    )


def create_syntax(
    name: str | None,
    is_stateful: bool,
    missing_words: Container[str],
    reserved_fields: Container[str],
) -> Syntax:
    """Return the parser of the format `name`.

    Parameters
    ----------
    name : str or None
        The `--format` setting.
    is_stateful : bool
        Whether the result may depend on earlier messages.
    missing_words : container of str
        The `--missing` setting, in lowercase.
    reserved_fields : container of str
        Fields that are not read as values.
    """
    if name == "line":
        return _create_line_protocol_parser()
    if name == "telegraf":
        return functools.partial(_parse_telegraf, _create_line_protocol_parser())
    if name == "senml":
        return functools.partial(_parse_senml, {} if is_stateful else None, missing_words)
    if name in CONNECT_FORMATS:
        return lambda payload, arrival_s: _parse_json(payload, arrival_s, reserved_fields)
    return _parse_json


def create_time_converter(name: str | None, unit: str | None) -> Callable[[Any], Any] | None:
    """Return the timestamp correction for the format `name` and `--time-unit`, or None."""
    if name == "tasmota":
        return _discard_unsynchronized_time
    return _convert_epoch_days if name in CONNECT_FORMATS and not unit else None


def convert_logical_time(timestamp: Any) -> int | str | None:
    """Return a Connect timestamp or date as a plain timestamp, and None for any other type."""
    if type(timestamp) is ConnectTimestamp:
        return int(timestamp)
    return format_date(timestamp) if type(timestamp) is EpochDays else None


def quote_non_finite(payload: bytes) -> bytes:
    """Replace each bare NaN or infinity, which JSON does not allow, with the string "nan"."""
    lowercase = payload.lower()
    if b"nan" not in lowercase and b"inf" not in lowercase:
        return payload
    return _STRING_OR_NON_FINITE.sub(lambda match: match[1] or b'"nan"', payload)


def load_json(payload: bytes) -> Any:
    """Parse `payload` as JSON, and unwrap its Kafka Connect envelope if it has one."""
    return _parse_json(payload, None)[0]


def _parse_json(
    payload: bytes, arrival_s: float | None, reserved_fields: Container[str] | None = None
) -> tuple[Any]:
    """Parse one document. Unless `reserved_fields` is None, infer missing Connect types."""
    try:
        document = orjson.loads(payload)
    except ValueError as error:
        try:
            document = orjson.loads(quote_non_finite(payload))
        except ValueError:
            raise MessageError("bad_json", str(error)) from None
    if type(document) is dict and "schema" in document and "payload" in document:
        schema = document["schema"]
        document = document["payload"]
        try:
            if schema:
                return (apply_schema(document, schema),)
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            raise MessageError(
                "bad_field", "the payload does not match its Connect schema"
            ) from None
    if reserved_fields is not None:
        infer_types(document, arrival_s, reserved_fields)
    return (document,)


def _discard_unsynchronized_time(timestamp: Any) -> Any:
    if type(timestamp) is str:
        return None if timestamp.startswith("19") and timestamp[4:5] == "-" else timestamp
    return (
        None if type(timestamp) in (int, float) and timestamp < _MIN_SYNCHRONIZED_S else timestamp
    )


def _convert_epoch_days(timestamp: Any) -> Any:
    """Convert an integer that is small enough to be a schemaless Connect date to RFC 3339."""
    return (
        format_date(timestamp)
        if type(timestamp) is int and abs(timestamp) < MAX_EPOCH_DAYS
        else timestamp
    )


def _create_line_protocol_parser() -> Syntax:
    from line_protocol_parser import LineFormatError, parse_line

    def parse_points(payload: bytes, arrival_s: float | None) -> Iterator[Any]:
        for line in payload.splitlines():
            try:
                # Given bytes, the parser crashes the process on a string that is not UTF-8.
                if line.strip() and (point := parse_line(line.decode())):
                    yield point
            except (LineFormatError, ValueError) as error:
                yield MessageError("bad_line", str(error))

    return parse_points


def _parse_telegraf(parse_lines: Syntax, payload: bytes, arrival_s: float | None) -> Iterable[Any]:
    """Parse JSON, a bare value or line protocol. All three give the same field names."""
    if payload[0] == _OPENING_BRACE or payload.lstrip()[:1] in b"{[" or b"=" not in payload:
        return _parse_json(payload, arrival_s)
    return map(_convert_point, parse_lines(payload, arrival_s))


def _convert_point(point: Any) -> Any:
    if type(point) is dict:
        point["name"] = point["measurement"]
        point["timestamp"] = point["time"]
    return point


def _parse_senml(
    known_units: dict[str, str | None] | None,
    missing_words: Container[str],
    payload: bytes,
    arrival_s: float | None,
) -> Iterable[Any]:
    """Parse an RFC 8428 pack. A base field applies from its record until it is replaced.

    A name that has several units gets the unit appended. `known_units` holds each name's unit in
    earlier packs, or None if it had several; without it, only this pack is considered.
    """
    try:
        records = _decode_senml(payload)
    except (ValueError, RecursionError) as error:
        try:
            records = _decode_senml(quote_non_finite(payload))
        except ValueError, RecursionError:
            raise MessageError("bad_senml", str(error)) from None
    if (record_count := len(records)) > MAX_NUMBERS:
        raise MessageError(*TOO_MANY_NUMBERS)
    if _UNDERSCORE in payload and _MUST_UNDERSTAND.search(payload):
        raise MessageError("bad_senml", "a field that must be understood is unknown")
    units = {} if known_units is None else known_units
    if known_units and len(units) > _MAX_SENML_NAMES:
        units.clear()
    base_name = ""
    base_unit = ""
    base_time = 0.0
    base_value = 0.0
    is_ambiguous = False
    may_conflict = known_units is not None or record_count > 1
    documents: list[Any] = []
    for record in records:
        base_name = base_name if record.bn is None else record.bn
        base_unit = base_unit if record.bu is None else record.bu
        base_time = base_time if record.bt is None else record.bt
        base_value = base_value if record.bv is None else record.bv
        name = base_name + record.n
        unit = record.u or base_unit
        value = record.v
        if value is None:
            SKIPPED_INPUT.add("not_numeric", name)
            continue
        if isinstance(value, float):
            value += base_value
        elif (number := _parse_float(str(value))) is not None and isfinite(number):
            value = base_value + number
        elif str(value).strip().lower() not in missing_words:
            SKIPPED_INPUT.add("not_numeric" if number is None else "not_finite", name)
            continue
        if (timestamp := base_time + record.t) and timestamp < _SENML_MIN_ABSOLUTE_TIME_S:
            if arrival_s is None:
                documents.append(MessageError(*UNDATED_REJECTION))
                continue
            timestamp += arrival_s
        if may_conflict and len(name) <= MAX_NAME_LENGTH and units.setdefault(name, unit) != unit:
            units[name] = None
            is_ambiguous = True
        name_with_unit = f"{name}/{unit}" if unit and name else name
        documents.append(
            {
                "name": name,
                "name_with_unit": name_with_unit,
                "time": timestamp or None,
                "value": value,
            }
        )
    if not documents:
        raise MessageError("no_value", "no record of the pack has a numeric value, v")
    if is_ambiguous:
        for document in documents:
            if type(document) is dict and units.get(document["name"]) is None:
                document["name"] = document["name_with_unit"]
    return documents


def _parse_float(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


class _SenmlRecord(msgspec.Struct, gc=False):
    bver: Annotated[int, msgspec.Meta(le=_SENML_VERSION)] = _SENML_VERSION
    bn: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] | None = None
    bu: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] | None = None
    bt: float | None = None
    bv: float | None = None
    n: str = ""
    u: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] | None = None
    t: float = 0.0
    v: float | str | None = None


_decode_senml = msgspec.json.Decoder(list[_SenmlRecord]).decode
