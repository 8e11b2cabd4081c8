"""The reasons for rejecting a record, and their status codes."""

import numpy as np
from numpy.typing import NDArray

from ...conformal.limits import MAX_MAGNITUDE
from .records import MAX_NAME_LENGTH
from .results import Rejection
from .time import INVALID_TIME_DETAIL

REJECTION_REASONS = {
    "accepted": "",
    "bad_name": f"a series' name must have 1 to {MAX_NAME_LENGTH} characters",
    "bad_time": INVALID_TIME_DETAIL,
    "no_value": "a record needs a value, a forecast, probabilities or a label",
    "not_finite": f"numbers must be finite and smaller than {MAX_MAGNITUDE:g}",
    "bad_horizon": "horizon must be from 1 up to the --horizon setting",
    "bad_uncertainty": "forecast_lower and forecast_upper go together, forecast_sd cannot be "
    f"negative, and each must be smaller than {MAX_MAGNITUDE:g}",
    "too_many_series": "the limit on series has been reached: see --max-series and --memory-mb",
    "duplicate": "the series already has this reading",
    "out_of_order": "the time is further behind the series' latest than the lateness limit, or "
    "is that of a forecast whose value is past",
    "time_leap": "the time is in the future, and far ahead of the series' last; "
    "it is accepted as a clock change if the next time continues from it",
    "unpaired_value": "the value has no time, and fewer forecasts are waiting than usual, so its "
    "own was probably lost: give forecasts and values a time",
    "unmatched_label": "no set is waiting for a label at this time",
    "bad_field": "a field has an invalid type or value",
}
"""The default detail of each reason. A reason's position is its status code."""
(
    ACCEPTED,
    BAD_NAME,
    BAD_TIME,
    NO_VALUE,
    NOT_FINITE,
    BAD_HORIZON,
    BAD_UNCERTAINTY,
    TOO_MANY_SERIES,
    DUPLICATE,
    OUT_OF_ORDER,
    TIME_LEAP,
    UNPAIRED_VALUE,
    UNMATCHED_LABEL,
    BAD_FIELD,
) = range(len(REJECTION_REASONS))
_REASONS_BY_CODE = list(REJECTION_REASONS.items())

FEED_REJECTION_REASONS = (
    "bad_json",
    "bad_line",
    "bad_senml",
    "too_large",
    "tombstone",
    "undated",
    "unsupported_format",
)
"""The additional reasons for which a decoder may reject a message."""


def create_rejection(message_index: int, status_code: int, detail: str = "") -> Rejection:
    """Return the rejection for `status_code`. A nonempty `detail` replaces the default one."""
    reason, default_detail = _REASONS_BY_CODE[status_code]
    return Rejection(int(message_index), reason, detail or default_detail)


def build_rejections(
    status_codes: NDArray[np.uint8], message_indices: NDArray[np.int64]
) -> list[Rejection]:
    """Return a rejection for each record whose status code is not `ACCEPTED`."""
    rows = status_codes.nonzero()[0].tolist()
    return [create_rejection(message_indices[row], status_codes[row]) for row in rows]
