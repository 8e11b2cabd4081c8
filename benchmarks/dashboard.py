"""The CPU time of alerts, metrics and an open dashboard in a worker with 10,000 series."""

import asyncio
import time
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import orjson
from river.drift import ADWIN

from driftband.streams.app.serve import ServeSettings
from driftband.streams.dashboard.views import DashboardViews, encode_json, merge_overviews
from driftband.streams.engine import Engine
from driftband.streams.runtime.processing import get_input_decoder
from driftband.streams.runtime.service import process_batch
from driftband.streams.runtime.transport import Batch
from driftband.streams.schema.messages import StoredMessage
from driftband.streams.web.metrics import MetricsCollector

from .alerts import SAMPLING_INTERVAL_NS, START_TIME_NS
from .common import build_records, measure_cpu_seconds, print_table

SERIES_COUNT = 10_000
SERIES_NAMES = [f"plant/sensor-{index}" for index in range(SERIES_COUNT)]
STEP_COUNT = 200
WARMUP_STEP_COUNT = 150
BATCH_PLANS = ((10_000, 20, SERIES_COUNT), (1000, 20, SERIES_COUNT), (1, 1, SERIES_COUNT // 5))
"""Triples of batch size, number of steps, and readings per step."""


class InstrumentedWorker:
    """Processes batches as the service does, and adds each stage's CPU time to `stage_times_s`."""

    def __init__(self):
        processing = ServeSettings.from_flat().processing
        self.stage_times_s = defaultdict(float)
        self.engine = Engine(processing.engine)
        self.views = DashboardViews({0: self.engine}, processing.engine)
        transport = SimpleNamespace(engines={0: self.engine}, lag={}, checkpoint_times_s={})
        service = SimpleNamespace(transport=transport, get_failures=dict)
        self.metrics = MetricsCollector(service, self.views, processing.engine.alpha)
        self._decode_messages = get_input_decoder(processing)
        self._loop = asyncio.new_event_loop()
        monitor = self.engine.monitor
        monitor.process_scored = self._add_timer("alerts", monitor.process_scored)

    def process_messages(self, messages):
        result = self._add_timer("batch", self._process_batch)(messages)
        self._add_timer("views", self.views.add_results)(0, result.results)
        self._add_timer("metrics", self.metrics.add_batch)(result)

    def _process_batch(self, messages):
        batch = Batch(0, self.engine, messages, None, self._decode_messages(messages))
        return self._loop.run_until_complete(process_batch(batch))

    def _add_timer(self, stage, function):
        def call_timed(*arguments):
            start_s = time.process_time()
            result = function(*arguments)
            self.stage_times_s[stage] += time.process_time() - start_s
            return result

        return call_timed


def build_messages(step, values):
    time_s = (START_TIME_NS + step * SAMPLING_INTERVAL_NS) // 10**9
    payloads = (
        orjson.dumps({"series": name, "time": time_s, "value": value})
        for name, value in zip(SERIES_NAMES, values.tolist(), strict=True)
    )
    return [StoredMessage("readings", 0, 0, 0, None, payload) for payload in payloads]


def measure_stages(worker, steps):
    """Print each stage's CPU time by batch size. `steps` yields pairs of step and values."""
    rows = []
    for batch_size, step_count, reading_count in BATCH_PLANS:
        worker.stage_times_s.clear()
        for _ in range(step_count):
            messages = build_messages(*next(steps))
            for start in range(0, reading_count, batch_size):
                worker.process_messages(messages[start : start + batch_size])
        batch_us, alerts_us, metrics_us, views_us = (
            1e6 * worker.stage_times_s[stage] / (step_count * reading_count)
            for stage in ("batch", "alerts", "metrics", "views")
        )
        rows.append((batch_size, batch_us - alerts_us, alerts_us, metrics_us, views_us))
    header = ("Batch size", "Decode, engine, encode", "Alerts", "Metrics", "Chart buffers")
    print_table("CPU µs per reading", header, rows)


def measure_adwin(walks):
    detectors = [ADWIN() for _ in SERIES_NAMES]
    errors = abs(np.diff(walks, axis=0)).tolist()
    cpu_s = measure_cpu_seconds(
        lambda: [list(map(ADWIN.update, detectors, row, strict=True)) for row in errors]
    )
    print(f"\nOne ADWIN per series: {1e6 * cpu_s / SERIES_COUNT / len(errors):.2f} µs per reading.")


def measure_requests(worker):
    views = worker.views
    handlers = {
        "Overview": lambda: encode_json(merge_overviews([views.build_overview()])),
        "Search": lambda: encode_json(merge_overviews([views.build_overview("sensor-12")])),
        "One series": lambda: encode_json(views.build_series_view(SERIES_NAMES[0])),
        "/metrics": worker.metrics.render_text,
    }
    rows = [
        (name, 1e3 * min(measure_cpu_seconds(handler) for _ in range(10)), len(handler()) / 1e3)
        for name, handler in handlers.items()
    ]
    print_table("CPU time and response size per request", ("Request", "CPU ms", "kB"), rows)


def main():
    worker = InstrumentedWorker()
    walks = np.random.default_rng(0).normal(size=(STEP_COUNT, SERIES_COUNT)).cumsum(0)
    for step, values in enumerate(walks[:WARMUP_STEP_COUNT]):
        records = build_records(SERIES_NAMES, START_TIME_NS + step * SAMPLING_INTERVAL_NS, values)
        worker.views.add_results(0, worker.engine.process_records(records))
    steps = enumerate(walks[WARMUP_STEP_COUNT:], WARMUP_STEP_COUNT)
    worker.process_messages(build_messages(*next(steps)))  # Loads the codec kernels.
    measure_stages(worker, steps)
    measure_adwin(walks)
    measure_requests(worker)
