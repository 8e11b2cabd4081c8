"""Kernels that parse timestamps. Libraries drop nanoseconds, or cost 400 us per batch."""

import numpy as np

from ...conformal.jit import Array, kernel
from ...conformal.numerics.time_bins import DAY_NS, SECOND_NS
from ..schema.time import INVALID_TIME, MAX_TIME_NS, MIN_TIME_NS

_MONTH_START_DAYS = np.arange("1900-01", "2150-02", dtype="M8[M]").astype("M8[D]").view(np.int64)
_DASH, _PLUS, _COLON, _POINT, _SPACE, _ZERO, _T, _Z = b"-+:. 0TZ"
_LOWERCASE_OFFSET = ord("a") - ord("A")
_DATETIME_LENGTH = len("2026-01-12T08:30:00")
_INVALID_FIELD = -(10**6)
"""Derived: negative enough that any weighted sum of fields that includes it is negative."""


@kernel
def convert_epochs(numbers: Array, unit_ns: int) -> Array:
    """Convert epoch numbers to nanoseconds, or to `INVALID_TIME` if they are out of range.

    Integers stay exact. A fraction is rounded to microseconds, the precision of a double.

    Parameters
    ----------
    numbers : ndarray
        Integers or floats.
    unit_ns : int
        Nanoseconds per unit. With 0, the unit is inferred from each magnitude: seconds below 1e11,
        milliseconds below 1e14, microseconds below 1e17, and otherwise nanoseconds.
    """
    times = np.full(len(numbers), INVALID_TIME)
    for i, number in enumerate(numbers):
        size = abs(float(number))
        inferred_unit_ns = (
            SECOND_NS if size < 1e11 else 10**6 if size < 1e14 else 1000 if size < 1e17 else 1
        )
        scale = unit_ns or inferred_unit_ns
        if MIN_TIME_NS <= float(number) * scale < MAX_TIME_NS:
            integer_part = int(number)
            times[i] = integer_part * scale + round((number - integer_part) * scale / 1000) * 1000
    return times


@kernel
def parse_rfc3339(byte_buffer: Array, lengths: Array) -> tuple[Array, Array]:
    """Parse concatenated RFC 3339 timestamps.

    Parameters
    ----------
    byte_buffer : ndarray of uint8
        The ASCII text of all the timestamps.
    lengths : ndarray
        The length of each.

    Returns
    -------
    times : ndarray
        Nanoseconds since 1970, or `INVALID_TIME`.
    local_mask : ndarray of bool
        True where the timestamp has no UTC offset, so that `times` is a wall-clock time.
    """
    times = np.full(len(lengths), INVALID_TIME)
    local_mask = np.zeros(len(lengths), np.bool_)
    start = 0
    for i, length in enumerate(lengths):
        text = byte_buffer[start : start + length]
        start += length
        wall_time = _parse_datetime(text)
        fraction_ns, end = _parse_fraction(text, _DATETIME_LENGTH)
        offset_minutes = _parse_offset(text[end:])
        time = wall_time + fraction_ns - offset_minutes * 60 * SECOND_NS
        is_valid = wall_time != INVALID_TIME and offset_minutes != _INVALID_FIELD
        if is_valid and MIN_TIME_NS <= time < MAX_TIME_NS:
            times[i] = time
            local_mask[i] = end == length
    return times, local_mask


@kernel
def _parse_datetime(text: Array) -> int:
    """Parse a prefix like `2026-01-12T08:30:00`. Second 60 is second 0 of the next minute."""
    if len(text) < _DATETIME_LENGTH:
        return INVALID_TIME
    if not (text[4] == text[7] == _DASH and text[13] == text[16] == _COLON):
        return INVALID_TIME
    if text[10] != _T and text[10] != _T + _LOWERCASE_OFFSET and text[10] != _SPACE:
        return INVALID_TIME
    year = _parse_field(text, 0, 21) * 100 + _parse_field(text, 2, 99)
    month = _parse_field(text, 5, 12)
    day = _parse_field(text, 8, 31)
    minutes = _parse_field(text, 11, 23) * 60 + _parse_field(text, 14, 59)
    seconds = minutes * 60 + _parse_field(text, 17, 60)
    if not 1900 <= year < 2150 or month < 1 or day < 1 or seconds < 0:
        return INVALID_TIME
    month_index = (year - 1900) * 12 + month - 1
    days = _MONTH_START_DAYS[month_index] + day - 1
    if days >= _MONTH_START_DAYS[month_index + 1]:
        return INVALID_TIME
    return days * DAY_NS + seconds * SECOND_NS


@kernel
def _parse_fraction(text: Array, start: int) -> tuple[int, int]:
    """Return the nanoseconds of an optional decimal fraction at `start`, and its end index."""
    nanoseconds = 0
    digit_weight = SECOND_NS
    end = start + 1
    while end < len(text) and text[start] == _POINT and _ZERO <= text[end] <= _ZERO + 9:
        digit_weight //= 10
        nanoseconds += (text[end] - _ZERO) * digit_weight
        end += 1
    return nanoseconds, end if end > start + 1 else start


@kernel
def _parse_offset(text: Array) -> int:
    """Return the minutes of an empty text, `Z`, `+02`, `+0200` or `+02:00`, after any one space."""
    if len(text) > 1 and text[0] == _SPACE:
        text = text[1:]
    length = len(text)
    if length == 0 or (length == 1 and (text[0] == _Z or text[0] == _Z + _LOWERCASE_OFFSET)):
        return 0
    has_valid_length = length == 3 or length == 5 or (length == 6 and text[3] == _COLON)
    if not has_valid_length or (text[0] != _PLUS and text[0] != _DASH):
        return _INVALID_FIELD
    minutes = _parse_field(text, 1, 23) * 60
    if length > 3:
        minutes += _parse_field(text, length - 2, 59)
    if minutes < 0:
        return _INVALID_FIELD
    return minutes if text[0] == _PLUS else -minutes


@kernel
def _parse_field(text: Array, start: int, max_value: int) -> int:
    """Return the two-digit number at `start`, or `_INVALID_FIELD` if it exceeds `max_value`."""
    tens = text[start] - _ZERO
    ones = text[start + 1] - _ZERO
    is_valid = 0 <= tens <= 9 and 0 <= ones <= 9 and 10 * tens + ones <= max_value
    return 10 * tens + ones if is_valid else _INVALID_FIELD
