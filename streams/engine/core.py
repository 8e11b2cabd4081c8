"""The engine: maps records to results, with no I/O, no clock and no dependence on batch size."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.base import BAND_DTYPE, Method, PendingPredictions, get_scoring_mask
from ...conformal.intervals.cohort import CohortMethod
from ...conformal.intervals.joint import JointBands
from ...conformal.numerics.time_bins import DAY_NS
from ...conformal.presets import create_method
from ...conformal.rows import Rows, StateComponent, Stateful, prefix_keys
from ...models.forecaster import Readings
from ...models.presets import create_forecaster
from ..schema.alerts import Alert
from ..schema.events import (
    ControlEvent,
    Flush,
    ModelUpdate,
    RemoteCohorts,
    SeriesLimit,
    SeriesReassigned,
    Tick,
)
from ..schema.records import Records
from ..schema.rejections import ACCEPTED, build_rejections
from ..schema.results import Rejection, Results, Table, concatenate_tables, interleave_tables
from .alerts.monitor import AlertMonitor
from .alerts.silence import MAX_TICK_NS
from .backlog_scorer import BacklogScorer
from .cohorts import CohortTracker
from .forecast_uncertainty import ForecastUncertainty, fill_quantile_midpoints
from .held_records import HeldRecords
from .label_sets import LabelSetProcessor
from .local_time import LocalTime
from .operation_planner import BatchPlan, OperationPlanner
from .reorder_buffer import find_idle_slots
from .result_tables import TableBuilder
from .series_registry import SeriesRegistry
from .settings import EngineSettings
from .validation import validate_records

_INTERVALS_PER_BATCH = 20_000
"""Tuned: amortizes the fixed cost of a batch, with little working memory."""
_NAME_OVERHEAD_BYTES = 300
"""Derived: a name of 100 characters as a Python object, a dict entry and a checkpoint copy."""


class PlannedBatch(NamedTuple):
    """A validated batch and its operations. The arrays have a row per record."""

    records: Records
    status_codes: NDArray[np.uint8]
    slots: NDArray[np.int32]
    cohorts: NDArray[np.int32]
    features: NDArray[np.float64]
    plan: BatchPlan
    clock_offsets: NDArray[Any]


def _create_interval_method(settings: EngineSettings) -> Method:
    if settings.method != "hopcpt":
        return create_method(settings.method, settings.alpha)
    from ...models.hopcpt.method import HopCPTMethod

    return HopCPTMethod(np.array(settings.alpha), settings.weights, settings.feedback)


class Engine(Stateful):
    """The state of one partition: a function of the settings and the ordered records and events.

    Parameters
    ----------
    settings : EngineSettings
        The horizon, alphas, forecaster, method and limits.
    method : Method, optional
        Replaces the interval method that `settings` names.
    """

    def __init__(self, settings: EngineSettings, method: Method | None = None) -> None:
        self.settings = settings
        self.registry = SeriesRegistry(settings.max_series)
        self.planner = OperationPlanner(settings.horizon)
        self.held_records = HeldRecords()
        self.backlog_scorer = BacklogScorer(settings, self.planner, Engine)
        self.local_time = LocalTime(settings.zone)
        self.forecaster = create_forecaster(settings.forecaster, settings.horizon)
        self.method = method or _create_interval_method(settings)
        self.monitor = AlertMonitor(settings)
        self.cohorts = CohortTracker(
            self.registry.cohort_names, self.method, self.monitor.groups, settings.horizon
        )
        self.classifiers = LabelSetProcessor(settings)
        self.uncertainty = ForecastUncertainty(settings.horizon)
        self.joint = settings.joint and JointBands(
            self.method.alphas, settings.horizon, copula=settings.joint == "copula"
        )
        self.pending_bands = Rows(BAND_DTYPE, len(settings.alpha))
        self.pending_contexts = Rows(self.method.context_dtype)
        self.pending_correction_contexts = Rows(self.method.correction_context_dtype)
        self.last_tick_ns = Rows(np.int64)

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            **prefix_keys("registry", self.registry),
            **prefix_keys("planner", self.planner),
            "planner.held_records": self.held_records,
            **prefix_keys("forecaster", self.forecaster),
            **prefix_keys("method", self.method),
            **prefix_keys("monitor", self.monitor),
            **prefix_keys("cohorts", self.cohorts),
            **prefix_keys("classifiers", self.classifiers),
            **prefix_keys("uncertainty", self.uncertainty),
            **prefix_keys("local_time", self.local_time),
            **(prefix_keys("joint", self.joint) if self.joint else {}),
            "pending.bands": self.pending_bands,
            "pending.contexts": self.pending_contexts,
            "pending.correction_contexts": self.pending_correction_contexts,
            "engine.last_tick_ns": self.last_tick_ns,
        }

    @property
    def batch_size(self) -> int:
        """The recommended number of records per call of `process_records`."""
        return max(1, _INTERVALS_PER_BATCH // (self.settings.horizon * len(self.settings.alpha)))

    @property
    def is_eviction_due(self) -> bool:
        """Whether new series need capacity that a `SeriesLimit` event may free."""
        return self.registry.is_eviction_due or self.classifiers.by_slot.has_rejected_series

    def get_series_names(self) -> Collection[str]:
        """Return a live view of the names of the series that have state."""
        return self.registry.series_names.indices.keys()

    def get_firing_alerts(self) -> list[Alert]:
        """Return the firing alerts as they were published. The caller must not modify them."""
        return self.monitor.get_firing_alerts()

    def get_pending_prediction_indices(self) -> NDArray[np.int32]:
        """Return the `prediction_index` of each interval that awaits its value."""
        indices = self.planner.calibrator_queues.array["queue"]["first"]
        pending = [indices[:0]]
        while len(indices := indices[indices > 0]):
            pending.append(indices)
            indices = self.planner.links.array["later"][indices]
        return np.concatenate(pending)

    def get_state_size_bytes(self) -> int:
        """Return the approximate size of the state, without serializing any of it."""
        components = self.get_state().values()
        array_bytes = sum(rows.array.nbytes for rows in components if isinstance(rows, Rows))
        name_bytes = _NAME_OVERHEAD_BYTES * self.registry.series_names.size
        return array_bytes + name_bytes + self.classifiers.get_size_bytes()

    def process_records(
        self, records: Records, rejections: Sequence[Rejection] | None = None
    ) -> Results:
        """Plan, forecast and calibrate one batch.

        Parameters
        ----------
        records : Records
            The decoded records.
        rejections : sequence of Rejection, optional
            The decoder's rejections, which are merged into the results.
        """
        batch = self.plan_batch(records)
        return self.calibrate_batch(batch, self.forecast_batch(batch), rejections or ())

    def plan_batch(self, records: Records) -> PlannedBatch:
        """Validate `records`, register their series, and plan the operations: stage 1 of 3."""
        if records.uncertainty is not None:
            forecast = fill_quantile_midpoints(records.forecast, records.uncertainty)
            records = records._replace(forecast=forecast)
        status_codes = validate_records(records, self.settings.horizon)
        slots = self.registry.assign_slots(records.series, status_codes)
        if records.heartbeats:
            self.registry.mark_active(records.heartbeats)
        return self._plan_registered(records, slots, status_codes, slots, is_flush=False)

    def _plan_registered(
        self,
        records: Records,
        slots: NDArray[np.int32],
        status_codes: NDArray[np.uint8],
        resumed_slots: NDArray[np.int32],
        is_flush: bool,
    ) -> PlannedBatch:
        """Plan the held records of `resumed_slots`, then `records`; hold those that must wait."""
        held_count = 0
        if held := self.held_records.pop_records(resumed_slots):
            held_records, held_slots = held
            held_count = len(held_slots)
            records = held_records.append_rows(records)
            slots = np.concatenate((held_slots, slots))
            status_codes = np.concatenate((np.full(held_count, ACCEPTED, np.uint8), status_codes))
        pooled_mask = np.full(len(slots), isinstance(self.method, CohortMethod))
        if records.cohort is not None:
            pooled_mask |= np.fromiter(map(bool, records.cohort), np.bool_, len(slots))
        plan = self.planner.plan_operations(
            records, slots, status_codes, pooled_mask, held_count, is_flush
        )
        if plan.order is not None:
            held_rows = np.delete(np.arange(len(slots)), plan.order)
            self.held_records.add_records(records.select_rows(held_rows), slots[held_rows])
            records = records.select_rows(plan.order)
            slots, status_codes = slots[plan.order], status_codes[plan.order]
        features = self.registry.build_feature_matrix(records.features, slots, status_codes)
        cohorts = self.registry.assign_cohorts(records.cohort, slots, status_codes)
        plan.operations["cohort_horizon_index"] = self.cohorts.flatten_indices(
            cohorts[plan.operations["record_index"]], plan.operations["horizon"]
        )
        in_order_mask = (status_codes == ACCEPTED) & ~plan.late_mask
        clock_offsets = self.local_time.compute_offsets(
            slots, plan.time, records.value, in_order_mask, plan.operations
        )
        return PlannedBatch(records, status_codes, slots, cohorts, features, plan, clock_offsets)

    def forecast_batch(self, batch: PlannedBatch) -> Table:
        """Write the forecaster's output into the operations of `batch`: stage 2 of 3.

        Only `batch` and the forecaster are modified, so this may run in a thread while the rest of
        the engine is read.

        Returns
        -------
        Table
            The forecaster's additional columns, with the rows of `Results.intervals`.
        """
        operations, time, cadence = batch.plan.operations, batch.plan.time, batch.plan.cadence
        rows = np.flatnonzero(cadence)
        readings = Readings(
            batch.slots[rows],
            time[rows],
            cadence[rows],
            batch.records.value[rows],
            batch.features[rows],
        )
        forecasts = self.forecaster.forecast_with_offsets(
            readings, self.settings.horizon, batch.clock_offsets.take(rows)
        )
        forecast_mask = operations["should_predict"] & ~operations["is_supplied"]
        operations["forecast"][forecast_mask] = forecasts.value.ravel()
        if forecasts.spread is not None:
            operations["spread"][forecast_mask] = forecasts.spread.ravel()
        details: Table = {}
        for name, values in (forecasts.details or {}).items():
            column = np.full(len(operations), np.nan if values.dtype.kind == "f" else None)
            column[forecast_mask] = values.ravel()
            details[name] = column[operations["should_predict"]].repeat(len(self.settings.alpha))
        return details

    def calibrate_batch(
        self, batch: PlannedBatch, details: Table, rejections: Sequence[Rejection]
    ) -> Results:
        """Issue and score intervals and label sets, and update the alerts: stage 3 of 3.

        Parameters
        ----------
        batch : PlannedBatch
            The output of `plan_batch`.
        details : Table
            The output of `forecast_batch`.
        rejections : sequence of Rejection
            The decoder's rejections, which are merged into the results.
        """
        records = batch.records
        operations = batch.plan.operations
        outcomes = self._run_method(batch)
        record_columns = {
            "message_index": records.message_index,
            "slot": batch.slots,
            "cohort_index": batch.cohorts,
        }
        tables = TableBuilder(record_columns, self.registry.series_names, self.method.alphas)
        intervals = tables.build_intervals(operations, outcomes) | details
        scored = tables.build_scored(operations, outcomes, get_scoring_mask(operations))
        if self.joint:
            joint_bands, joint_scores = self.joint.compute_bands(operations, outcomes, batch.slots)
            intervals |= joint_bands
            scored |= joint_scores
        scored["rank"] = self.cohorts.compute_ranks(scored, len(self.settings.alpha))
        scored["late"] = batch.plan.late_mask[scored["record_index"]]
        scored["target_time"] = batch.plan.target_time[scored["record_index"]].view("M8[ns]")
        rejections = [*rejections, *build_rejections(batch.status_codes, records.message_index)]
        results = Results(
            intervals,
            self._merge_backlog(scored, batch.plan.backlog, tables),
            rejections,
            [],
            expired_forecast_count=batch.plan.expired_forecast_count,
        )
        if records.classifications:
            label_sets, scored_label_sets, set_rejections = self.classifiers.process_records(
                records, batch.slots, batch.status_codes, tables
            )
            results = results._replace(label_sets=label_sets, scored_label_sets=scored_label_sets)
            results.rejections.extend(set_rejections)
            # The grouping of alerts depends on their order, which must be that of the input.
            scored = interleave_tables(scored, scored_label_sets)
        results.rejections.sort()
        results.alerts.extend(self.monitor.process_scored(scored, self.registry))
        return results

    def apply_event(self, event: ControlEvent) -> Results:
        """Apply `event` between two batches. Raises `CheckpointError` if its kind is unknown."""
        match event.decode():
            case Tick(now_ns):
                return self._process_tick(now_ns)
            case Flush():
                return self.release_held_readings()
            case ModelUpdate(weights):
                self.method.load_model(weights)
            case RemoteCohorts(summary):
                self.cohorts.merge_summary(summary)
            case SeriesReassigned(series):
                slots = self.registry.series_names.find_indices(series)
                self.reset_series(slots[slots >= 0])
            case SeriesLimit(series_count):
                clocks = self._get_clocks()
                slots = np.union1d(
                    self.registry.select_evictions(series_count, clocks),
                    self.classifiers.select_evictions(clocks, self.registry.idle_ns.array),
                )
                results = self.release_held_readings(slots.astype(np.int32))
                return results._replace(evicted_series=self._remove_series(slots, results.alerts))
        return self.process_records(Records.create_empty())

    def release_held_readings(self, slots: NDArray[np.int32] | None = None) -> Results:
        """Process the readings that wait for earlier ones, of `slots` or of all series."""
        batch = self._plan_registered(
            Records.create_empty(),
            np.empty(0, np.int32),
            np.empty(0, np.uint8),
            self.held_records.slots if slots is None else slots,
            is_flush=True,
        )
        return self.calibrate_batch(batch, self.forecast_batch(batch), ())

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Delete all state of the series in `slots`, and free the slots."""
        self.held_records.pop_records(slots)
        self.backlog_scorer.drop_runs(slots.tolist())
        self.method.reset_calibrators(self.planner.release_series(slots))
        self.forecaster.reset_series(slots)
        self.local_time.reset_series(slots)
        self.uncertainty.reset_series(slots)
        if self.joint:
            self.joint.reset_series(slots)
        self.cohorts.reset_series(slots)
        self.classifiers.reset_series(slots)
        self.monitor.reset_series(slots)
        self.registry.reset_series(slots)
        self.cohorts.reset_cohorts(self.registry.remove_empty_cohorts())

    def _process_tick(self, now_ns: int) -> Results:
        """Release overdue readings, update the silence alerts, and delete expired series."""
        last_tick_ns = self.last_tick_ns.reach(1)
        elapsed_ns = max(now_ns - int(last_tick_ns[0]), 0) if last_tick_ns[0] else 0
        last_tick_ns[0] = now_ns
        held_slots = np.unique(self.held_records.slots)
        results = self.release_held_readings(
            find_idle_slots(self.planner.series.array, held_slots, elapsed_ns)
        )
        self.backlog_scorer.drop_idle_runs()
        # A longer gap is downtime, a backlog or a step of the host clock.
        running_ns = min(elapsed_ns, MAX_TICK_NS)
        clocks = self._get_clocks()
        results.alerts.extend(self.monitor.process_tick(now_ns, running_ns, clocks, self.registry))
        timeout_ns = self.settings.expire_days * DAY_NS
        slots = self.registry.advance_idle_times(running_ns, timeout_ns, clocks)
        return results._replace(expired_series=self._remove_series(slots, results.alerts))

    def _remove_series(self, slots: NDArray[np.intp], alerts: list[Alert]) -> list[str]:
        """Delete the series in `slots`, add their resolutions to `alerts`, and return the names."""
        names = self.registry.series_names[slots].tolist()
        alerts += self.monitor.expire_alerts(slots, int(self.last_tick_ns.reach(1)[0]))
        self.reset_series(slots)
        return names

    def _merge_backlog(self, scored: Table, backlog: NDArray[Any], tables: TableBuilder) -> Table:
        """Return `scored` with the rows of the late readings in `backlog`, in input order."""
        if not len(backlog):
            return scored
        late = self.backlog_scorer.score_backlog(backlog)
        late |= tables.build_record_columns(late["message_index"])
        merged = concatenate_tables([scored, late])
        order = np.argsort(merged["record_index"], kind="stable")
        return {name: column[order] for name, column in merged.items()}

    def _get_clocks(self) -> NDArray[Any]:
        """Return the `SeriesClock` of every slot."""
        slot_count = self.registry.series_names.size
        return self.classifiers.merge_clocks(self.planner.series.reach(slot_count)["clock"])

    def _run_method(self, batch: PlannedBatch) -> NDArray[Any]:
        """Run the interval method, and return `OUTCOME_DTYPE[operation, alpha]`."""
        plan = batch.plan
        pending = PendingPredictions(
            self.pending_bands.reach(plan.prediction_capacity),
            self.pending_contexts.reach(plan.prediction_capacity),
            self.pending_correction_contexts,
        )
        keys = self.method.get_feature_keys()
        features = batch.features if keys is None else batch.records.features.to_matrix(keys)
        original_forecasts = self.uncertainty.apply_spreads(
            plan.operations, batch.slots, batch.records.uncertainty
        )
        outcomes = self.method.run_operations(plan.operations, features, pending)
        if original_forecasts is not None:
            is_recentered = ~np.isnan(original_forecasts)
            np.copyto(outcomes["forecast"].T, original_forecasts, where=is_recentered)
        return outcomes
