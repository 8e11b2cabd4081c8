"""A limit on JSON nesting. Polars takes minutes on a few hundred levels, and then crashes."""

import numpy as np

from ...conformal.jit import Array, kernel
from ..codecs.record_decoder import MAX_NESTING_DEPTH
from ..schema.errors import InputFormatError

_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_OPENING_BRACKETS = tuple(b"{[")
_CLOSING_BRACKETS = tuple(b"}]")


def check_json_depth(text: bytes) -> None:
    """Raise `InputFormatError` if `text` has more than `MAX_NESTING_DEPTH` levels of nesting."""
    bracket_count = text.count(b"{") + text.count(b"[")
    if (
        bracket_count > MAX_NESTING_DEPTH
        and _compute_max_depth(np.frombuffer(text, np.uint8)) > MAX_NESTING_DEPTH
    ):
        raise InputFormatError(f"JSON exceeds {MAX_NESTING_DEPTH} levels of nesting")


@kernel
def _compute_max_depth(byte_buffer: Array) -> int:
    """Return the maximum nesting depth of brackets outside strings in the JSON `byte_buffer`."""
    depth = 0
    max_depth = 0
    is_in_string = False
    is_escaped = False
    for byte in byte_buffer:
        if is_escaped:
            is_escaped = False
        elif byte == _QUOTE:
            is_in_string = not is_in_string
        elif is_in_string:
            is_escaped = byte == _BACKSLASH
        else:
            depth += (byte in _OPENING_BRACKETS) - (byte in _CLOSING_BRACKETS)
            max_depth = max(max_depth, depth)
    return max_depth
