"""The sample feed: a simulated plant whose sensors fail in rotation, and one real series."""

import csv
import importlib.resources
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from typing import Any

import numpy as np

START_TIME_S = 1_767_225_600  # 2026-01-01
SAMPLING_INTERVAL_S = 900
STEPS_PER_DAY = 86_400 // SAMPLING_INTERVAL_S
HISTORY_STEPS = 7 * STEPS_PER_DAY
REAL_SERIES = "real/water-flow"

FAULT_NOISE_FACTOR = 4
FIRST_FAULT_STEP = HISTORY_STEPS + 120
FAULT_DURATION_STEPS = 100
FAULT_PERIOD_STEPS = 600
_NOISE_AUTOCORRELATION = 0.8
_STEPS_PER_HOUR = 3600 // SAMPLING_INTERVAL_S

# name: mean, daily amplitude, noise standard deviation, decimals
_SENSORS = {
    "temperature": (82.0, 3.0, 0.3, 2),
    "pump-pressure": (4.2, 0.4, 0.03, 3),
    "power": (310.0, 90.0, 5.0, 1),
    "fan-vibration": (2.5, 0.6, 0.05, 3),
    "tank-level": (61.0, 12.0, 0.5, 1),
    "humidity": (44.0, 6.0, 0.6, 1),
}
_PLANT = {f"simulated/line-{n}/{name}": _SENSORS[name] for n in (1, 2) for name in _SENSORS}
_FIRST_FAULTY_INDEX = list(_PLANT).index("simulated/line-2/fan-vibration")


def generate_sample_feed() -> Iterator[list[dict[str, Any]]]:
    """Yield the records of each step, without end. The real series is hourly, for two months."""
    means, amplitudes, noise_sds, decimals = zip(*_PLANT.values(), strict=True)
    rng = np.random.default_rng(0)
    noise = np.zeros(len(_PLANT))
    real_records = _load_water_flow()
    for step in count():
        season = np.sin(2 * np.pi * step / STEPS_PER_DAY + np.arange(len(_PLANT)))
        innovation = rng.normal(0, noise_sds) * (1 + 0.5 * season)
        fault_index, fault_step = divmod(step - FIRST_FAULT_STEP, FAULT_PERIOD_STEPS)
        if fault_index >= 0 and fault_step < FAULT_DURATION_STEPS:
            innovation[(_FIRST_FAULTY_INDEX + fault_index) % len(_PLANT)] *= FAULT_NOISE_FACTOR
        noise = _NOISE_AUTOCORRELATION * noise + innovation
        values = (means + amplitudes * season + noise).tolist()
        time_s = START_TIME_S + step * SAMPLING_INTERVAL_S
        records = [
            {"series": name, "time": time_s, "value": round(value, digit_count)}
            for name, value, digit_count in zip(_PLANT, values, decimals, strict=True)
        ]
        hour, step_in_hour = divmod(step, _STEPS_PER_HOUR)
        yield records + (real_records[hour : hour + 1] if step_in_hour == 0 else [])


def _load_water_flow() -> list[dict[str, Any]]:
    """Return a pipeline's flow in litres per second. Tecnojest s.r.l. gave the data to river."""
    text = (importlib.resources.files("river") / "datasets/water-flow.csv").read_text("utf-8")
    return [
        {"series": REAL_SERIES, "time": datetime.fromisoformat(time), "value": float(value)}
        for time, value in list(csv.reader(text.splitlines()))[1:]
    ]
