"""Wraps a feed's rejects as input messages, so that they are committed like any other."""

from typing import Any

import msgspec

from ..schema.rejections import FEED_REJECTION_REASONS, REJECTION_REASONS

_ENVELOPE_PREFIX = b'{"rejected":'


class _Reject(msgspec.Struct):
    reason: str
    detail: str
    topic: str
    partition: int
    offset: int
    size: int
    text: str
    bytes: str


def wrap_reject(reject: dict[str, Any]) -> bytes:
    """Return the input message that forwards `reject`."""
    return msgspec.json.encode({"rejected": reject})


def unwrap_reject(payload: bytes | None) -> dict[str, Any] | None:
    """Return the reject that `payload` forwards, or None if it is not a valid envelope."""
    if not payload or not payload.startswith(_ENVELOPE_PREFIX):
        return None
    try:
        reject = msgspec.json.decode(payload, type=dict[str, _Reject])["rejected"]
    except ValueError, RecursionError:
        return None
    is_known_reason = reject.reason in REJECTION_REASONS or reject.reason in FEED_REJECTION_REASONS
    return msgspec.structs.asdict(reject) if is_known_reason else None
