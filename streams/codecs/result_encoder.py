"""Encodes results as the flat JSON messages of the output topics."""

import base64
from collections.abc import Sequence
from typing import Any

import msgspec

from ..schema.messages import Message, MessageBatch
from ..schema.results import (
    PRIVATE_COLUMNS,
    Rejection,
    Results,
    Table,
    compute_input_order,
    filter_rows,
)
from .json_rows import encode_json_rows
from .reject_envelope import unwrap_reject

MAX_ECHOED_BYTES = 4096
_MAX_REJECT_FIELD_LENGTHS = {
    "detail": 1024,
    "topic": 1024,
    "text": MAX_ECHOED_BYTES,
    "bytes": len(base64.b64encode(bytes(MAX_ECHOED_BYTES))),
}
"""In characters. They bound a reject's size, whatever the input or a forwarded reject contains."""

_encoder = msgspec.json.Encoder()


def encode_results(results: Results, sources: Sequence[Message]) -> dict[str, MessageBatch]:
    """Return the messages to publish on each of `OUTPUT_NAMES`.

    Parameters
    ----------
    results : Results
        The output of an engine. Equal rejections are published once.
    sources : sequence of Message
        The input messages that `Rejection.message_index` refers to.
    """
    rejected = [
        (rejection, sources[rejection.message_index])
        for rejection in dict.fromkeys(results.rejections)
    ]
    adjustments = filter_rows(results.scored, results.scored["has_interval"])
    return {
        "intervals": _encode_in_input_order(results.intervals, results.label_sets),
        "adjustments": _encode_in_input_order(adjustments, results.scored_label_sets),
        "alerts": MessageBatch(
            [
                (alert.get("series") or alert.get("cohort") or "").encode()
                for alert in results.alerts
            ],
            [_encoder.encode(alert) for alert in results.alerts],
        ),
        "rejects": MessageBatch(
            [_get_reject_key(source) for _, source in rejected],
            [_encoder.encode(build_reject(rejection, source)) for rejection, source in rejected],
        ),
    }


def encode_json_lines(table: Table) -> bytes:
    """Return a JSON line per row of `table`. NaN and infinity become null."""
    return b"".join(row + b"\n" for row in _encode_public_columns(table))


def build_reject(rejection: Rejection, source: Message) -> dict[str, Any]:
    """Return the reject message for `source`, or the one that `source` forwards."""
    prefix = (source.value or b"")[:MAX_ECHOED_BYTES]
    fields = unwrap_reject(source.value) or {
        "reason": rejection.reason,
        "detail": rejection.detail,
        "topic": source.topic,
        "partition": source.partition,
        "offset": source.offset,
        "size": len(source.value or b""),
        "text": prefix.decode(errors="replace"),
        "bytes": base64.b64encode(prefix).decode(),
    }
    return fields | {
        name: fields[name][:max_length] for name, max_length in _MAX_REJECT_FIELD_LENGTHS.items()
    }


def _get_reject_key(source: Message) -> bytes:
    """Return the input's key, or else its position: a compacted topic requires a key."""
    if source.key is None:
        return f"{source.partition}:{source.offset}".encode()
    return source.key[:MAX_ECHOED_BYTES]


def _encode_in_input_order(intervals: Table, label_sets: Table) -> MessageBatch:
    """Return a message per row of both tables, keyed by series."""
    keys = list(map(str.encode, intervals["series"].tolist()))
    values = _encode_public_columns(intervals)
    if not len(label_sets["series"]):
        return MessageBatch(keys, values)
    keys += map(str.encode, label_sets["series"].tolist())
    values = [*values, *_encode_public_columns(label_sets)]
    order = compute_input_order(intervals, label_sets).tolist()
    return MessageBatch([keys[index] for index in order], [values[index] for index in order])


def _encode_public_columns(table: Table) -> Sequence[bytes]:
    return encode_json_rows({name: table[name] for name in table if name not in PRIVATE_COLUMNS})
