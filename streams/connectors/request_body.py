"""The body of `POST /readings`: its messages, and their order and duplicates within a series."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..feeds.formats import quote_non_finite
from ..schema.records import Records
from ..schema.time import NO_TIME

ORDER_KEY_DTYPE = np.dtype(
    [("time", "i8"), ("horizon", "i8"), ("value", "f8"), ("forecast", "f8"), ("is_outcome", "?")]
)
"""`is_outcome` marks a value or a label, as opposed to a record with only a prediction."""
_END_OF_TIME = np.iinfo(np.int64).max


def split_body(body: bytes, format_name: str | None) -> Iterator[tuple[int, bytes]]:
    """Yield the number, from 1, and the text of each message in `body`.

    `body` is one JSON document, a JSON array of messages, or one message per line.
    """
    document = _extract_document(body)
    if document is None and format_name not in (None, "native", "line"):
        # NaN or Infinity invalidates a document, which matters only if it spans several lines.
        first_line, _, other_lines = body.strip().partition(b"\n")
        if other_lines and _extract_document(quote_non_finite(first_line)) is None:
            document = _extract_document(quote_non_finite(body))
    if document is None:
        lines = enumerate(map(bytes.strip, io.BytesIO(body)), 1)
        return ((number, line) for number, line in lines if line)
    if document.startswith(b"[") and format_name != "senml":
        return enumerate(map(bytes, msgspec.json.decode(document, type=list[msgspec.Raw])), 1)
    return iter([(1, document)])


def build_order_keys(records: Records, payload_count: int) -> NDArray[Any]:
    """Return an `ORDER_KEY_DTYPE` row per payload. It is zero for a heartbeat."""
    keys = np.zeros(payload_count, ORDER_KEY_DTYPE)
    indices = records.message_index
    for name in ("time", "horizon", "value", "forecast"):
        keys[name][indices] = getattr(records, name)
    keys["is_outcome"][indices] = ~np.isnan(records.value)
    for row, classification in (records.classifications or {}).items():
        keys["is_outcome"][indices[row]] = getattr(classification, "label", None) is not None
    return keys


def order_payloads(
    series: Sequence[str], keys: NDArray[Any], payloads: Sequence[bytes]
) -> tuple[NDArray[np.intp], list[int]]:
    """Sort records by time within each series, and find the duplicates.

    The sort is stable, and a series keeps the positions that it had among the others. A prediction
    never moves behind an outcome that it preceded, so its interval cannot use that outcome. A
    series is left as it is if one of its records has no time, or if its outcomes are in order
    within each horizon, as in a backtest that is sorted by origin.

    Parameters
    ----------
    series : sequence of str
        The series of each payload.
    keys : ndarray
        The result of `build_order_keys`.
    payloads : sequence of bytes
        The native records.

    Returns
    -------
    order : ndarray
        The indices of the payloads to store, in order.
    duplicates : list of int
        The indices of the payloads that repeat an earlier one, which `order` leaves out.
    """
    id_by_name = {name: index for index, name in enumerate(dict.fromkeys(series))}
    series_ids = np.fromiter(map(id_by_name.__getitem__, series), np.intp, len(series))
    duplicates = _find_duplicates(series_ids, keys, payloads)
    rows = np.delete(np.arange(len(series)), duplicates)
    return rows[_sort_within_series(series_ids[rows], keys[rows])], duplicates


def _find_duplicates(
    series_ids: NDArray[np.intp], keys: NDArray[Any], payloads: Sequence[bytes]
) -> list[int]:
    """Return the rows with the series, time, horizon and numbers of an earlier row."""
    rows = np.flatnonzero((keys["time"] != NO_TIME) & (keys["horizon"] > 0))
    rows = rows[np.lexsort((keys["time"][rows], series_ids[rows]))]
    is_tied = (np.diff(series_ids[rows]) == 0) & (np.diff(keys["time"][rows]) == 0)
    candidates = np.union1d(rows[:-1][is_tied], rows[1:][is_tied])
    has_no_number = np.isnan(keys["value"]) & np.isnan(keys["forecast"])
    first_rows: dict[tuple[int, bytes, bytes], int] = {}
    duplicates = []
    for row in candidates.tolist():
        text = payloads[row] if has_no_number[row] else b""
        if first_rows.setdefault((series_ids[row], keys[row].tobytes(), text), row) != row:
            duplicates.append(row)
    return duplicates


def _sort_within_series(series_ids: NDArray[np.intp], keys: NDArray[Any]) -> NDArray[np.intp]:
    """Return the permutation that `order_payloads` describes."""
    times, horizons, is_outcome = keys["time"], keys["horizon"], keys["is_outcome"]
    outcomes = np.flatnonzero(is_outcome)
    outcomes = outcomes[np.lexsort((horizons[outcomes], series_ids[outcomes]))]
    earlier, later = outcomes[:-1], outcomes[1:]
    is_inverted = (
        (series_ids[later] == series_ids[earlier])
        & (horizons[later] == horizons[earlier])
        & (times[later] < times[earlier])
    )
    unsorted_ids = np.setdiff1d(series_ids[later[is_inverted]], series_ids[times == NO_TIME])
    order = np.arange(len(keys))
    rows = np.flatnonzero(np.isin(series_ids, unsorted_ids))
    rows = rows[np.argsort(series_ids[rows], kind="stable")]
    for series_rows in np.split(rows, np.flatnonzero(np.diff(series_ids[rows])) + 1):
        outcome_times = np.where(is_outcome[series_rows], times[series_rows], _END_OF_TIME)
        # A prediction sorts with the earliest of the outcomes that follow it.
        following_times = np.minimum.accumulate(outcome_times[::-1])[::-1]
        sort_times = np.where(is_outcome[series_rows], outcome_times, following_times)
        order[series_rows] = series_rows[np.argsort(sort_times, kind="stable")]
    return order


def _extract_document(body: bytes) -> bytes | None:
    """Return `body` without surrounding whitespace if it is one JSON document."""
    try:
        return bytes(msgspec.json.decode(body, type=msgspec.Raw))
    except ValueError, RecursionError:
        return None
