"""Joint bands, which cover every step of a path."""

import numpy as np
import polars as pl
import pytest
from support import (
    START_TIME_S,
    build_readings,
    compute_scored_table,
    create_engine,
    process_records,
    run_driftband,
    table_to_rows,
)

from driftband.conformal import bonferroni_radii, copula_radii

WALKS = np.random.default_rng(0).standard_t(5, size=(12, 3000)).cumsum(1)


def extract_paths(table, name):
    """Return a scored column as [series, origin, step, alpha], for origins from reading 500."""
    column, horizon = table[name], table["horizon"].max()
    column = column.reshape(*column.shape[:2], horizon, -1)
    steps = [column[:, 501 + h : column.shape[1] - horizon + h + 1, h] for h in range(horizon)]
    return np.stack(steps, 2)


def get_covered_paths(table):
    lower, value, upper = (extract_paths(table, n) for n in ("joint_lower", "value", "joint_upper"))
    return ((lower <= value) & (value <= upper)).all(2)


def compute_mean_width(table):
    return (extract_paths(table, "joint_upper") - extract_paths(table, "joint_lower")).mean(
        (0, 1, 2)
    )


@pytest.mark.parametrize("method", ["auto", "split"])
def test_copula_bands_cover_paths_are_nested_and_are_narrower_than_bonferroni(method):
    settings = {"horizon": 8, "alpha": (0.05, 0.2), "method": method, "forecaster": "last"}
    copula, bonferroni = (
        compute_scored_table(WALKS, joint=j, **settings) for j in ("copula", "bonferroni")
    )
    assert get_covered_paths(copula).mean((0, 1)) == pytest.approx([0.95, 0.8], abs=0.02)
    assert (get_covered_paths(bonferroni).mean((0, 1)) > [0.95, 0.8]).all()
    assert (compute_mean_width(copula) < 0.95 * compute_mean_width(bonferroni)).all()
    np.testing.assert_array_equal(
        extract_paths(copula, "path_covered")[:, :, -1], get_covered_paths(copula)
    )
    assert np.equal(extract_paths(copula, "path_covered")[:, :, :-1], None).all()
    for side, outwards in (("lower", -1), ("upper", 1)):
        joint, marginal = (
            outwards * extract_paths(copula, name) for name in (f"joint_{side}", side)
        )
        assert (joint >= marginal).all()
        assert (joint[..., 0] >= joint[..., 1]).all()


def test_feedback_maintains_path_coverage_when_errors_grow():
    noise = np.random.default_rng(0).normal(size=(4, 6000)) * 1.003 ** np.arange(6000)
    table = compute_scored_table(
        noise, horizon=4, joint="copula", method="split", forecaster="last"
    )
    assert get_covered_paths(table)[:, 2000:].mean() == pytest.approx(0.9, abs=0.015)


def test_joint_bands_are_scored_as_published_and_do_not_change_marginal_bands():
    records = build_readings(WALKS[0, :300])
    results, plain = (
        process_records(create_engine(horizon=3, joint=j), records) for j in ("copula", None)
    )
    assert table_to_rows(
        {name: results.intervals[name] for name in plain.intervals}
    ) == table_to_rows(plain.intervals)
    issued = {(r["time"], r["horizon"]): r for r in table_to_rows(results.intervals)}
    for row in table_to_rows(results.scored)[12:]:
        published = issued[row["time"], row["horizon"]]
        assert published == {name: row[name] for name in published}
    assert published["joint_upper"] > published["upper"]


def test_output_is_independent_of_batches_restores_and_slot_reuse():
    settings = {"horizon": 3, "joint": "copula"}
    both = build_readings(WALKS[0, :200], "a"), build_readings(WALKS[1, :200], "b")
    records = [record for pair in zip(*both, strict=True) for record in pair]
    expected = table_to_rows(process_records(create_engine(**settings), records).scored)
    actual_rows = []
    engine = create_engine(**settings)
    for start in range(0, 400, 37):
        saved = engine.get_state()
        engine = create_engine(**settings)
        for name, part in engine.get_state().items():
            part.load(saved[name].array.copy())
        actual_rows += table_to_rows(process_records(engine, records[start : start + 37]).scored)
    assert actual_rows == expected
    engine.reset_series(np.arange(2))
    assert table_to_rows(process_records(engine, records).scored) == expected


def test_nonoverlapping_supplied_paths_are_covered():
    days = np.random.default_rng(0).normal(size=(1500, 6)).cumsum(1)
    records = []
    for day, values in enumerate(days):
        actual = build_readings(values, start=START_TIME_S + 360 * day)
        records += [
            r | {"value": None, "forecast": 0, "horizon": h + 1} for h, r in enumerate(actual)
        ]
        records += actual
    table = process_records(create_engine(horizon=6, joint="copula"), records).scored
    inside = (table["joint_lower"] <= table["value"]) & (table["value"] <= table["joint_upper"])
    path_covered = inside.reshape(-1, 6).all(1)[300:]
    assert table["path_covered"][5::6][300:].tolist() == path_covered.tolist()
    assert path_covered.mean() == pytest.approx(0.9, abs=0.025)


def test_constant_series_gets_zero_width_and_adapts_to_later_noise():
    values = np.r_[np.full(300, 7.0), 7 + WALKS[0, :1500]]
    table = process_records(
        create_engine(horizon=2, joint="copula"), build_readings(values)
    ).intervals
    assert table["joint_lower"][599] == table["joint_upper"][599] == 7
    assert (table["joint_upper"] - table["joint_lower"])[-500:].mean() < 12


def test_joint_bands_cover_rare_events_that_marginal_bands_miss():
    rng = np.random.default_rng(0)
    events = rng.exponential(size=(6, 4000)) * (rng.random((6, 4000)) < 0.02)
    table = compute_scored_table(
        events, horizon=12, joint="copula", method="split", forecaster="last"
    )
    assert np.median(extract_paths(table, "upper") - extract_paths(table, "lower")) == 0
    assert get_covered_paths(table).mean() > 0.87
    assert compute_mean_width(table) < 10


def test_replay_writes_joint_bands_for_supplied_quantiles(tmp_path):
    sd = np.exp(np.random.default_rng(0).normal(size=2000))
    value = sd * np.random.default_rng(1).normal(size=2000)
    table = pl.DataFrame({"time": START_TIME_S + np.arange(2000), "value": value})
    table = table.with_columns(Forecast_Lower=1 - sd, forecast_upper=1 + sd)
    table.join(pl.DataFrame({"horizon": [1, 2]}), how="cross").write_csv(tmp_path / "in.csv")
    options = ("--horizon", 2, "--joint", "copula", "--method", "split")
    process = run_driftband("replay", tmp_path / "in.csv", "-o", tmp_path / "out.csv", *options)
    output = pl.read_csv(tmp_path / "out.csv", infer_schema_length=None)
    assert output["forecast"].to_numpy() == pytest.approx(1)
    assert np.corrcoef((output["upper"] - output["lower"])[2001::2], sd[1000:])[0, 1] > 0.99
    assert (
        f"joint bands held {output['path_covered'].mean():.2%}" in process.stdout + process.stderr
    )
    assert (output["joint_upper"] >= output["upper"]).all()


@pytest.mark.parametrize("radii", [copula_radii, bonferroni_radii])
@pytest.mark.parametrize("is_correlated", [False, True])
def test_offline_radii_cover_exchangeable_paths(radii, is_correlated):
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(200):
        errors = rng.standard_t(4, size=(700, 6))
        scores = abs(errors.cumsum(1) if is_correlated else errors)
        coverages.append((scores[500:] <= radii(scores[:500], 0.2)).all(1).mean())
    is_conservative = is_correlated and radii is bonferroni_radii
    assert 0.793 < np.mean(coverages) < (0.95 if is_conservative else 0.825)


@pytest.mark.parametrize("radii", [copula_radii, bonferroni_radii])
def test_offline_radii_are_infinite_for_few_paths_and_reject_invalid_input(radii):
    assert radii(np.ones((1, 3))).tolist() == radii(np.ones((8, 3))).tolist() == [np.inf] * 3
    for scores, alpha in (([1, 2], 0.1), ([[-1]], 0.1), ([[np.nan]], 0.1), ([[1, 1]], 1.5)):
        with pytest.raises(ValueError, match=r"scores|alpha"):
            radii(scores, alpha)
