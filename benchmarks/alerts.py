"""False alerts and detection delays, for Driftband and for river's detectors at their defaults."""

from collections import Counter
from itertools import product

import numpy as np
import polars as pl
from river.drift import ADWIN, PageHinkley

from driftband.streams.engine import Engine
from driftband.streams.engine.alerts.monitor import AlertMonitor
from driftband.streams.engine.settings import EngineSettings

from .common import build_records, get_reference_path, print_table

START_TIME_NS = 1_750_000_000 * 10**9
SAMPLING_INTERVAL_NS = 300 * 10**9
STEPS_PER_DAY = 288
FAULT_LENGTH = 1000
NORMAL_90TH_PERCENTILE = 1.2816
PEERS = {
    f"{name} on {signal}": (detector_class, signal)
    for name, detector_class in (("ADWIN", ADWIN), ("Page-Hinkley", PageHinkley))
    for signal in ("misses", "errors")
}
DETECTORS = ("Driftband", *PEERS)


def generate_gaussian_walks(rng, shape, scale=1.0):
    return (scale * rng.normal(size=shape)).cumsum(1)


def generate_heavy_tailed_walks(rng, shape):
    return rng.standard_t(2.5, shape).cumsum(1)


def generate_seasonal_series(rng, shape, scale=1.0):
    """Return series whose level and noise both have a daily cycle."""
    cycle = np.sin(2 * np.pi * (np.arange(shape[1]) / STEPS_PER_DAY + rng.random((shape[0], 1))))
    return 10 * cycle + (1 + 0.5 * cycle) * scale * rng.normal(size=shape)


def generate_quantized_noise(rng, shape):
    return (rng.normal(size=shape) * np.geomspace(0.15, 3, shape[0])[:, None]).round()


GENERATORS = {
    "Gaussian": generate_gaussian_walks,
    "heavy-tailed": generate_heavy_tailed_walks,
    "seasonal": generate_seasonal_series,
    "quantized": generate_quantized_noise,
}
"""Each returns values[series, step] with no fault."""


def build_series_records(values, time_ns=None, forecast=np.nan):
    if time_ns is None:
        time_ns = START_TIME_NS + SAMPLING_INTERVAL_NS * np.arange(len(values))
    return build_records(["s"] * len(values), time_ns, values, forecast)


def process_series(values, time_ns=None):
    """Return the results of a new engine with default settings for one series."""
    return Engine(EngineSettings()).process_records(build_series_records(values, time_ns))


def find_alert_rows(scored, alerts, kinds=None, peers=PEERS):
    """Return, by detector, the rows of `scored` at which it fired.

    A peer's input is the miss indicator, or the absolute error over the mean of the first 500.
    """
    alert_times = [
        alert["time"].rstrip("Z")
        for alert in alerts
        if alert["state"] == "firing" and (not kinds or alert["kind"] in kinds)
    ]
    alert_rows = {"Driftband": np.searchsorted(scored["time"], np.array(alert_times, "M8[ns]"))}
    rows = np.flatnonzero(scored["has_interval"] & (scored["status"] == "calibrated"))
    errors = abs(scored["value"] - scored["forecast"])[rows]
    signals = {
        "misses": 1.0 - scored["covered"][rows],
        "errors": errors / (errors[:500].mean() or 1),
    }
    for name, (detector_class, signal) in peers.items():
        detector = detector_class()
        fired = [detector.update(x) or detector.drift_detected for x in signals[signal].tolist()]
        alert_rows[name] = rows[fired]
    return alert_rows


def measure_false_alerts(reading_count, peers=PEERS, series_length=25_000, seed=0):
    """Print alert counts. Each series has its own engine, so no alert is grouped with others."""
    rng = np.random.default_rng(seed)
    shape = reading_count // len(GENERATORS) // series_length, series_length
    rows = []
    for name, generate_series in GENERATORS.items():
        counts = Counter()
        for values in generate_series(rng, shape):
            results = process_series(values)
            alert_rows = find_alert_rows(results.scored, results.alerts, peers=peers)
            counts.update({detector: len(indices) for detector, indices in alert_rows.items()})
        rows.append((name, *counts.values()))
    title = f"False alerts in {reading_count:,} healthy readings, in series of {series_length:,}"
    print_table(title, ("Series", "Driftband", *peers), rows)


def format_delays(runs, onset):
    """Return, per detector, the median delay after `onset` and the share of `runs` detected."""
    cells = []
    for detector in DETECTORS:
        first_rows = np.array(
            [min(run[detector][run[detector] >= onset], default=np.inf) for run in runs]
        )
        median = np.quantile(first_rows - onset + 1, 0.5, method="higher")
        cells.append(f"{median:.0f} ({(first_rows < np.inf).mean():.1%})".replace("inf", "never"))
    return cells


def simulate_noise_increase(generator_name, factor, seed, onset):
    scale = np.repeat([1, factor], [onset, FAULT_LENGTH])
    [values] = GENERATORS[generator_name](np.random.default_rng(seed), (1, len(scale)), scale)
    results = process_series(values)
    return find_alert_rows(results.scored, results.alerts)


def simulate_low_coverage(seed):
    """Monitor a fixed band that covers 80% from the first reading, so there is no change point."""
    noise = np.random.default_rng(seed).normal(size=FAULT_LENGTH)
    engine = Engine(EngineSettings())
    scored = engine.process_records(build_series_records(noise, forecast=0.0)).scored
    radius = np.full(FAULT_LENGTH, NORMAL_90TH_PERCENTILE)
    scored |= {"lower": -radius, "upper": radius, "covered": abs(noise) <= radius}
    alerts = AlertMonitor(engine.settings).process_scored(scored, engine.registry)
    return find_alert_rows(scored, alerts, {"coverage_low"})


def measure_delays(run_count=200, onset=2000):
    rows = []
    for name, factor in product(("Gaussian", "seasonal"), (3, 1.6)):
        runs = [simulate_noise_increase(name, factor, seed, onset) for seed in range(run_count)]
        rows.append((f"Noise x{factor}, {name}", *format_delays(runs, onset)))
    runs = [simulate_low_coverage(seed) for seed in range(5 * run_count)]
    rows.append(("Coverage fixed at 80%", *format_delays(runs, 0)))
    title = f"Median delay in readings (and share detected within {FAULT_LENGTH:,})"
    print_table(title, ("Fault", *DETECTORS), rows)


def measure_labeled_anomalies():
    """Print the alerts inside and outside the labeled anomaly windows of `nab_real`."""
    table = pl.read_parquet(get_reference_path("data/nab_real.parquet")).drop_nulls("value")
    windows_path = get_reference_path("data/nab_real_anomaly_windows.csv")
    all_windows = pl.read_csv(windows_path, try_parse_dates=True)
    outside_counts = Counter()
    detected_counts = Counter()
    unlabeled_count = 0
    for (name,), series in table.group_by("series"):
        results = process_series(series["value"], series["time"].dt.epoch("ns"))
        windows = all_windows.filter(series=name)
        time = results.scored["time"][:, None]
        is_inside = (windows["start"].to_numpy() <= time) & (time <= windows["end"].to_numpy())
        unlabeled_count += np.count_nonzero(~is_inside.any(1))
        for detector, indices in find_alert_rows(results.scored, results.alerts).items():
            outside_counts[detector] += np.count_nonzero(~is_inside[indices].any(1))
            detected_counts[detector] += np.count_nonzero(is_inside[indices].any(0))
    print_table(
        f"nab_real: {len(all_windows)} windows, {unlabeled_count:,} readings outside them",
        ("Detector", "Alerts outside", "Per 2,000 readings", "Windows detected"),
        [
            (name, count, 2000 * count / unlabeled_count, detected_counts[name])
            for name, count in outside_counts.items()
        ],
    )


def main():
    measure_false_alerts(1_000_000)
    measure_delays()
    measure_labeled_anomalies()
