"""Decodes Driftband's native JSON records to columns."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...conformal.limits import MAX_FEATURES
from ..schema.records import MAX_NAME_LENGTH, Records, SparseFeatures
from ..schema.results import Rejection
from .label_decoder import decode_classifications
from .timestamps import TimestampParser

MAX_RECORD_BYTES = 256 * 1024
MAX_NESTING_DEPTH = 32
"""The depth limit for formats whose nested fields are read."""

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
_Features = Annotated[dict[str, float | None], msgspec.Meta(max_length=MAX_FEATURES)]


class _Record(msgspec.Struct, gc=False):
    series: _Name
    time: str | int | float | None = None
    value: float | None = np.nan
    forecast: float | None = np.nan
    forecast_sd: float | None = None
    forecast_lower: float | None = None
    forecast_upper: float | None = None
    horizon: Annotated[int, msgspec.Meta(ge=1, le=2**31)] = 1
    features: _Features | None = None
    cohort: _Name | None = None


_decode_record = msgspec.json.Decoder(_Record).decode


def decode_records(
    payloads: Sequence[bytes | None],
    arrival: NDArray[np.int64],
    timestamp_parser: TimestampParser | None = None,
) -> tuple[Records, list[Rejection]]:
    """Decode each payload to a record or a rejection, whose `message_index` is its index.

    Parameters
    ----------
    payloads : sequence of bytes or None
        JSON objects. None is a tombstone.
    arrival : ndarray
        The arrival time of each payload, in nanoseconds since 1970.
    timestamp_parser : TimestampParser, optional
        By default, a parser with no time zone.
    """
    records: list[_Record] = []
    rejections: list[Rejection] = []
    for payload in payloads:
        try:
            if payload is None:
                reason, detail = "tombstone", "the record has no value"
            elif len(payload) > MAX_RECORD_BYTES:
                reason, detail = "too_large", f"a record may have {MAX_RECORD_BYTES:,} bytes"
            else:
                records.append(_decode_record(payload))
                continue
        except msgspec.ValidationError as error:
            reason, detail = "bad_field", str(error)
        except (ValueError, RecursionError) as error:
            reason, detail = "bad_json", str(error)
        rejections.append(Rejection(len(records) + len(rejections), reason, detail))
    message_indices = np.arange(len(payloads))
    if rejections:
        message_indices = np.delete(
            message_indices, [rejection.message_index for rejection in rejections]
        )
    cohort = [record.cohort for record in records]
    series = [record.series for record in records]
    timestamps = [record.time for record in records]
    value = np.fromiter([record.value for record in records], np.float64, len(records))
    forecast = np.fromiter([record.forecast for record in records], np.float64, len(records))
    return Records(
        message_indices,
        series,
        (timestamp_parser or TimestampParser())(timestamps, series, arrival[message_indices]),
        arrival[message_indices],
        value,
        forecast,
        np.fromiter([record.horizon for record in records], np.int64, len(records)),
        SparseFeatures.from_objects([record.features for record in records]),
        cohort if any(cohort) else None,
        decode_classifications(payloads, message_indices, np.isnan(value) & np.isnan(forecast)),
        uncertainty=_build_uncertainty_matrix(records),
    ), rejections


def _build_uncertainty_matrix(records: list[_Record]) -> NDArray[np.float64] | None:
    if all(r.forecast_sd is r.forecast_lower is r.forecast_upper is None for r in records):
        return None
    return np.array([(r.forecast_sd, r.forecast_lower, r.forecast_upper) for r in records], float)
