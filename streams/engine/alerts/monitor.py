"""Turns an engine's scored readings and ticks into alerts."""

from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ....conformal.drift.detectors import (
    DETECTOR_INPUT_DTYPE,
    FIRING,
    INACTIVE,
    PENDING,
    DetectorTransition,
    DriftDetectors,
)
from ....conformal.rows import StateComponent, Stateful, prefix_keys
from ...schema.alerts import ALERT_KINDS, COVERAGE_HIGH, COVERAGE_LOW, ERROR_SHIFT, SILENT, Alert
from ...schema.results import Table
from ..series_registry import SeriesRegistry
from ..settings import EngineSettings
from .grouping import AlertGrouper
from .messages import describe_drift, describe_silence
from .silence import SilenceDetector

_KIND_OF_TEST = (COVERAGE_LOW, COVERAGE_HIGH, ERROR_SHIFT, ERROR_SHIFT, ERROR_SHIFT)
_DETECTION_DELAY_OF_TEST = (300, 300, 60, 60, 60)
"""Tuned. The approximate number of readings that each test needs to detect a mild fault."""
_PREFERRED_ALPHA = 0.1


class AlertMonitor(Stateful):
    """Drift detection, silence detection and grouping for one engine.

    Parameters
    ----------
    settings : EngineSettings
        Of several alphas, only the one nearest to 0.1 is monitored.
    """

    def __init__(self, settings: EngineSettings) -> None:
        alpha = min(settings.alpha, key=lambda alpha: abs(np.log(alpha / _PREFERRED_ALPHA)))
        self.detectors = DriftDetectors(alpha, settings.false_alert_every)
        self.silence = SilenceDetector()
        self.groups = AlertGrouper()

    @override
    def get_state(self) -> dict[str, StateComponent]:
        return {
            **prefix_keys("detectors", self.detectors),
            **prefix_keys("silence", self.silence),
            **prefix_keys("groups", self.groups),
        }

    def get_firing_alerts(self) -> list[Alert]:
        """Return the firing alerts as they were published. The caller must not modify them."""
        return self.groups.get_firing_alerts()

    def process_scored(self, scored: Table, registry: SeriesRegistry) -> list[Alert]:
        """Update the drift detectors with a batch's `Results.scored`, and return the new alerts.

        For a row with no `value`, such as a label set, only coverage is monitored.
        """
        monitored_mask = scored["has_interval"] & (scored["alpha"] == self.detectors.alpha)
        rows = np.flatnonzero(monitored_mask & (scored["status"] == "calibrated"))
        readings = np.empty(len(rows), DETECTOR_INPUT_DTYPE)
        for name in DETECTOR_INPUT_DTYPE.names or ():
            readings[name] = scored[name][rows] if name in scored else np.nan
        slots = readings["slot"]
        cohorts = scored["cohort_index"][rows] + 1

        # A series counts towards its cohort from its own row on, regardless of batch boundaries.
        member_cohorts = self.groups.members.reach(registry.series_names.size)["cohort"]
        join_rows = np.flatnonzero(member_cohorts[slots] != cohorts)
        alerts = []
        start = 0
        for transition in self.detectors.update_detectors(readings):
            stop = int(np.searchsorted(join_rows, transition.row, "right"))
            member_cohorts[slots[join_rows[start:stop]]] = cohorts[join_rows[start:stop]]
            start = stop
            alerts += self._apply_transition(transition, readings[transition.row], registry)
        member_cohorts[slots[join_rows[start:]]] = cohorts[join_rows[start:]]
        return alerts

    def process_tick(
        self, now_ns: int, elapsed_ns: int, clocks: NDArray[Any], registry: SeriesRegistry
    ) -> list[Alert]:
        """Update the silence detectors and the groups, and return the new alerts.

        Parameters
        ----------
        now_ns, elapsed_ns : int
            The time of this tick, and the running time since the previous one.
        clocks : ndarray of SeriesClock
            Per slot.
        registry : SeriesRegistry
            Its `idle_ns` must not yet have been advanced for this tick.
        """
        received_mask = registry.idle_ns.array < 0
        member_cohorts = self.groups.members.reach(len(received_mask))["cohort"]
        member_cohorts[received_mask] = (
            registry.cohort_indices.reach(len(received_mask))[: len(received_mask)][received_mask]
            + 1
        )
        transitions = self.silence.process_tick(elapsed_ns, received_mask, clocks)
        alerts = []
        for slot, state, _ in transitions:
            if state != INACTIVE:
                self.groups.mark_pending(slot, SILENT, now_ns)
        for slot, state, silence_ns in transitions:
            if state == FIRING:
                interval_ns = int(clocks[slot]["cadence"]["sampling_interval_ns"])
                evidence = describe_silence(registry.series_names[slot], silence_ns, interval_ns)
                alerts += self.groups.fire_alert(
                    slot, SILENT, now_ns, silence_ns, evidence, registry
                )
            elif state == INACTIVE:
                alerts += self.groups.resolve_alert(slot, SILENT, now_ns)
        return alerts + self.groups.process_tick(now_ns, elapsed_ns)

    def reset_series(self, slots: NDArray[np.integer]) -> None:
        """Delete the state of `slots`. Call `expire_alerts` first."""
        for component in (self.detectors, self.silence, self.groups):
            component.reset_series(slots)

    def expire_alerts(self, slots: NDArray[np.integer], now_ns: int) -> list[Alert]:
        """Resolve the alerts of series that are about to be deleted."""
        return [
            alert
            for slot in slots.tolist()
            for kind in range(len(ALERT_KINDS))
            for alert in self.groups.resolve_alert(slot, kind, now_ns, expired=True)
        ]

    def _apply_transition(
        self, transition: DetectorTransition, reading: Any, registry: SeriesRegistry
    ) -> list[Alert]:
        slot = int(reading["slot"])
        time = int(reading["time"])
        kind = _KIND_OF_TEST[transition.test]
        if transition.state == PENDING:
            self.groups.mark_pending(slot, kind, time)
            return []
        if transition.state == INACTIVE:
            return self.groups.resolve_alert(slot, kind, time)
        evidence = describe_drift(registry.series_names[slot], transition)
        window_ns = _DETECTION_DELAY_OF_TEST[transition.test] * max(
            transition.sampling_interval_ns, 1
        )
        return self.groups.fire_alert(slot, kind, time, window_ns, evidence, registry)
