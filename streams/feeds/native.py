"""Service-side handling of native records: format detection, `--missing` and heartbeats."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ..codecs.missing_values import parse_sentinels
from ..schema.messages import Message
from ..schema.records import Records
from ..schema.results import Rejection
from ..skip_counters import SKIPPED_INPUT
from .formats import quote_non_finite


class _Heartbeat(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    heartbeat: str


class _TextRecord(msgspec.Struct, gc=False):
    series: str
    value: str


class _Keys(msgspec.Struct, gc=False):
    series: msgspec.Raw = msgspec.Raw()


_decode_heartbeat = msgspec.json.Decoder(_Heartbeat).decode
_decode_text_record = msgspec.json.Decoder(_TextRecord).decode
_decode_keys = msgspec.json.Decoder(_Keys | list[_Keys] | float).decode


def is_native(payload: bytes) -> bool:
    """Return whether `payload` is a JSON object with the key `series`, or a list with one."""
    try:
        keys: Any = _decode_keys(payload)
    except ValueError, RecursionError:
        try:
            keys = _decode_keys(quote_non_finite(payload))
        except ValueError, RecursionError:
            return False
    if type(keys) is _Keys:
        return bool(keys.series)
    return type(keys) is list and any(item.series for item in keys)


def encode_heartbeat(series: str) -> bytes:
    """Return the input message that marks `series` as active without adding a reading."""
    return msgspec.json.encode(_Heartbeat(series))


def extract_heartbeats(
    rejections: list[Rejection], messages: Sequence[Message]
) -> tuple[list[str], list[Rejection]]:
    """Return the series of the heartbeats among `rejections`, and the other rejections."""
    series = []
    remaining = []
    for rejection in rejections:
        try:
            series.append(
                _decode_heartbeat(messages[rejection.message_index].value or b"").heartbeat
            )
        except ValueError, RecursionError:
            remaining.append(rejection)
    return series, remaining


def skip_missing_words(
    rejections: list[Rejection], messages: Sequence[Message], missing: Sequence[str]
) -> list[Rejection]:
    """Return `rejections` without those of records whose `value` is text listed in `missing`."""
    if not missing:
        return rejections
    words = set(map(str.lower, missing))
    remaining = []
    for rejection in rejections:
        try:
            record = _decode_text_record(messages[rejection.message_index].value or b"")
        except ValueError, RecursionError:
            record = None
        if record and record.value.strip().lower() in words:
            SKIPPED_INPUT.add("missing", record.series)
        else:
            remaining.append(rejection)
    return remaining


def skip_missing_numbers(records: Records, missing: Sequence[str]) -> Records:
    """Return `records` without the rows that have only missing values and forecasts.

    Parameters
    ----------
    records : Records
        Values, forecasts and features that are listed in `missing` are set to NaN in place.
    missing : sequence of str
        The `--missing` setting.
    """
    sentinels = parse_sentinels(missing)
    records.features.value[np.isin(records.features.value, sentinels)] = np.nan
    is_value_missing = np.isin(records.value, sentinels)
    is_forecast_missing = np.isin(records.forecast, sentinels)
    if not (is_affected := is_value_missing | is_forecast_missing).any():
        return records
    SKIPPED_INPUT.add("missing", records.series[is_affected.argmax()], int(is_affected.sum()))
    records.value[is_value_missing] = records.forecast[is_forecast_missing] = np.nan
    is_empty = is_affected & np.isnan(records.value) & np.isnan(records.forecast)
    return records.select_rows(np.flatnonzero(~is_empty))
