"""The dashboard's views, checked against the engine's results."""

import json

import numpy as np
import pytest
from support import (
    START_TIME_S,
    build_readings,
    create_engine,
    create_ticks,
    process_records,
    table_to_rows,
)

from driftband.streams.dashboard import views as views_module
from driftband.streams.dashboard.report import open_report_writer
from driftband.streams.dashboard.timeline import MAX_BUCKETS, CoverageTimeline
from driftband.streams.dashboard.views import (
    SPARKLINE_POINTS,
    DashboardViews,
    encode_json,
    merge_overviews,
)
from driftband.streams.schema.events import ControlEvent


class Worker:
    def __init__(self, **settings):
        self.engine = create_engine(**settings)
        self.views = DashboardViews({0: self.engine}, self.engine.settings)

    def process_records(self, records):
        results = process_records(self.engine, records)
        self.views.add_results(0, results)
        return results

    def get_series(self, *arguments):
        return json.loads(encode_json(self.views.build_series_view(*arguments)))

    def get_overview(self, search=""):
        return json.loads(encode_json(self.views.build_overview(search)))


def generate_noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


@pytest.mark.parametrize(("level", "scale"), [(0, 1), (1e9, 0.01), (0, 1e-12), (0, 1e20)])
def test_chart_holds_latest_scored_readings_at_any_scale(level, scale):
    worker = Worker(alpha=(0.01, 0.1, 0.5), horizon=2)
    records = build_readings(level + scale * generate_noise(1000))
    results = [
        worker.process_records(part) for part in (records[:7], records[7:900], records[900:])
    ]
    expected = [row for batch in results for row in table_to_rows(batch.scored)]
    expected = [row for row in expected if (row["alpha"], row["horizon"]) == (0.1, 1)][-800:]
    chart = worker.get_series("s")
    assert chart["points"]["time"] == [record["time"] for record in records[-800:]]
    for name in ("value", "covered"):
        assert chart["points"][name] == [row[name] for row in expected]
    for name, tolerance in {"lower": scale / 100, "upper": scale / 100, "coverage": 0.001}.items():
        assert chart["points"][name] == pytest.approx(
            [row[name] for row in expected], abs=tolerance
        )
    assert chart["next"]["time"] == records[-1]["time"] + 60
    assert chart["next"]["upper"] == pytest.approx(
        results[-1].intervals["upper"][-5], abs=scale / 100
    )
    assert worker.get_series("s", records[-3]["time"])["points"]["value"] == [
        record["value"] for record in records[-2:]
    ]
    assert worker.get_overview()["readings"] == 1000


def test_chart_depth_shrinks_with_series_count_and_keeps_latest_points(monkeypatch):
    monkeypatch.setattr(views_module, "MAX_TOTAL_POINTS", 2000)
    worker = Worker()
    worker.process_records(build_readings(range(830), "long") + build_readings(range(9), "short"))
    worker.process_records(
        [record for i in range(100) for record in build_readings([1], f"new{i}")]
    )
    worker.process_records(build_readings(range(833), "long")[-3:])
    assert worker.get_series("long")["points"]["value"] == list(range(833 - SPARKLINE_POINTS, 833))
    assert worker.get_series("long")["readings"] == 833
    assert worker.get_series("short")["points"]["value"] == list(range(9))
    assert worker.views.chart_buffers[0].points.records.array[0].nbytes <= 1000


def test_reused_slot_does_not_inherit_chart():
    worker = Worker(expire_days=0.01)
    worker.process_records(build_readings(generate_noise(300), "old"))
    for tick in create_ticks(900):
        worker.views.add_results(0, worker.engine.apply_event(tick))
    assert (worker.get_series("old"), worker.get_overview()["worst"]) == (None, [])
    worker.process_records(build_readings([5], "new"))
    assert worker.get_series("new")["points"]["value"] == [5]
    assert worker.get_series("new")["coverage"] is None


def test_series_restored_from_a_checkpoint_are_listed_before_their_next_reading():
    worker = Worker()
    process_records(worker.engine, build_readings(generate_noise(50)))
    assert [row["series"] for row in worker.get_overview()["worst"]] == ["s"]
    assert worker.get_series("s")["points"]["time"] == []


def test_merged_overview_sorts_by_alert_then_coverage_then_warming():
    workers = [Worker(), Worker()]
    for i in range(80):
        records = [
            record | {"cohort": f"Hall {i % 4}"}
            for record in build_readings(generate_noise(300, i), f"s{i}")
        ]
        workers[i % 2].process_records(records)
    workers[0].process_records(build_readings([1, 2], "s7-warming"))
    workers[1].process_records(
        build_readings(generate_noise(1000) * np.repeat([1, 8], [960, 40]), "faulty")
    )
    overview = merge_overviews([worker.get_overview() for worker in workers])
    coverages = [
        (worker.get_series(f"s{i}") or {}).get("coverage") for worker in workers for i in range(80)
    ]
    assert (overview["series"], overview["workers"], sum(overview["histogram"])) == (82, 2, 81)
    assert overview["worst"][0]["series"] == overview["alerts"][0]["series"] == "faulty"
    assert [row["coverage"] for row in overview["worst"][1:]] == sorted(filter(None, coverages))[
        :49
    ]
    search_result = merge_overviews([worker.get_overview("S7") for worker in workers])
    assert (search_result["matches"], search_result["worst"][-1]["series"]) == (12, "s7-warming")
    assert merge_overviews([worker.get_overview("hall 3") for worker in workers])["matches"] == 20


def test_cohort_alert_is_deduplicated_across_workers_and_marks_its_series():
    workers, spread = [Worker(), Worker()], np.repeat([1, 8], [700, 40])
    for index, worker in enumerate(workers):
        series_records = [
            build_readings(generate_noise(740, i) * spread, f"s{index}-{i}") for i in range(10)
        ]
        worker.process_records(
            [row | {"cohort": "hall"} for step in zip(*series_records, strict=True) for row in step]
        )
    overview = merge_overviews([worker.get_overview() for worker in workers])
    shifts = [a for a in overview["alerts"] if a["kind"] == "error_shift" and "cohort" in a]
    assert len(shifts) == 1
    assert overview["firing"] == sum(alert["state"] == "firing" for alert in overview["alerts"])
    assert all("error_shift" in row["alerts"] for row in overview["worst"])


def test_trend_and_season_are_charted_at_their_target_times():
    worker = Worker(horizon=2)
    results = process_records(worker.engine, build_readings(generate_noise(30)))
    minute = (results.intervals["time"].view(np.int64) // 10**9 - START_TIME_S) / 60
    results.intervals.update(trend=minute, season=-minute)
    worker.views.add_results(0, results)
    points = worker.get_series("s")["points"]
    assert points["trend"][2:] == [-value for value in points["season"][2:]] == list(range(2, 30))
    assert points["trend"][0] is None


def test_report_has_tail_coverage_and_inverse_efficiency_of_whole_run(tmp_path):
    engine, path, scored = create_engine(horizon=2, alpha=(0.1, 0.5)), tmp_path / "run.html", []
    with open_report_writer(engine, path) as add_results:
        for i in range(20):
            add_results(
                results := process_records(
                    engine, build_readings(generate_noise(200, i) * (1 + i), f"s{i}")
                )
            )
            charted_fields = {"status": "calibrated", "horizon": 1, "alpha": 0.1}.items()
            scored.append(
                [row for row in table_to_rows(results.scored) if charted_fields <= row.items()]
            )
    overview = read_report(path)["overview"]
    coverages = sorted(np.mean([row["covered"] for row in rows]) for rows in scored)
    widths, covered = zip(
        *((r["upper"] - r["lower"], r["covered"]) for rows in scored for r in rows), strict=True
    )
    assert overview["tail_coverage"] == pytest.approx(np.mean(coverages[:2]))
    assert overview["inverse_efficiency"] == pytest.approx(np.mean(widths) / np.mean(covered))


def read_report(path):
    return json.loads(path.read_text().split('application/json">')[1].split("</script>")[0])


def test_backlog_is_charted_in_time_order_and_counted_once(tmp_path):
    worker = Worker(horizon=2)
    records = build_readings(generate_noise(1000))
    live_records = records[:100] + records[250:600] + records[900:]
    scored_rows = []
    with open_report_writer(worker.engine, tmp_path / "run.html") as add_results:
        for batch in (live_records, records[600:900], records[100:250], records[600:900]):
            results = worker.process_records(batch)
            add_results(results)
            scored_rows += [row for row in table_to_rows(results.scored) if row["horizon"] == 1]
    assert sum(row["late"] for row in scored_rows) == 450
    report = read_report(tmp_path / "run.html")
    for chart, count in ((worker.get_series("s"), 800), (report["series"][0], 1000)):
        assert chart["points"]["time"] == [record["time"] for record in records[-count:]]
        assert chart["points"]["value"] == [record["value"] for record in records[-count:]]
        assert (chart["readings"], chart["next"]["time"]) == (1000, records[-1]["time"] + 60)
    latest_coverage = scored_rows[len(live_records) - 1]["coverage"]
    assert worker.get_series("s")["coverage"] == pytest.approx(latest_coverage, abs=0.002)
    covered_count = sum(row["covered"] for row in scored_rows if row["status"] == "calibrated")
    for overview in (worker.get_overview(), report["overview"]):
        assert overview["worst"][0]["values"][-1] == records[-1]["value"]
        assert overview["timeline"]["time"] == sorted(overview["timeline"]["time"])
        assert sum(overview["timeline"]["covered"]) == covered_count > 700
    assert report["overview"]["inverse_efficiency"] > 0


def test_reordered_readings_are_charted_in_time_order():
    worker = Worker(horizon=2)
    records = build_readings(generate_noise(300))
    order = np.argsort(np.arange(300) + np.random.default_rng(0).uniform(0, 4, 300))
    for indices in np.array_split(order, 40):
        worker.process_records([records[index] for index in indices])
    worker.views.add_results(0, worker.engine.apply_event(ControlEvent.create_flush()))
    assert worker.get_series("s")["points"]["value"] == [record["value"] for record in records]


def test_readings_with_equal_times_are_all_charted_in_arrival_order():
    worker = Worker(horizon=2)
    records = [{"series": "s", "time": START_TIME_S + i // 10, "value": i} for i in range(60)]
    for batch in (records[:4], records[4:31], records[31:]):
        worker.process_records(batch)
    points = worker.get_series("s")["points"]
    assert points["value"] == list(range(60))
    assert points["time"] == [record["time"] for record in records]
    assert worker.get_overview()["readings"] == 60


def test_label_sets_are_charted_by_size_whatever_the_order_of_labels():
    worker = Worker()
    times = [START_TIME_S + 60 * i for i in range(5)]
    probabilities = {"a": 0.7, "b": 0.3}
    worker.process_records(
        [{"series": "s", "time": t, "probabilities": probabilities} for t in times]
    )
    worker.process_records([{"series": "s", "time": t, "label": "a"} for t in times[::-1]])
    chart = worker.get_series("s")
    assert (chart["labels"], chart["points"]["time"]) == (True, times)
    assert chart["points"]["value"] == [2] * 5


def test_timeline_bounds_bucket_count_and_preserves_totals():
    timeline, times = (
        CoverageTimeline(),
        np.random.default_rng(0).integers(-(10**9), 10**9, (20, 500)),
    )
    for batch in times:
        timeline.add_counts(batch, np.ones(500), batch % 2)
    for time in range(10**9, 11 * 10**8, 10**6):
        timeline.add_count(time, 2, 1)
    columns = timeline.to_columns()
    assert MAX_BUCKETS / 2 <= len(columns["time"]) <= MAX_BUCKETS + 2
    assert (sum(columns["scored"]), sum(columns["covered"])) == (
        times.size + 200,
        (times % 2).sum() + 100,
    )
