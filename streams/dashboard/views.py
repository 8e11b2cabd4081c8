"""The dashboard's JSON views of one worker's partitions, and how overviews of workers are merged.

Workers of different versions exchange these views, so their keys are fixed.
"""

import heapq
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from ..engine import Engine
from ..engine.alerts.monitor import AlertMonitor
from ..engine.settings import EngineSettings
from ..schema.alerts import Alert
from ..schema.results import Results
from .chart_buffers import ChartBuffers, ReadingOutcomes
from .timeline import CoverageTimeline

type JsonObject = dict[str, Any]

MAX_TOTAL_POINTS = 800_000
"""A worker's charts share this many points, though none gets fewer than `SPARKLINE_POINTS`."""
SPARKLINE_POINTS = 25
COVERAGE_BINS = 100
MAX_REJECTS = 20
_RATE_WINDOW_S = 10
_TIMELINE_RETENTION_S = 86_400
_WARMING_SORT_KEY = 2
"""Above every coverage, so that series without one are listed last."""


class DashboardViews:
    """Accumulates committed results, and builds the overview and the view of each series.

    Parameters
    ----------
    engines : mapping of int to Engine
        A live mapping of the partitions that this worker serves. They are only read.
    settings : EngineSettings
        The views show the alpha that alerts monitor.
    """

    depth = 32 * SPARKLINE_POINTS
    """Points per chart. It is halved as series are added."""
    max_listed = 50
    """The maximum number of series, and of alerts, in an overview."""

    def __init__(self, engines: Mapping[int, Engine], settings: EngineSettings) -> None:
        self.engines = engines
        self.alpha = AlertMonitor(settings).detectors.alpha
        self.chart_buffers: dict[int, ChartBuffers] = defaultdict(
            lambda: ChartBuffers(self.depth, self.alpha)
        )
        self.reading_count = 0
        self.rejection_counts: Counter[str] = Counter()
        self.fired_counts: Counter[str] = Counter()
        self.rejects: deque[JsonObject] = deque(maxlen=MAX_REJECTS)
        self.resolved_alerts: deque[Alert] = deque(maxlen=4 * self.max_listed)
        self.timeline = CoverageTimeline(_TIMELINE_RETENTION_S)
        self._rate_samples = deque([(time.monotonic(), 0)], maxlen=_RATE_WINDOW_S)
        """Pairs of time and `reading_count`, at least a second apart."""

    def add_results(self, partition: int, results: Results) -> None:
        """Add the committed `results` of `partition`."""
        for revoked_partition in self.chart_buffers.keys() - self.engines.keys():
            del self.chart_buffers[revoked_partition]
        slot_count = sum(engine.registry.series_names.size for engine in self.engines.values())
        while self.depth > SPARKLINE_POINTS and self.depth * slot_count > MAX_TOTAL_POINTS:
            self.depth //= 2
        buffers = self.chart_buffers[partition]
        buffers.reduce_depth(self.depth)
        outcomes = buffers.add_results(results)
        self._update_timeline(outcomes)
        self.reading_count += len(outcomes.time_ns)
        if time.monotonic() > self._rate_samples[-1][0] + 1:
            self._rate_samples.append((time.monotonic(), self.reading_count))
        self.rejection_counts.update(rejection.reason for rejection in results.rejections)
        for alert in results.alerts:
            if alert["state"] == "firing":
                self.fired_counts[alert["kind"]] += 1
            else:
                self.resolved_alerts.append(alert)

    def get_series_count(self) -> int:
        """Return the number of series that have state."""
        return sum(len(engine.get_series_names()) for engine in self.engines.values())

    def get_firing_alerts(self) -> list[Alert]:
        """Return the firing alerts of every partition."""
        return [alert for engine in self.engines.values() for alert in engine.get_firing_alerts()]

    def get_coverages(self) -> NDArray[np.float64]:
        """Return the coverage of every calibrated series."""
        by_partition = [self._get_coverage(*self._sync_buffers(p)) for p in self.engines]
        coverages = np.concatenate([[], *by_partition])
        return coverages[~np.isnan(coverages)]

    def build_overview(self, search: str = "") -> JsonObject:
        """Return totals, alerts, rejects, and the worst series that match `search`."""
        firing_alerts = self.get_firing_alerts()
        match_count = 0
        candidates: list[JsonObject] = []
        for partition in self.engines:
            partition_match_count, rows = self._find_worst_series(partition, search)
            match_count += partition_match_count
            candidates += rows
        worst_rows = heapq.nsmallest(self.max_listed, candidates, _get_sort_key)
        for row in worst_rows:
            buffer = self.chart_buffers[row["partition"]].points
            points = buffer.get_records(row.pop("slot"))[-SPARKLINE_POINTS:]
            row["values"] = points["value"].tolist()
            row["misses"] = np.flatnonzero(points["has_interval"] & ~points["covered"]).tolist()
        window_start_s, start_count = self._rate_samples[0]
        window_s = max(time.monotonic() - window_start_s, 1)
        return {
            "alpha": self.alpha,
            "workers": 1,
            "series": self.get_series_count(),
            "matches": match_count,
            "readings": self.reading_count,
            "readings_per_s": (self.reading_count - start_count) / window_s,
            "firing": sum("series" in alert for alert in firing_alerts),
            "groups": list({_get_alert_key(a) for a in firing_alerts if "series" not in a}),
            "fired": self.fired_counts.total(),
            "refused": dict(self.rejection_counts),
            "served": list(self.engines),
            "histogram": np.histogram(self.get_coverages(), COVERAGE_BINS, (0, 1))[0].tolist(),
            "timeline": self.timeline.to_columns(),
            "worst": worst_rows,
            "alerts": _select_alerts([*firing_alerts, *self.resolved_alerts], self.max_listed),
            "rejects": list(self.rejects),
        }

    def build_series_view(
        self, name: str, after_s: float | None = None, max_points: int = 0
    ) -> JsonObject | None:
        """Return the chart, coverage and alerts of a series, or None if no engine has it.

        Parameters
        ----------
        name : str
            The series.
        after_s : float, optional
            Include only readings later than this, in seconds since 1970.
        max_points : int, optional
            Include at most this many of the latest readings. By default all that are buffered.
        """
        for partition, engine in self.engines.items():
            registry = engine.registry
            if (slot := registry.series_names.indices.get(name)) is None:
                continue
            buffers, slots = self._sync_buffers(partition, slot)
            alerts = (*self.resolved_alerts, *_get_active_alerts(engine))
            return {
                "series": name,
                "cohort": registry.cohort_names[registry.cohort_indices.array[slot]] or None,
                "coverage": self._get_coverage(buffers, slots)[0],
                "alerts": [alert for alert in alerts if alert.get("series") == name],
            } | buffers.build_chart(slot, -np.inf if after_s is None else after_s, max_points)
        return None

    def _update_timeline(self, outcomes: ReadingOutcomes) -> None:
        """Count `outcomes` at the current time, because the series' clocks need not agree."""
        self.timeline.add_count(
            int(time.time()), int(outcomes.calibrated_mask.sum()), int(outcomes.covered_mask.sum())
        )

    def _get_coverage(self, buffers: ChartBuffers, slots: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return the recent coverage of `slots`, or NaN where a series is not calibrated."""
        coverages = buffers.points.get_latest_field("coverage", slots).astype(float).round(3)
        return np.where(buffers.scored_counts.array[slots] > 0, coverages, np.nan)

    def _get_priority_alerts(self, engine: Engine) -> list[Alert]:
        """Return the alerts whose series are listed first."""
        return _get_active_alerts(engine)

    def _sync_buffers(
        self, partition: int, slot: int | None = None
    ) -> tuple[ChartBuffers, NDArray[np.intp]]:
        """Register the engine's series in `slot`, or in all slots; return the buffers and slots."""
        buffers = self.chart_buffers[partition]
        names = self.engines[partition].registry.series_names
        slots = np.arange(names.size) if slot is None else np.array([slot])
        buffers.register_series(slots, names[slots])
        return buffers, slots

    def _find_worst_series(self, partition: int, search: str) -> tuple[int, list[JsonObject]]:
        """Return how many series match `search`, and list rows for the worst `max_listed`."""
        engine = self.engines[partition]
        registry = engine.registry
        buffers, slots = self._sync_buffers(partition)
        slots_by_name = registry.series_names.indices
        match_mask = np.not_equal(buffers.names[slots], np.array(None))
        if search:
            cohort_indices = _search_names(registry.cohort_names.indices, search)
            match_mask &= np.isin(registry.cohort_indices.array[slots], cohort_indices)
            match_mask[_search_names(slots_by_name, search)] = True
        alert_kinds: dict[int, set[str]] = defaultdict(set)
        for alert in self._get_priority_alerts(engine):
            if (name := alert.get("series")) in slots_by_name:
                alert_kinds[slots_by_name[name]].add(alert["kind"])
        coverages = self._get_coverage(buffers, slots)
        sort_keys = np.nan_to_num(coverages, nan=_WARMING_SORT_KEY)
        sort_keys[list(alert_kinds)] -= _WARMING_SORT_KEY + 1
        matching_slots = slots[match_mask]
        order = np.argsort(sort_keys[matching_slots], stable=True)[: self.max_listed]
        rows = [
            {
                "series": buffers.names[slot],
                "coverage": None if np.isnan(coverages[slot]) else float(coverages[slot]),
                "alerts": sorted(alert_kinds[slot]),
                "partition": partition,
                "slot": slot,
            }
            for slot in matching_slots[order].tolist()
        ]
        return len(matching_slots), rows


def merge_overviews(overviews: list[JsonObject]) -> JsonObject:
    """Return the overview of all workers, given at least one result of `build_overview`."""

    def sum_field(name: str) -> Any:
        return sum(overview[name] for overview in overviews)

    def concatenate_field(name: str) -> list[Any]:
        return [item for overview in overviews for item in overview[name]]

    timeline = CoverageTimeline()
    rejection_counts: Counter[str] = Counter()
    for overview in overviews:
        timeline.add_counts(**overview["timeline"])
        rejection_counts.update(overview["refused"])
    rejects = sorted(concatenate_field("rejects"), key=lambda reject: reject["time"])
    additive_fields = ("workers", "series", "matches", "readings", "readings_per_s", "fired")
    return {name: sum_field(name) for name in additive_fields} | {
        "alpha": overviews[0]["alpha"],
        "firing": sum_field("firing") + len(set(concatenate_field("groups"))),
        "refused": dict(rejection_counts),
        "served": sorted(set(concatenate_field("served"))),
        "histogram": np.sum([overview["histogram"] for overview in overviews], 0),
        "timeline": timeline.to_columns(),
        "worst": sorted(concatenate_field("worst"), key=_get_sort_key)[: DashboardViews.max_listed],
        "alerts": _select_alerts(concatenate_field("alerts"), DashboardViews.max_listed),
        "rejects": rejects[-MAX_REJECTS:],
    }


def encode_json(content: Any) -> bytes:
    """Encode `content`, including NumPy arrays. NaN and infinity become null."""
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def _search_names(indices_by_name: Mapping[str, int], search: str) -> list[int]:
    """Return the index of each name that contains `search`, ignoring case."""
    search = search.casefold()
    return [index for name, index in indices_by_name.items() if search in name.casefold()]


def _get_sort_key(row: JsonObject) -> tuple[bool, float, str]:
    coverage = _WARMING_SORT_KEY if row["coverage"] is None else row["coverage"]
    return not row["alerts"], coverage, row["series"]


def _select_alerts(alerts: list[Alert], max_count: int) -> list[Alert]:
    """Return distinct alerts: firing before resolved, cohorts before series, then newest first."""
    distinct_alerts = {
        (_get_alert_key(alert), alert["since"] if "series" in alert else alert["state"]): alert
        for alert in alerts
    }
    return heapq.nlargest(
        max_count,
        distinct_alerts.values(),
        lambda alert: (alert["state"] == "firing", "series" not in alert, alert["time"]),
    )


def _get_alert_key(alert: Alert) -> str:
    """Return the kind and subject, which identify a cohort's alert across partitions."""
    return f"{alert['kind']} {alert.get('series') or alert.get('cohort')}"


def _get_active_alerts(engine: Engine) -> list[Alert]:
    """Return the firing alerts, and the series' alerts that a cohort's alert suppresses."""
    suppressed = engine.monitor.groups.suppressed_alerts.values()
    return [*engine.get_firing_alerts(), *(alert for _, alert in suppressed)]
