"""Timestamps in nanoseconds since 1970: sentinels, limits and formatting."""

import numpy as np
import orjson
from numpy.typing import NDArray

from ...conformal.numerics.time_bins import DAY_NS

NO_TIME = int(np.iinfo(np.int64).min)
INVALID_TIME = -(2**63) + 1
MIN_TIME_NS, MAX_TIME_NS = (
    int(np.datetime64(year, "ns").view(np.int64)) for year in ("1900", "2150")
)
INVALID_TIME_DETAIL = (
    "time must be RFC 3339, an epoch number, or a local time that exists in the --zone given, "
    "between 1900 and 2150"
)
_UTC_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z
MAX_TIME_JUMP_NS = 400 * DAY_NS


def format_times(times: NDArray[np.datetime64]) -> list[str]:
    """Format `times` as RFC 3339 in UTC, each with zero, six or nine decimals as needed."""
    texts = orjson.loads(orjson.dumps(np.ascontiguousarray(times), option=_UTC_OPTIONS))
    # orjson truncates to microseconds.
    nanosecond_rows = np.flatnonzero(times.view(np.int64) % 1000)
    exact_texts = times[nanosecond_rows].astype("S29").tolist()
    for row, text in zip(nanosecond_rows.tolist(), exact_texts, strict=True):
        texts[row] = f"{text.decode()}Z"
    return texts
