"""`driftband compare`, and SPCI."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from support import START_TIME_S, build_readings, create_engine, process_records, run_driftband

from driftband.models.spci import compute_spci_offsets
from driftband.streams.offline.compare import CompareSettings, compare_methods

HOURS = np.arange(900)
VALUES = np.random.default_rng(0).normal(size=900) * np.where(HOURS % 24 < 3, 8, 1)
RECORDS = [record | {"forecast": 0.0} for record in build_readings(VALUES, step_s=3600)]


@pytest.fixture
def input_path(tmp_path):
    pl.DataFrame(RECORDS).write_csv(tmp_path / "in.csv")
    return tmp_path / "in.csv"


def test_command_prints_every_method_with_the_best_first(input_path):
    lines = run_driftband("compare", input_path).stdout.splitlines()
    assert lines[0].startswith("alpha 0.1: ")
    methods = [line.split()[0] for line in lines if line.count("%") > 1]
    assert sorted(methods) == ["aci", "auto", "enbpi", "nexcp", "pid", "spci", "split"]
    assert methods[0] == "auto"


def test_metrics_use_only_rows_at_which_all_methods_are_calibrated(input_path):
    settings = CompareSettings(methods=("split", "enbpi"), alpha=(0.2, 0.1))
    for comparison, alpha in zip(compare_methods(input_path, settings), (0.1, 0.2), strict=True):
        first = round(2 / alpha) - 1
        assert comparison[:3] == (alpha, 900 - first, 1)
        for score in comparison.scores:
            table = process_records(
                create_engine(method=score.method, alpha=(alpha,)), RECORDS
            ).scored
            lower, upper, covered = (table[name][first:] for name in ("lower", "upper", "covered"))
            outside = abs(VALUES[first:] - VALUES[first:].clip(lower, upper))
            hours = (START_TIME_S // 3600 + HOURS[first:]) % 24
            assert score.coverage == covered.mean()
            assert score.worst_hour == min(covered[hours == hour].mean() for hour in range(24))
            assert score.width == pytest.approx(np.mean(upper - lower))
            assert score.winkler == pytest.approx(np.mean(upper - lower + 2 / alpha * outside))
            assert score.relative == pytest.approx(score.winkler / comparison.scores[0].winkler)


def test_values_without_timestamps_are_compared_at_several_horizons(tmp_path):
    pl.DataFrame({"a": VALUES.cumsum(), "b": np.ones(900)})[:300].write_csv(tmp_path / "in.csv")
    settings = CompareSettings(methods=("split", "spci"), horizon=2, forecaster="last")
    (comparison,) = compare_methods(tmp_path / "in.csv", settings)
    assert comparison.series == 2
    for score in comparison.scores:
        assert np.isnan(score.worst_hour)
        assert 1 <= score.relative < 2


def test_cohort_methods_are_included_and_independent_of_row_order(tmp_path):
    values = np.random.default_rng(0).normal(size=(101, 50)) * 1.05 ** np.arange(50)
    table = pl.DataFrame(
        [
            r
            for i, series_values in enumerate(values)
            for r in build_readings(series_values, f"s{i:03}")
        ]
    )
    scores_by_order = []
    for order in (["series", "time"], ["time", "series"]):
        table.sort(order).write_csv(tmp_path / "in.csv")
        (comparison,) = compare_methods(tmp_path / "in.csv", CompareSettings(forecaster="last"))
        scores_by_order.append({score.method: score.winkler for score in comparison.scores})
    assert scores_by_order[0] == scores_by_order[1]
    assert {"cohort", "tqa-b", "tqa-e"} < scores_by_order[0].keys()


def test_invalid_comparison_error_names_the_cause(input_path):
    with pytest.raises(ValueError, match="choose among auto"):
        CompareSettings(methods=("best",))
    with pytest.raises(ValueError, match="hopcpt requires --model"):
        compare_methods(input_path, CompareSettings(methods=("hopcpt",)))
    with pytest.raises(ValueError, match="too short"):
        compare_methods(input_path, CompareSettings(methods=("split",), alpha=(0.001,)))


@pytest.mark.parametrize("horizon", [1, 3])
def test_spci_uses_only_past_residuals(horizon):
    changed = np.r_[VALUES[:200], VALUES[200:260] + 100]
    before, after = (
        compute_spci_offsets(v, np.r_[0.1], horizon, 100) for v in (VALUES[:260], changed)
    )
    assert_array_equal(before[:, : 200 + horizon], after[:, : 200 + horizon])
    assert (before != after).any()


def test_spci_narrows_intervals_for_autocorrelated_residuals():
    errors = np.convolve(np.random.default_rng(0).normal(size=1500), 0.9 ** np.arange(50))[:1500]
    lower, upper = compute_spci_offsets(errors, np.r_[0.1], 1, 500)[:, 500:, 0]
    assert ((lower <= errors[500:]) & (errors[500:] <= upper)).mean() > 0.83
    assert np.mean(upper - lower) < 0.65 * np.ptp(np.quantile(errors, [0.05, 0.95]))
