"""Integer columns that identify a device or a row, and so hold no readings."""

import re
from collections.abc import Sequence

import polars as pl

from .type_inference import normalize_name

_DEVICE_IDENTIFIER = re.compile(
    r"((.* )?(serial|ean|imei|mpan|mprn)|nmi|pdl|prm|malo)( ?(no|nr|number|code|id))?"
    r"|(meter|site|station|device|sensor|logger|account|customer|z(ä|ae)hler|serien?|stations)"
    r"[ -]?(no|nr|num|number|nummer|code)|s n|stn"
)
_OTHER_IDENTIFIER = re.compile(r".+[ -](id|nr)|.*nummer|table|(zip|post(al)?) ?(code)?")
_ROW_COUNTER = re.compile(r"no|nr|n°|num|number|row|line|seq|sequence|sample|scan")
_INTEGER = re.compile(r"\d+(\.0)?|\d[.,]\d+[eE]\+?[1-9]\d")
"""Spreadsheets write long identifiers with an exponent."""
_MIN_CONSTANT_DIGITS = 8
"""Tuned by inspection: a constant integer this long is a serial number, not a measurement."""
_MIN_PADDED_DIGITS = 5
"""Tuned by inspection: measurements such as a wind direction of 090 are padded to fewer digits."""
_MAX_EXACT_DIGITS = 15
"""Published: the decimal digits that an IEEE 754 double preserves."""


def is_device_identifier(name: str) -> bool:
    """Return whether `name` is that of a serial number or a similar identifier of one device."""
    return bool(_DEVICE_IDENTIFIER.fullmatch(normalize_name(name).rstrip(".")))


def is_identifier(column: pl.Series, cells: Sequence[str]) -> bool:
    """Return whether `column`, sampled as `cells`, holds integers that are not readings."""
    if not cells or not all(map(_INTEGER.fullmatch, cells)):
        return False
    label = normalize_name(column.name).rstrip(".")
    if is_device_identifier(label) or _OTHER_IDENTIFIER.fullmatch(label):
        return True
    if _ROW_COUNTER.fullmatch(label):
        steps = column.cast(pl.Int64, strict=False).diff().drop_nulls()
        return max((steps == 1).sum(), (steps == -1).sum()) > 0.9 * len(steps) > 1
    if not all(cell.isdecimal() for cell in cells):
        return False
    digit_count = min(map(len, cells))
    if digit_count > _MAX_EXACT_DIGITS:
        return True
    is_padded = digit_count >= _MIN_PADDED_DIGITS and cells[0].startswith("0") and int(cells[0]) > 0
    is_long = is_padded or digit_count >= _MIN_CONSTANT_DIGITS
    return is_long and len(cells) > 2 and column.drop_nulls().n_unique() == 1
