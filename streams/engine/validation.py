"""Stateless validation of decoded records."""

import numpy as np
from numpy.typing import NDArray

from ...conformal.limits import MAX_MAGNITUDE
from ..schema.records import Records
from ..schema.rejections import (
    ACCEPTED,
    BAD_HORIZON,
    BAD_TIME,
    BAD_UNCERTAINTY,
    NO_VALUE,
    NOT_FINITE,
)
from ..schema.time import INVALID_TIME


def validate_records(records: Records, horizon: int) -> NDArray[np.uint8]:
    """Return a status code per record. If several checks fail, the last one is reported."""
    status_codes = np.zeros(len(records.series), np.uint8)
    if len(records.features.value):
        invalid_entries = np.flatnonzero(abs(records.features.value) >= MAX_MAGNITUDE)
        status_codes[np.searchsorted(records.features.start, invalid_entries, "right") - 1] = (
            NOT_FINITE
        )
    magnitudes = np.fmax(abs(records.value), abs(records.forecast))
    status_codes[magnitudes >= MAX_MAGNITUDE] = NOT_FINITE
    status_codes[np.isnan(magnitudes)] = NO_VALUE
    if records.classifications:
        status_codes[list(records.classifications)] = ACCEPTED
    if records.uncertainty is not None:
        status_codes[find_invalid_uncertainty(records.uncertainty)] = BAD_UNCERTAINTY
    status_codes[(records.horizon < 1) | (records.horizon > horizon)] = BAD_HORIZON
    status_codes[records.time == INVALID_TIME] = BAD_TIME
    return status_codes


def find_invalid_uncertainty(uncertainty: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask of the rows of `Records.uncertainty` that are invalid."""
    sd, lower, upper = uncertainty.T
    return (
        (sd < 0) | (np.isnan(lower) != np.isnan(upper)) | (abs(uncertainty) >= MAX_MAGNITUDE).any(1)
    )
