"""A backtest gives the intervals that the same data gives in live order."""

import json

import numpy as np
import polars as pl
import pytest
from support import START_TIME_S, create_engine, process_records, table_to_rows

from driftband.conformal import Calibrators
from driftband.conformal.intervals.cohort import COHORT_RULES
from driftband.conformal.presets import METHODS
from driftband.models.hopcpt.inputs import ExampleRecorder
from driftband.models.hopcpt.model import HopCPTShape
from driftband.streams.checkpoint.format import decode_chunks, encode_chunks
from driftband.streams.checkpoint.restore import create_snapshot, restore_engine
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.offline import compare
from driftband.streams.offline.replay import ReplaySettings, replay_file

STEP_COUNT, CHANGED_INDEX = 260, 200
WALKS = np.random.default_rng(0).normal(size=(2, STEP_COUNT)).cumsum(axis=1)
CHANGED_WALKS = WALKS + 40 * np.outer([1, 0], np.arange(STEP_COUNT) == CHANGED_INDEX)
HORIZON_SETS = [(1,), (7,), (1, 2, 3, 4), (2, 9)]
SORT_KEYS = {
    "target": lambda row: (row["time"], row["series"], row["horizon"]),
    "origin": lambda row: (get_origin(row), row["series"], row["horizon"]),
    "origin_descending": lambda row: (get_origin(row), row["series"], -row["horizon"]),
}


def get_origin(row):
    return row["time"] - 60 * row["horizon"]


def build_table(walks, horizons, order="target", origin_stride=1):
    """Rows with a value and its forecast, which is the unchanged walk at the origin."""
    table = [
        {
            "series": f"s{series}",
            "time": START_TIME_S + 60 * (origin + horizon),
            "horizon": horizon,
            "forecast": WALKS[series, origin],
            "value": walk[origin + horizon],
        }
        for series, walk in enumerate(walks)
        for origin in range(0, STEP_COUNT - max(horizons), origin_stride)
        for horizon in horizons
    ]
    return sorted(table, key=SORT_KEYS[order])


def split_forecasts_and_values(table, get_forecast_position):
    """Separate records, with each value at its own time and each forecast at the given key."""
    forecasts = [(get_forecast_position(row), row | {"value": None}) for row in table]
    values = {
        (row["time"], 0, row["series"]): {name: row[name] for name in ("series", "time", "value")}
        for row in table
        if row["value"] is not None
    }
    return [row for _, row in sorted([*forecasts, *values.items()], key=lambda item: item[0])]


def reorder_as_live(table):
    return split_forecasts_and_values(table, lambda row: (get_origin(row), 0, row["series"], 1))


def index_bands(table, names=("lower", "upper", "status")):
    """Map (series, target index, horizon) to the named columns."""
    indices = (table["time"].astype("M8[s]").astype(np.int64) - START_TIME_S) // 60
    keys = zip(table["series"], indices.tolist(), table["horizon"].tolist(), strict=True)
    return dict(zip(keys, zip(*(table[name].tolist() for name in names), strict=True), strict=True))


def process_table(table, **settings):
    horizon = max(row.get("horizon", 1) for row in table)
    results = process_records(create_engine(horizon=horizon, **settings), table)
    assert not results.rejections
    return results


def write_table(table, path):
    if path.suffix == ".csv":
        pl.DataFrame(table).write_csv(path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table))
    return path


def assert_no_lookahead(original, changed):
    """The change reaches some interval, and none whose origin precedes the changed value."""
    assert original.keys() == changed.keys()
    origins = [key[1] - key[2] for key in original if original[key] != changed[key]]
    assert min(origins) >= CHANGED_INDEX


@pytest.mark.parametrize("order", SORT_KEYS)
@pytest.mark.parametrize("horizons", HORIZON_SETS, ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_engine_has_no_lookahead(method, horizons, order):
    tables = (build_table(walks, horizons, order) for walks in (WALKS, CHANGED_WALKS))
    assert_no_lookahead(*(index_bands(process_table(t, method=method).intervals) for t in tables))


@pytest.mark.parametrize("order", SORT_KEYS)
@pytest.mark.parametrize("horizons", [(1, 2, 3, 4), (2, 9)], ids=str)
def test_sparse_origins_have_no_lookahead(horizons, order):
    tables = (build_table(walks, horizons, order, 3) for walks in (WALKS, CHANGED_WALKS))
    assert_no_lookahead(*(index_bands(process_table(table).intervals) for table in tables))


@pytest.mark.parametrize("order", SORT_KEYS)
@pytest.mark.parametrize("joint", ["copula", "bonferroni"])
def test_joint_bands_have_no_lookahead_and_end_the_same_paths(joint, order):
    tables = [build_table(walks, (1, 2, 3), order) for walks in (WALKS, CHANGED_WALKS)]
    original, changed, live = (
        process_table(table, joint=joint) for table in (*tables, reorder_as_live(tables[0]))
    )
    names = ("joint_lower", "joint_upper")
    assert_no_lookahead(*(index_bands(results.intervals, names) for results in (original, changed)))
    backtest_paths, live_paths = (
        [covered for covered in results.scored["path_covered"] if covered is not None]
        for results in (original, live)
    )
    assert len(backtest_paths) == len(live_paths) > 400
    assert np.mean(backtest_paths) == pytest.approx(np.mean(live_paths), abs=0.02)


@pytest.mark.parametrize("horizon", [1, 5])
def test_young_cohort_members_have_no_lookahead(horizon):
    def compute_bands(walks):
        table = [row | {"cohort": "c"} for row in build_table(walks, (horizon,))]
        recent = [row for row in table if row["time"] > START_TIME_S + 60 * (CHANGED_INDEX - 40)]
        return index_bands(process_table(recent).intervals)

    assert_no_lookahead(compute_bands(WALKS), compute_bands(CHANGED_WALKS))


@pytest.mark.parametrize("order", SORT_KEYS)
def test_hopcpt_inputs_have_no_lookahead(order):
    def record_inputs(table):
        recorder = ExampleRecorder(HopCPTShape(2, (), 100))
        process_records(Engine(EngineSettings(horizon=5), recorder), table)
        return np.sort(recorder.recorded, order=["calibrator_index", "residual"])

    table = build_table(WALKS[:1], (5,), order)
    backtest, live = record_inputs(table), record_inputs(reorder_as_live(table))
    assert len(backtest) == len(live) - 5
    learned = np.isin(live["residual"], backtest["residual"])
    np.testing.assert_array_equal(backtest["inputs"], live["inputs"][learned])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(("horizons", "order"), [((7,), "target"), ((1, 2, 3, 4), "origin")])
@pytest.mark.parametrize("method", METHODS)
def test_replay_has_no_lookahead(tmp_path, method, horizons, order, suffix):
    def compute_bands(walks):
        table = build_table(walks, horizons, order)
        if suffix == ".csv":
            table.sort(key=lambda row: row["series"])
        source, output = write_table(table, tmp_path / f"in{suffix}"), tmp_path / "out.parquet"
        replay_file(source, output, ReplaySettings.from_flat(method=method, horizon=max(horizons)))
        frame = pl.read_parquet(output).fill_null(np.inf)
        assert len(frame) == len(table)
        return index_bands({column.name: column.to_numpy() for column in frame})

    assert_no_lookahead(compute_bands(WALKS), compute_bands(CHANGED_WALKS))


@pytest.mark.parametrize("horizons", [(7,), (1, 3)], ids=str)
def test_compare_has_no_lookahead(tmp_path, monkeypatch, horizons):
    def index_all_methods(readings, bands, *_):
        table = readings | {"series": readings["slot"]}
        return {
            method: index_bands(table | {"bounds": np.c_[band.lower, band.upper]}, ["bounds"])
            for method, band in bands.items()
        }

    monkeypatch.setattr(compare, "_build_comparison", index_all_methods)
    settings = compare.CompareSettings(horizon=max(horizons), methods=(*METHODS, "spci"))
    original, changed = (
        compare.compare_methods(
            write_table(build_table(walks, horizons), tmp_path / "in.csv"), settings
        )[0]
        for walks in (WALKS, CHANGED_WALKS)
    )
    for method in original:
        assert_no_lookahead(original[method], changed[method])


@pytest.mark.parametrize("horizon", [1, 2, 24])
@pytest.mark.parametrize("method", [name for name in METHODS if name not in COHORT_RULES])
def test_library_backtest_equals_live_calls(method, horizon):
    times = START_TIME_S + 60 * np.arange(STEP_COUNT)
    forecasts = np.roll(WALKS, horizon, axis=1)
    calibrators, issued = Calibrators(method, horizon=horizon), []
    for index in range(STEP_COUNT):
        if index >= horizon:
            calibrators.learn_many(issued[index - horizon], WALKS[:, index - horizon])
        issued.append(calibrators.predict_many([0, 5], forecasts[:, index], times=times[index]))

    calibrators, uppers = Calibrators(method, horizon=horizon), []
    slots, values = np.tile([0, 5], STEP_COUNT), WALKS.T.ravel()
    for part in np.split(np.arange(len(slots)), [0, 1, 4, 5, 77, 300]):
        arguments = slots[part], forecasts.T.ravel()[part], values[part]
        uppers.append(calibrators.calibrate_many(*arguments, times=times.repeat(2)[part]).upper)
    np.testing.assert_array_equal(
        np.concatenate(uppers), np.ravel([bands.upper for bands in issued])
    )


@pytest.mark.parametrize("horizon", [1, 2, 24])
@pytest.mark.parametrize("method", METHODS)
def test_library_has_no_lookahead(method, horizon):
    def compute_bands(walks):
        slots, forecasts = np.tile([0, 1], STEP_COUNT), np.roll(WALKS, horizon, axis=1).T.ravel()
        calibrators = Calibrators(method, horizon=horizon)
        bands = calibrators.calibrate_many(slots, forecasts, walks.T.ravel())
        bounds = enumerate(zip(bands.lower, bands.upper, strict=True))
        return {(row % 2, row // 2, horizon): pair for row, pair in bounds}

    assert_no_lookahead(compute_bands(WALKS), compute_bands(CHANGED_WALKS))


def test_library_learns_held_back_values_with_the_next_live_value():
    calibrators = Calibrators("split", alpha=0.1, horizon=4)
    calibrators.calibrate_many(np.zeros(8, int), 0.0, np.arange(1.0, 9.0))
    calibrators.learn_many(calibrators.predict_many([0], 0.0), [0.5])
    assert calibrators.predict_many([0], 0.0).upper.tolist() == [8.0]


@pytest.mark.parametrize(
    ("horizons", "order", "origin_stride"),
    [(horizons, order, 1) for horizons in HORIZON_SETS for order in SORT_KEYS]
    + [((1, 2, 3, 4), order, 4) for order in ("target", "origin")],
)
@pytest.mark.parametrize("method", ["auto", "aci"])
def test_backtest_equals_live_order(method, horizons, origin_stride, order):
    table = build_table(WALKS, horizons, order, origin_stride)
    backtest, live = (process_table(t, method=method) for t in (table, reorder_as_live(table)))
    names = ("lower", "upper", "status", "covered", "coverage", "decayed_residual")
    assert len(backtest.scored["time"]) == len(table)
    assert index_bands(backtest.scored, names) == index_bands(live.scored, names)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("order", ["target", "origin"])
def test_backtest_with_missing_values_equals_live_order(order, is_split):
    missing_times = {START_TIME_S + 60 * index for index in (90, 120, 121, *range(250, STEP_COUNT))}
    table = [
        row | {"value": None} if row["time"] in missing_times else row
        for row in build_table(WALKS, (1, 2, 3, 4), order)
    ]
    expected = index_bands(process_table(reorder_as_live(table)).intervals)
    if is_split:
        table = split_forecasts_and_values(table, lambda row: (row["time"], -1))
    assert index_bands(process_table(table).intervals) == expected


@pytest.mark.parametrize("order", SORT_KEYS)
def test_batch_cuts_do_not_change_a_backtest(order):
    table = build_table(WALKS, (1, 2, 3, 4), order)
    engine, settings = create_engine(horizon=4, joint="copula"), {"joint": "copula"}
    cuts = sorted(np.random.default_rng(0).integers(0, len(table), 500))
    parts = [
        process_records(engine, table[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)
    ]
    expected = table_to_rows(process_table(table, **settings).scored)
    assert [row for part in parts for row in table_to_rows(part.scored)] == expected


def test_redelivered_rows_of_a_table_sorted_by_origin_are_rejected():
    table, engine = build_table(WALKS, (1, 2, 3), "origin"), create_engine(horizon=3)
    process_records(engine, table)
    assert len(process_records(engine, table[-60:]).rejections) == 60


def test_checkpoint_keeps_deferred_values():
    table, engine = (
        build_table(WALKS, (1, 2, 3), "origin"),
        create_engine(horizon=3, joint="copula"),
    )
    process_records(engine, table[:700])
    snapshot = decode_chunks(encode_chunks(create_snapshot(engine)))
    restored = restore_engine(snapshot, engine.settings)
    assert table_to_rows(process_records(restored, table[700:]).scored) == table_to_rows(
        process_records(engine, table[700:]).scored
    )


def test_reset_series_frees_deferred_values():
    table, engine = build_table(WALKS, (1, 2, 3)), create_engine(horizon=3)
    expected = table_to_rows(process_records(engine, table).scored)
    link_count = len(engine.planner.links.array)
    engine.reset_series(np.arange(2))
    assert table_to_rows(process_records(engine, table).scored) == expected
    assert len(engine.planner.links.array) == link_count


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("horizon", [1, 3])
def test_replay_writes_forecasts_that_have_no_value(tmp_path, horizon, suffix):
    table = build_table(WALKS[:1], (horizon,))
    for row in (table[100], *table[-20:]):
        row["value"] = None
    output = tmp_path / f"out{suffix}"
    settings = ReplaySettings.from_flat(horizon=horizon, alpha=(0.1, 0.2))
    summary = replay_file(write_table(table, tmp_path / "in.csv"), output, settings)
    read_frame = {".csv": pl.read_csv, ".jsonl": pl.read_ndjson, ".parquet": pl.read_parquet}
    frame = read_frame[suffix](output).filter(alpha=0.1)
    unscored = frame.tail(21)
    assert (len(frame), summary.unscored_count) == (len(table), 21)
    assert unscored["forecast"].to_list() == [row["forecast"] for row in (table[100], *table[-20:])]
    assert unscored["value"].null_count() == unscored["covered"].null_count() == 21
    assert (unscored["lower"] < unscored["upper"]).sum() == 21


def test_replay_writes_more_future_rows_than_can_wait_for_a_value(tmp_path):
    table = [
        {"series": "s", "time": START_TIME_S + index, "forecast": 1.0} for index in range(25_000)
    ]
    table += [{"series": "s", "time": START_TIME_S + 24_999, "value": 1.0}]
    source, output = write_table(table, tmp_path / "in.jsonl"), tmp_path / "out.parquet"
    replay_file(source, output, ReplaySettings.from_flat(method="split", joint="copula", horizon=2))
    frame = pl.read_parquet(output)
    assert (len(frame), frame["value"].null_count()) == (25_000, 24_999)
