"""Detection of unsorted readings, and sorting by time."""

import polars as pl

from ..schema.time import INVALID_TIME, MAX_TIME_JUMP_NS

MIN_ROWS_PER_SERIES = 5
"""Tuned by inspection: a column with fewer rows per distinct label is not a series key."""

_TIME = pl.col("time")
_HAS_TIME = _TIME > INVALID_TIME


class TimeStepCounter:
    """Counts the forward, backward and zero time steps between consecutive rows of a series."""

    def __init__(self) -> None:
        self.forward_count = self.backward_count = self.zero_count = 0
        self._last_rows: list[pl.DataFrame] = []

    def add_block(self, block: pl.DataFrame) -> TimeStepCounter:
        """Count the steps in `block`, which has the columns `series` and `time`. Returns self."""
        rows = pl.concat([*self._last_rows, block.select("series", "time").filter(_HAS_TIME)])
        series_steps = rows.group_by("series").agg(
            _TIME.last(),
            forward=(_TIME.diff() > 0).sum(),
            backward=(_TIME.diff() < 0).sum(),
            zero=(_TIME.diff() == 0).sum(),
        )
        self.forward_count += int(series_steps["forward"].sum())
        self.backward_count += int(series_steps["backward"].sum())
        self.zero_count += int(series_steps["zero"].sum())
        self._last_rows = [series_steps.select("series", "time")]
        return self


def has_stacked_series(labels: pl.Series, time: pl.Series) -> bool:
    """Return whether each of `labels` has one long run of rows, and the runs overlap in `time`."""
    rows = pl.DataFrame({"label": labels, "time": time}).filter(_HAS_TIME)
    span = (_TIME.max() - _TIME.min()).cast(pl.Float64)
    spans = rows.group_by(pl.col("label").rle_id()).agg(span)["time"]
    has_one_run_per_label = (
        len(spans) == rows["label"].n_unique() <= len(rows) / MIN_ROWS_PER_SERIES
    )
    return has_one_run_per_label and spans.sum() > 1.5 * rows.select(span).item()


def sort_by_time(rows: pl.DataFrame) -> pl.DataFrame:
    """Sort `rows` stably by `time`, with forecasts before values among equal times.

    An isolated timestamp in the distant past goes last, where the engine rejects it. As the first
    row of its series, it would initialize the series' clock.
    """
    rows = rows.sort("time", "has_value", maintain_order=True)
    row_index = pl.int_range(pl.len())
    gap = _TIME.shift(-1) - _TIME
    is_early_outlier = (row_index == 0) & (gap > MAX_TIME_JUMP_NS) & (gap.shift(-1) < gap // 100)
    return rows.sort(
        is_early_outlier.over("series", _HAS_TIME).fill_null(False), maintain_order=True
    )


def has_lagging_series(rows: pl.DataFrame) -> bool:
    """Return whether a series is over a step behind the earlier `rows` for most of its readings."""
    readings = rows.filter(_HAS_TIME, "has_value").with_columns(latest_time=_TIME.cum_max())
    is_lagging = _TIME.shift(-1) < pl.col("latest_time")
    return bool((readings.group_by("series").agg(share=is_lagging.mean())["share"] > 0.5).any())


def interleave_series(rows: pl.DataFrame) -> pl.DataFrame:
    """Merge the series of `rows` by their latest reading's time, preserving the order within each.

    A forecast or a late label therefore stays behind the reading that it followed. A single
    timestamp in the future is ignored, because it would move the rest of its series to the end.
    """
    reading_time = pl.when(_HAS_TIME, "has_value").then(_TIME)
    next_time = reading_time.shift(-1).backward_fill()
    clock = reading_time.clip(upper_bound=next_time.fill_null(reading_time)).cum_max()
    return rows.sort(clock.forward_fill().over("series"), maintain_order=True)
