"""The load of the speed benchmarks: many interleaved series whose buffers are already full."""

import numpy as np

from driftband.conformal.rows import Rows
from driftband.streams.codecs.json_rows import encode_json_rows
from driftband.streams.engine import Engine
from driftband.streams.schema.messages import MessageBatch

from .common import build_records

SERIES_COUNT = 10_000
HISTORY_LENGTH = 1500
"""The number of readings that each series has had before the timing starts."""
PATTERN_COUNT = 50
"""The number of distinct histories. Series i has history i % PATTERN_COUNT."""
REGISTRATION_LENGTH = 4
"""The number of readings that create a series, before its state is overwritten."""
START_TIME_S = 1_750_000_000
SAMPLING_INTERVAL_S = 600


def encode_table(table):
    """Return the readings in `table` as native JSON messages, keyed by series."""
    return MessageBatch(list(map(str.encode, table["series"])), encode_json_rows(table))


def format_series_name(index):
    return f"plant-{index // 100:04}/sensor-{index % 100:02}"


class LoadGenerator:
    """Generates series that are the sum of a random walk, a daily cycle and noise."""

    def __init__(self, series_count=SERIES_COUNT):
        self.series_names = [format_series_name(index) for index in range(series_count)]
        self._rng = np.random.default_rng(0)
        self._step = 0
        self._levels = self._rng.uniform(10, 100, PATTERN_COUNT)
        self.history = np.array([self._generate_step() for _ in range(HISTORY_LENGTH)])
        self._levels = np.resize(self._levels, series_count)
        self._pattern_engine = None

    def generate_table(self, reading_count):
        """Return the next `reading_count` readings, rounded up to whole time steps."""
        series_count = len(self.series_names)
        steps = self._step + np.arange(-(-reading_count // series_count))
        time_s = START_TIME_S + steps.repeat(series_count) * SAMPLING_INTERVAL_S
        return {
            "series": np.tile(np.array(self.series_names, object), len(steps)),
            "time": time_s.astype("M8[s]").astype("M8[ns]"),
            "value": np.concatenate([self._generate_step() for _ in steps]).round(3),
        }

    def generate_messages(self, reading_count):
        """Return the same readings as `generate_table`, as (key, JSON payload) pairs."""
        return list(zip(*encode_table(self.generate_table(reading_count)), strict=True))

    def generate_payloads(self, reading_count):
        """Return the same readings as `generate_table`, as JSON payloads."""
        return [payload for _, payload in self.generate_messages(reading_count)]

    def create_engine(self, settings, series_indices=None):
        """Return an engine that has learned the history of `series_indices`, by default all.

        Each pattern is processed once, and its state is copied to the series that share it.
        """
        if series_indices is None:
            series_indices = np.arange(len(self.series_names))
        if self._pattern_engine is None:
            patterns = np.arange(PATTERN_COUNT)
            self._pattern_engine = self._process_history(settings, patterns, HISTORY_LENGTH)
        engine = self._process_history(settings, series_indices, REGISTRATION_LENGTH)
        for component in ("method", "forecaster", "monitor"):
            pattern_state = getattr(self._pattern_engine, component).get_state()
            for key, rows in getattr(engine, component).get_state().items():
                source = pattern_state[key].array
                if isinstance(rows, Rows) and len(source) == PATTERN_COUNT:
                    row_bytes = source.reshape(PATTERN_COUNT, -1).view(np.uint8)
                    copies = row_bytes[series_indices % PATTERN_COUNT].view(source.dtype)
                    rows.load(copies.reshape(-1, *source.shape[1:]))
        return engine

    def _process_history(self, settings, series_indices, step_count):
        """Return a new engine that has processed the last `step_count` steps of the history."""
        steps = np.arange(HISTORY_LENGTH - step_count, HISTORY_LENGTH).repeat(len(series_indices))
        records = build_records(
            [format_series_name(index) for index in series_indices] * step_count,
            (START_TIME_S + steps * SAMPLING_INTERVAL_S) * 10**9,
            self.history[-step_count:, series_indices % PATTERN_COUNT].ravel(),
        )
        engine = Engine(settings)
        engine.process_records(records)
        return engine

    def _generate_step(self):
        drift, noise = self._rng.normal(size=(2, len(self._levels)))
        self._levels += 0.1 * drift
        self._step += 1
        daily_cycle = np.sin(2 * np.pi * self._step * SAMPLING_INTERVAL_S / 86_400)
        return self._levels + 5 * daily_cycle + 0.3 * noise
