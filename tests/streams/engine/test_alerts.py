"""Alerts as an engine publishes them: once each, by series or by cohort, and for silence."""

import json
from itertools import pairwise

import numpy as np
import pytest
from support import (
    START_TIME_S,
    build_readings,
    create_engine,
    exchange_cohort_summaries,
    process_records,
    run_driftband,
)

from driftband.streams.schema.events import ControlEvent


def generate_walk(seed, *segments):
    """A random walk, from (readings, noise) pairs."""
    lengths, scales = zip(*segments, strict=True)
    return (
        np.random.default_rng(seed).normal(size=sum(lengths)) * np.repeat(scales, lengths)
    ).cumsum()


def generate_transient_fault(seed=0):
    return generate_walk(seed, (1300, 1), (100, 4), (400, 1))


def interleave_series(series):
    return [record for step in zip(*series, strict=True) for record in step]


def build_cohort(name, walks):
    return [
        [record | {"cohort": name} for record in build_readings(values, f"{name}/{i}")]
        for i, values in enumerate(walks)
    ]


def summarize_alerts(alerts, kind="error_shift"):
    return [(a.get("series") or a["cohort"], a["state"]) for a in alerts if a["kind"] == kind]


def restore_copy(engine):
    restored = create_engine()
    for name, component in restored.get_state().items():
        component.load(engine.get_state()[name].array.copy())
    return restored


class TickingEngine:
    """An engine that receives a tick after each step of ten seconds."""

    def __init__(self, **settings):
        self.engine, self.now = create_engine(**settings), START_TIME_S

    def run_steps(self, steps, series=(), step_s=10):
        alerts = []
        for _ in range(steps):
            self.now += step_s
            process_records(
                self.engine, [{"series": name, "time": self.now, "value": 1} for name in series]
            )
            alerts += self.engine.apply_event(ControlEvent.create_tick(self.now * 10**9)).alerts
        return summarize_alerts(alerts, "silent")


def test_a_fault_fires_once_with_its_evidence_and_resolves_once():
    engine = create_engine(alpha=(0.01, 0.1, 0.5), horizon=2)
    firing, resolved = process_records(engine, build_readings(generate_transient_fault())).alerts
    assert summarize_alerts([firing, resolved]) == [("s", "firing"), ("s", "resolved")]
    assert firing["since"] == resolved["since"] == firing["time"] < resolved["time"]
    assert firing["expected"] == pytest.approx(0.8, abs=0.1)
    assert firing["observed"] == pytest.approx(3.2, rel=0.5)
    assert firing["log10_evidence"] > 7
    assert "errors of s have grown" in firing["message"]
    assert engine.monitor.get_firing_alerts() == []


def test_persistent_shift_fires_despite_adapted_bands_and_later_resolves():
    results = process_records(
        create_engine(), build_readings(generate_walk(1, (1500, 1), (12_000, 3)))
    )
    assert results.scored["covered"][1500:2000].mean() > 0.86
    assert summarize_alerts(results.alerts) == [("s", "firing"), ("s", "resolved")]


def test_fixed_level_under_growing_noise_fires_coverage_low():
    growing = np.random.default_rng(0).normal(size=1500) * np.exp(np.arange(1500) / 300)
    alerts = process_records(create_engine(method="split"), build_readings(growing)).alerts
    assert summarize_alerts(alerts, "coverage_low") == [("s", "firing")]


def test_cohort_fault_is_one_alert_and_does_not_suppress_other_cohorts():
    hall = build_cohort("hall", [generate_transient_fault(i) for i in range(30)])
    yard = build_cohort(
        "yard",
        [generate_transient_fault(50), *(generate_walk(i, (1800, 1)) for i in range(51, 60))],
    )
    alerts = process_records(create_engine(), interleave_series(hall + yard)).alerts
    assert sorted(summarize_alerts(alerts)) == [
        (n, s) for n in ("hall", "yard/0") for s in ("firing", "resolved")
    ]
    cohort_alert = next(alert for alert in alerts if "cohort" in alert)
    assert cohort_alert["members"] == 30 and cohort_alert["examples"][0] in cohort_alert["message"]


def test_a_file_sorted_by_series_raises_its_cohorts_alert_once():
    hall = build_cohort("hall", [generate_transient_fault(i) for i in range(30)])
    alerts = summarize_alerts(
        process_records(create_engine(), [record for series in hall for record in series]).alerts
    )
    assert alerts.count(("hall", "firing")) == alerts.count(("hall", "resolved")) == 1
    assert len(alerts) <= 2 * 6


def test_faults_at_different_times_are_not_a_group():
    walks = [generate_walk(i, (1300 + 400 * i, 1), (2500 - 400 * i, 4)) for i in range(6)]
    alerts = process_records(create_engine(), interleave_series(build_cohort("hall", walks))).alerts
    assert [name for name, state in summarize_alerts(alerts) if state == "firing"] == [
        f"hall/{i}" for i in range(6)
    ]


def test_alerts_are_the_same_in_any_batches_and_across_restarts():
    hall = build_cohort("hall", [generate_transient_fault(i) for i in range(8)])
    stream = interleave_series([*hall, build_readings(generate_transient_fault(9))])
    engine, alerts = create_engine(), []
    for start in range(0, len(stream), 211):
        alerts += process_records(engine, stream[start : start + 211]).alerts
        engine = restore_copy(engine)
    assert alerts == process_records(create_engine(), stream).alerts
    assert {"s", "hall"} <= dict(summarize_alerts(alerts)).keys()


def test_a_series_that_stops_is_silent_until_it_reports_again():
    ticking = TickingEngine()
    assert ticking.run_steps(30, ["a", "b"]) == ticking.run_steps(9, ["b"]) == []
    ticking.engine = restore_copy(ticking.engine)
    assert ticking.run_steps(50, ["b"]) == [("a", "firing")]
    assert ticking.run_steps(5, ["a", "b"]) == [("a", "resolved")]


def test_a_backlog_or_an_outage_of_the_service_is_not_silence():
    ticking = TickingEngine()
    ticking.run_steps(30, ["a"])
    assert ticking.run_steps(1, step_s=86_400) == ticking.run_steps(5, ["a"]) == []


def test_recurring_gap_raises_the_silence_timeout():
    ticking = TickingEngine()
    nights = [ticking.run_steps(30, ["a"]) + ticking.run_steps(40) for _ in range(5)]
    assert nights[0] == [("a", "firing")] and nights[3:] == [[], []]
    assert ticking.run_steps(200) == [("a", "firing")]


def test_silent_fleet_is_one_alert_and_remaining_member_fires_individually():
    ticking, names = TickingEngine(), [f"s{i}" for i in range(20)]
    ticking.run_steps(30, names)
    assert ticking.run_steps(30) == [("fleet", "firing")]
    assert ticking.run_steps(100, names[1:]) == [("fleet", "resolved"), ("s0", "firing")]
    assert ticking.run_steps(1, names) == [("s0", "resolved")]


def test_expiry_resolves_the_alert_of_a_series():
    ticking = TickingEngine(expire_days=0.01)
    ticking.run_steps(30, ["a"])
    assert ticking.run_steps(100) == [("a", "firing"), ("a", "resolved")]
    assert ticking.run_steps(30, ["b"]) == ticking.engine.monitor.get_firing_alerts() == []


def test_replay_writes_the_alerts(tmp_path):
    records = build_readings(generate_transient_fault())
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    run_driftband("replay", "in.jsonl", "--alerts", "alerts.jsonl", cwd=tmp_path)
    written = map(json.loads, (tmp_path / "alerts.jsonl").read_text().splitlines())
    assert list(written) == process_records(create_engine(), records).alerts != []


@pytest.mark.parametrize(("faulty_count", "subject"), [(12, "pumps"), (1, "pumps/0")])
def test_cohort_with_few_members_per_partition_raises_one_alert(faulty_count, subject):
    walks = [
        generate_walk(seed, (1300, 1), (60, 4 if seed < faulty_count else 1)) for seed in range(12)
    ]
    series, engines, alerts = build_cohort("pumps", walks), [create_engine() for _ in range(6)], []
    process_records(engines[1], [{"series": "apart", "value": 1, "cohort": "numbered first"}])
    for start, stop in pairwise([0, *range(1300, 1361)]):
        for i, records in enumerate(series):
            alerts += process_records(engines[i % 6], records[start:stop]).alerts
        exchange_cohort_summaries(engines)
    assert set(summarize_alerts(alerts)) == {(subject, "firing")}
