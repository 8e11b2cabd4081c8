"""Users' own standard deviations and quantiles."""

import numpy as np
import pytest
from support import START_TIME_S, build_readings, create_engine, process_records, table_to_rows

RANDOM = np.random.default_rng(0)
SD = np.exp(RANDOM.normal(size=2000))
NOISE = SD * RANDOM.normal(size=2000)


def build_forecast_records(values, forecast=0.0, **columns):
    return [
        record | {"forecast": forecast} | {f"forecast_{n}": c[i] for n, c in columns.items()}
        for i, record in enumerate(build_readings(values))
    ]


def compute_scored_tail(records, **settings):
    table = process_records(create_engine(**settings), records).scored
    return {name: column[500:] for name, column in table.items()}


@pytest.mark.parametrize("method", ["split", "aci"])
@pytest.mark.parametrize(
    "uncertainty",
    [{"sd": SD / 3}, {"lower": -9 * SD, "upper": 9 * SD}],
    ids=["overconfident", "underconfident"],
)
def test_miscalibrated_spreads_are_rescaled_proportionally(method, uncertainty):
    table, wide = (
        compute_scored_tail(build_forecast_records(NOISE, **uncertainty), method=method),
        SD[500:] > 1,
    )
    assert table["covered"][wide].mean() == pytest.approx(0.9, abs=0.035)
    assert table["covered"][~wide].mean() == pytest.approx(0.9, abs=0.035)
    assert np.median((table["upper"] - table["lower"]) / SD[500:]) == pytest.approx(3.29, rel=0.12)


def test_quantiles_give_conformalised_quantile_regression():
    lower, upper = 5 - SD - 1, 5 + 2 * SD + 1
    table = compute_scored_tail(
        build_forecast_records(5 + NOISE, 5.0, lower=lower, upper=upper)[:501], method="split"
    )
    width = upper - lower
    scores = np.maximum(lower - 5 - NOISE, 5 + NOISE - upper) / width
    margin = sorted(scores[:500])[450] * width[500]
    assert table["lower"] == pytest.approx([lower[500] - margin])
    assert table["upper"] == pytest.approx([upper[500] + margin])
    assert table["forecast"].tolist() == [5.0]


def test_crossed_quantiles_are_reordered():
    crossed = table_to_rows(
        compute_scored_tail(build_forecast_records(NOISE, lower=2 * SD, upper=-SD))
    )
    assert crossed == table_to_rows(
        compute_scored_tail(build_forecast_records(NOISE, lower=-SD, upper=2 * SD))
    )


def test_a_forecast_is_echoed_however_late_its_value_and_defaults_to_the_midpoint():
    engine, band = (
        create_engine(horizon=2),
        {"series": "s", "forecast_lower": 1, "forecast_upper": 7},
    )
    sent = [
        band | {"time": START_TIME_S, "forecast": 0.1},
        band | {"time": START_TIME_S + 60, "horizon": 2},
    ]
    assert process_records(engine, sent).intervals["forecast"].tolist() == [0.1, 4]
    assert process_records(engine, build_readings([3, 3])).scored["forecast"].tolist() == [0.1, 4]
    assert process_records(engine, [{"series": "s", "forecast": 9}]).intervals[
        "forecast"
    ].tolist() == [9]


@pytest.mark.parametrize("sent", [slice(0, 1000), slice(1000, None)], ids=["stops", "starts"])
def test_scores_keep_their_units_when_deviations_start_or_stop(sent):
    values = 1e6 * NOISE / SD
    records = build_forecast_records(values)
    records[sent] = build_forecast_records(values, sd=np.full(2000, 1e6))[sent]
    assert compute_scored_tail(records, method="split")["upper"] == pytest.approx(1.645e6, rel=0.15)


def test_zero_spreads_do_not_inflate_other_bands():
    night = np.arange(2000) % 24 < 12
    values = np.where(night, 0.01, 1) * NOISE / SD
    table = compute_scored_tail(build_forecast_records(values, sd=1.0 - night), method="split")
    assert table["covered"].mean() == pytest.approx(0.9, abs=0.03)
    assert table["upper"].max() < 3


@pytest.mark.parametrize("bad", [{"sd": [-1]}, {"lower": [1]}, {"lower": [0], "upper": [1e40]}])
def test_invalid_uncertainty_is_rejected(bad):
    results = process_records(create_engine(), build_forecast_records([1], **bad))
    assert [rejection.reason for rejection in results.rejections] == ["bad_uncertainty"]
