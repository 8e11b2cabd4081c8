"""Scores late readings from the readings before them, in an engine of their own.

A series' own calibrators have seen values later than a late reading, so they cannot give it a
band. Each run of late readings becomes a temporary series of a second engine instead, which first
replays the readings that preceded the run. That engine is only a cache, and is not stored: the
planner passes a whole run again whenever it is not cached, and the result is the same.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.cohort import COHORT_RULES
from ..schema.records import Records, SparseFeatures
from ..schema.results import Results, Table, concatenate_tables, filter_rows
from .operation_planner import OperationPlanner
from .series_registry import SeriesRegistry
from .settings import EngineSettings

MAX_CACHED_CALIBRATORS = 10_000
"""Past this many, the least recently used runs are dropped, to be rebuilt if they continue."""


class _Engine(Protocol):
    registry: SeriesRegistry

    @property
    def batch_size(self) -> int: ...
    def process_records(self, records: Records) -> Results: ...
    def reset_series(self, slots: NDArray[np.integer]) -> None: ...


class BacklogScorer:
    """Turns `BatchPlan.backlog` into rows of `Results.scored`.

    Parameters
    ----------
    settings : EngineSettings
        Of the main engine. Other series and trained models may hold later values, so a cohort
        method and HopCPT are replaced by ACI, and any forecaster but `last` by the built-in one.
    planner : OperationPlanner
        Of the main engine. Its `cached_run_ids` are kept up to date.
    create_engine : callable
        Returns a new engine, given its settings.
    """

    def __init__(
        self,
        settings: EngineSettings,
        planner: OperationPlanner,
        create_engine: Callable[[EngineSettings], _Engine],
    ) -> None:
        self._settings, self._planner, self._create_engine = settings, planner, create_engine
        self._cached_names: dict[int, str] = {}
        """By slot, the temporary series of its unfinished run, least recently used first."""
        self._recently_used_slots: set[int] = set()

    def score_backlog(self, backlog: NDArray[Any]) -> Table:
        """Return the scored rows of the late readings in `backlog`, a `BacklogReading` array.

        Their `message_index` is the reading's record index. The caller replaces the columns that
        identify the series.
        """
        backlog = backlog[~np.isnan(backlog["value"])]  # A migrated history starts with one such.
        slots, run_ids = backlog["slot"].tolist(), backlog["run_id"].tolist()
        names = [f"{slot} {run_id}" for slot, run_id in zip(slots, run_ids, strict=True)]
        records = Records(
            backlog["record_index"].astype(np.int64),
            names,
            backlog["time"].copy(),
            backlog["time"].copy(),
            backlog["value"].copy(),
            backlog["forecast"].copy(),
            np.ones(len(backlog), np.int64),
            SparseFeatures.create_empty(len(backlog)),
        )
        tables, batch_size = [], self._engine.batch_size
        for start in range(0, len(backlog), batch_size):
            rows = np.arange(start, min(start + batch_size, len(backlog)))
            scored = self._engine.process_records(records.select_rows(rows)).scored
            tables.append(filter_rows(scored, scored["message_index"] >= 0))
            self._cache_runs(slots[start : start + batch_size], names[start : start + batch_size])
        self._drop_ended_runs(set(slots))
        scored = concatenate_tables(tables)
        late_readings = backlog[backlog["record_index"] >= 0]
        rows = np.searchsorted(late_readings["record_index"], scored["message_index"])
        _widen_bands(scored, late_readings[rows])
        return _mark_late(scored)

    def drop_idle_runs(self) -> None:
        """Free the cached runs that have not been continued since the previous call."""
        self.drop_runs(
            [slot for slot in self._cached_names if slot not in self._recently_used_slots]
        )
        self._recently_used_slots.clear()

    def drop_runs(self, slots: list[int]) -> None:
        """Free the cached runs of the series in `slots`."""
        slots = [slot for slot in slots if slot in self._cached_names]
        self._planner.cached_run_ids.array[slots] = 0
        self._delete_series([self._cached_names.pop(slot) for slot in slots])

    @functools.cached_property
    def _engine(self) -> _Engine:
        settings = self._settings
        is_shared = settings.method in (*COHORT_RULES, "hopcpt")
        return self._create_engine(
            EngineSettings(
                horizon=settings.horizon,
                alpha=settings.alpha,
                joint=settings.joint,
                zone=settings.zone,
                method="aci" if is_shared else settings.method,
                forecaster="last" if settings.forecaster == "last" else "builtin",
            )
        )

    def _cache_runs(self, slots: list[int], names: list[str]) -> None:
        """Record the latest run of each of `slots`, and delete the runs that those replace."""
        replaced_names = []
        for name, slot in dict(zip(names, slots, strict=True)).items():
            previous_name = self._cached_names.pop(slot, name)
            if previous_name != name:
                replaced_names.append(previous_name)
            self._cached_names[slot] = name
        self._delete_series(replaced_names)

    def _drop_ended_runs(self, used_slots: set[int]) -> None:
        self._recently_used_slots |= used_slots
        run_ends = self._planner.histories.array["run_end"]
        self.drop_runs([slot for slot in used_slots if not run_ends[slot]])
        excess_count = len(self._cached_names) - MAX_CACHED_CALIBRATORS // self._settings.horizon
        if excess_count > 0:
            self.drop_runs(list(self._cached_names)[:excess_count])

    def _delete_series(self, names: list[str]) -> None:
        if names:
            self._engine.reset_series(self._engine.registry.series_names.find_indices(names))


def _widen_bands(scored: Table, readings: NDArray[Any]) -> None:
    """Widen, in place, the bands of readings that are further ahead than their horizon says."""
    scales = (1 + (readings["step_count"] - 1) / scored["horizon"]) ** readings["growth_exponent"]
    rows = np.flatnonzero((scales > 1) & np.isfinite(scored["upper"] - scored["lower"]))
    margins = (scales[rows] - 1) * (scored["upper"][rows] - scored["lower"][rows]) / 2
    for name in scored.keys() & {"lower", "joint_lower"}:
        scored[name][rows] -= margins
    for name in scored.keys() & {"upper", "joint_upper"}:
        scored[name][rows] += margins
    values = scored["value"][rows]
    scored["covered"][rows] = (scored["lower"][rows] <= values) & (values <= scored["upper"][rows])


def _mark_late(scored: Table) -> Table:
    """Flag the rows as late, and give a reading with none before it an unbounded band."""
    is_unbounded = ~scored["has_interval"] & (scored["horizon"] == 1)
    scored["lower"][is_unbounded], scored["upper"][is_unbounded] = -np.inf, np.inf
    scored["coverage"][is_unbounded] = 1.0
    row_count = len(is_unbounded)
    return scored | {
        "has_interval": scored["has_interval"] | is_unbounded,
        "covered": scored["covered"] | is_unbounded,
        "rank": np.full(row_count, np.nan),
        "late": np.ones(row_count, np.bool_),
    }
