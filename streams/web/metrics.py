"""One worker's Prometheus metrics. No label names a series."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..dashboard.chart_buffers import select_charted_rows
from ..dashboard.views import DashboardViews
from ..runtime.service import Service
from ..runtime.transport import BatchResult
from ..schema.alerts import ALERT_KINDS
from ..schema.rejections import FEED_REJECTION_REASONS, REJECTION_REASONS
from ..skip_counters import DROPPED_OUTPUT, SKIPPED_INPUT

_REJECTION_REASONS = sorted({*REJECTION_REASONS, *FEED_REJECTION_REASONS} - {"accepted"})
_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 600)


class MetricsCollector:
    """Counts committed results, and reads the remaining metrics when it is scraped.

    Parameters
    ----------
    service : Service
        The source of readiness, lag and checkpoint times.
    views : DashboardViews
        The source of the counts that the dashboard also shows.
    alphas : tuple of float
        The values of the `alpha` label.
    """

    def __init__(self, service: Service, views: DashboardViews, alphas: tuple[float, ...]) -> None:
        self._service = service
        self._views = views
        self._interval_count = 0
        self._late_reading_count = 0
        self._expired_forecast_count = 0
        self._removed_series_counts = {"expired": 0, "evicted": 0}
        self._scored_counts = dict.fromkeys(alphas, 0)
        self._covered_counts = dict.fromkeys(alphas, 0)
        self._registry = CollectorRegistry()
        self._latency = Histogram(
            "driftband_latency_seconds",
            "Per batch, from its oldest record being sent to its results being committed.",
            buckets=_LATENCY_BUCKETS_S,
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def add_batch(self, batch_result: BatchResult) -> None:
        """Count a committed batch."""
        if messages := batch_result.batch.messages:
            self._latency.observe(max(time.time() - messages[0].timestamp / 1000, 0))
        results = batch_result.results
        self._interval_count += len(results.intervals["slot"]) + len(results.label_sets["slot"])
        self._expired_forecast_count += results.expired_forecast_count
        if results.scored["late"].any():
            readings = select_charted_rows(results.scored, self._views.alpha)
            self._late_reading_count += int(readings["late"].sum())
        self._removed_series_counts["expired"] += len(results.expired_series)
        self._removed_series_counts["evicted"] += len(results.evicted_series)
        for scored in (results.scored, results.scored_label_sets):
            calibrated_mask = scored["has_interval"] & (scored["status"] == "calibrated")
            for alpha in self._scored_counts:
                alpha_mask = calibrated_mask & (scored["alpha"] == alpha)
                self._scored_counts[alpha] += int(alpha_mask.sum())
                self._covered_counts[alpha] += int((alpha_mask & scored["covered"]).sum())

    async def get_metrics(self, _: web.Request) -> web.Response:
        """Handle `GET /metrics`."""
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self.render_text(), headers=headers)

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus' text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the current metric families. The registry calls this on each scrape."""
        transport = self._service.transport
        views = self._views
        coverages = views.get_coverages()
        failures = self._service.get_failures()
        coverage = {views.alpha: coverages.mean()} if len(coverages) else {}
        # Known labels start at zero, or Prometheus would miss the first increase of each.
        rejected = dict.fromkeys(_REJECTION_REASONS, 0) | views.rejection_counts
        fired = dict.fromkeys(ALERT_KINDS, 0) | views.fired_counts
        firing = dict.fromkeys(ALERT_KINDS, 0) | Counter(
            alert["kind"] for alert in views.get_firing_alerts()
        )
        ages = {
            partition: time.time() - time_s
            for partition, time_s in transport.checkpoint_times_s.items()
        }
        for name, description, label, values in (
            ("readings_total", "Readings accepted.", "", views.reading_count),
            ("late_readings_total", "Readings served late.", "", self._late_reading_count),
            ("expired_forecasts_total", "Forecasts expired.", "", self._expired_forecast_count),
            ("intervals_total", "Intervals issued.", "", self._interval_count),
            ("rejects_total", "Records rejected.", "reason", rejected),
            ("skipped_total", "Input skipped without a reject.", "reason", SKIPPED_INPUT.counts),
            ("mqtt_dropped_total", "Outputs not sent to MQTT.", "reason", DROPPED_OUTPUT.counts),
            ("scored_total", "Calibrated intervals scored.", "alpha", self._scored_counts),
            ("covered_total", "Calibrated intervals that covered.", "alpha", self._covered_counts),
            ("alerts_total", "Alerts fired.", "kind", fired),
            ("alerts_firing", "Alerts firing now.", "kind", firing),
            ("coverage_ratio", "The mean of the series' recent coverage.", "alpha", coverage),
            ("series", "Series served.", "", views.get_series_count()),
            ("series_removed_total", "Series deleted.", "reason", self._removed_series_counts),
            ("lag_records", "Input records waiting.", "partition", transport.lag),
            ("checkpoint_age_seconds", "Time since the last checkpoint.", "partition", ages),
            ("ready", "1 when input is being served.", "", not failures),
        ):
            yield _create_family(f"driftband_{name}", description, label, values)
        failure_family = GaugeMetricFamily(
            "driftband_failure",
            "1 for each reason why input is not being served.",
            labels=["component", "cause"],
        )
        for component, cause in failures.items():
            failure_family.add_metric([component, cause], 1)
        yield failure_family


def _create_family(
    name: str, description: str, label: str, values: Mapping[Any, float] | float
) -> Metric:
    """Create a counter if `name` ends in `_total`, else a gauge. `values` are by `label` value."""
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(values, Mapping):
        return family_type(name, description, float(values))
    family = family_type(name, description, labels=[label])
    for label_value, value in values.items():
        family.add_metric([str(label_value)], value)
    return family
