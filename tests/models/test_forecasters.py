"""The forecaster interface, the fallback, and the river integration."""

import copy
import textwrap

import numpy as np
import pytest
from river import checks, linear_model, preprocessing, time_series
from service_support import run_service
from support import REPOSITORY_ROOT, build_readings, create_engine, process_records, table_to_rows
from time_patterns import IRREGULAR_STEP_INDICES

from driftband.models.builtin.forecaster import BuiltinForecaster
from driftband.models.forecaster import Readings
from driftband.models.river import ConformalForecaster, ConformalRegressor, RiverForecaster
from driftband.models.river.expression import parse_river_model

HOLT_WINTERS = "time_series.HoltWinters(alpha=0.3, beta=0.01, gamma=0.4, seasonality=12)"
LINEAR = "preprocessing.StandardScaler() | linear_model.LinearRegression(optim.SGD(0.005))"
FOREST = "forest.ARFRegressor(n_models=2, grace_period=10)"


def generate_sinusoid(length, seed=0):
    noise = np.random.default_rng(seed).normal(size=length)
    return 100 + 10 * np.sin(np.arange(length) * np.pi / 6) + 0.3 * noise


def build_batch(values, slot=0, features=None):
    count = len(values)
    features = np.empty((count, 0)) if features is None else features
    slots, cadence = np.zeros(count, np.int32) + slot, np.full(count, 3600 * 10**9)
    return Readings(slots, cadence.cumsum(), cadence, values, features)


def slice_readings(readings, start, end):
    return Readings(*(column[start:end] for column in readings))


def write_forecaster(tmp_path, source):
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    return f"python:{tmp_path / 'mine.py'}:Mine"


def test_each_series_matches_independent_river_model():
    values = {"a": generate_sinusoid(60), "b": 5 * generate_sinusoid(60, 1)}
    per_series_records = [build_readings(series, name) for name, series in values.items()]
    interleaved = [r for pair in zip(*per_series_records, strict=True) for r in pair]
    issued = process_records(
        create_engine(forecaster=f"river:{HOLT_WINTERS}", horizon=3), interleaved
    ).intervals
    for name, series in values.items():
        model, row_mask = parse_river_model(HOLT_WINTERS), issued["series"] == name
        sources = issued["forecaster"][row_mask].tolist()
        assert sources == ["builtin"] * 11 * 3 + ["river"] * 49 * 3
        for i, value in enumerate(series):
            model.learn_one(value)
            if i >= 11:
                assert issued["forecast"][row_mask][3 * i : 3 * i + 3].tolist() == model.forecast(3)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize("expression", [LINEAR, "linear_model.LinearRegression"])
def test_regressor_learns_at_any_scale(expression, scale):
    values = scale * generate_sinusoid(500)
    forecasts = (
        RiverForecaster(parse_river_model(expression)).forecast_many(build_batch(values), 3).value
    )
    for step in (1, 2, 3):
        error = abs(forecasts[300:-step, step - 1] - values[300 + step :]).mean()
        assert error < 0.3 * abs(values[step:] - values[:-step]).mean()


def test_regressor_uses_features():
    driver = 1e4 + np.random.default_rng(0).normal(size=(700, 1)).cumsum(0)
    values = np.roll(driver[:, 0], 1)
    forecaster = RiverForecaster(linear_model.LinearRegression())
    forecasts = forecaster.forecast_many(build_batch(values, features=driver), 1).value
    assert abs(forecasts[500:-1, 0] - values[501:]).mean() < 0.4


@pytest.mark.parametrize("expression", [HOLT_WINTERS, LINEAR, FOREST])
def test_restore_rebuilds_identical_model(expression):
    features = np.random.default_rng(1).normal(size=(150, 2))
    features[:40] = features[::7] = np.nan
    readings = build_batch(generate_sinusoid(150), np.zeros(150, np.int32), features)
    expected = RiverForecaster(parse_river_model(expression), 20).forecast_many(readings, 2).value
    saved, actual = {}, []
    for start, end in zip([0, 5, 20, 40, 41, 79, 130], [5, 20, 40, 41, 79, 130, 150], strict=True):
        forecaster = RiverForecaster(parse_river_model(expression), 20)
        for name, array in saved.items():
            forecaster.get_state()[name].load(array)
        actual.append(forecaster.forecast_many(slice_readings(readings, start, end), 2).value)
        saved = {name: rows.array.copy() for name, rows in forecaster.get_state().items()}
    np.testing.assert_array_equal(np.vstack(actual), expected)
    assert np.isfinite(expected[12:]).all()


FAILING_MODEL_SOURCE = """
    from river import time_series

    class Mine(time_series.base.Forecaster):
        last = 0.0

        def learn_one(self, y, x=None):
            if y == -1:
                raise RuntimeError("no")
            self.last = float("nan") if y == -2 else self.last * 0 + y

        def forecast(self, horizon, xs=None):
            return [1 / (self.last + 3)] * horizon
"""


@pytest.mark.parametrize(("bad_value", "fallback_count"), [(-1, 0), (-2, 3), (-3, 1)])
def test_model_failure_affects_one_series_temporarily(tmp_path, bad_value, fallback_count):
    values = generate_sinusoid(100)
    clean, corrupted = (
        build_readings(values, "clean"),
        build_readings([*values[:50], bad_value, *values[51:]], "bad"),
    )
    name = write_forecaster(tmp_path, FAILING_MODEL_SOURCE)
    issued = table_to_rows(
        process_records(create_engine(forecaster=name), corrupted + clean).intervals
    )
    assert issued[100:] == table_to_rows(
        process_records(create_engine(forecaster=name), clean).intervals
    )
    fallback_indices = [i for i, row in enumerate(issued) if row["forecaster"] == "builtin"]
    assert fallback_indices == list(range(50, 50 + fallback_count))
    assert all(row["forecast"] is not None for row in issued)
    assert issued[99]["forecast"] == issued[199]["forecast"]


def test_reset_series_restores_initial_state():
    engine, records = (
        create_engine(forecaster=f"river:{HOLT_WINTERS}"),
        build_readings(generate_sinusoid(40)),
    )
    first = table_to_rows(process_records(engine, records).intervals)
    engine.reset_series(np.array([0]))
    assert table_to_rows(process_records(engine, records).intervals) == first


DELAYED_MODEL_SOURCE = """
    import numpy as np
    from driftband.models.forecaster import Forecaster, Forecasts

    class Mine(Forecaster):
        def forecast_many(self, readings, horizon):
            ready = readings.time >= (1_750_000_000 + 60 * 200) * 10**9
            value = np.where(ready, 0.0, np.nan)[:, None].repeat(horizon, 1)
            return Forecasts(value, value + 1000)
"""


def test_scores_keep_units_when_model_replaces_fallback(tmp_path):
    engine = create_engine(
        forecaster=write_forecaster(tmp_path, DELAYED_MODEL_SOURCE), method="split", horizon=4
    )
    values = 1000 * np.random.default_rng(0).normal(size=300)
    issued = process_records(engine, build_readings(values)).intervals
    row_mask = issued["forecaster"] == "Mine"
    assert row_mask.sum() == 400
    assert np.median(issued["upper"][row_mask]) == pytest.approx(1645, rel=0.25)


def test_wrong_output_shape_error_names_shapes(tmp_path):
    name = write_forecaster(tmp_path, DELAYED_MODEL_SOURCE.replace(".repeat(horizon, 1)", ""))
    with pytest.raises(ValueError, match=r"Mine must give .* \(5, 2\), not \(5, 1\)"):
        process_records(create_engine(forecaster=name, horizon=2), build_readings(range(5)))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("arima", "must be one of builtin, last, pdtrans:MODEL"),
        ("river:HoltWinters(0.3)", "river has no class HoltWinters"),
        ("river:time_series.HoltWinters()", "alpha"),
        ("river:time_series.HoltWinters(0.3", "cannot make a river model"),
        ("river:linear_model.LogisticRegression", "no river regressor"),
        ("river:time_series.HoltWinters(print(1))", "river has no class print"),
        ("river:time_series.snarimax.collections.Counter()", "river has no class"),
        ("python:nowhere.py:Mine", "No such file"),
        ("python:math:Mine", "Mine"),
    ],
)
def test_invalid_forecaster_name_error_names_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        create_engine(forecaster=name)


@pytest.mark.parametrize("estimator_class", [ConformalRegressor, ConformalForecaster])
def test_estimators_pass_river_checks(estimator_class):
    checks.check_estimator(estimator_class(**next(estimator_class._unit_test_params())))


def test_pipeline_covers_with_delayed_labels():
    rng = np.random.default_rng(0)
    model = preprocessing.StandardScaler() | ConformalRegressor(linear_model.LinearRegression())
    pending, covered, widths = [], [], []
    for a, noise in rng.normal(size=(2000, 2)):
        pending.append(({"a": a}, 5 * a + noise, model.predict_one({"a": a}, with_interval=True)))
        if len(pending) > 10:
            x, y, interval = pending.pop(0)
            model.learn_one(x, y, interval=interval)
            covered.append(y in interval)
            widths.append(interval.upper - interval.lower)
    assert np.mean(covered[300:]) == pytest.approx(0.9, abs=0.025)
    assert np.median(widths[300:]) == pytest.approx(3.3, rel=0.15)
    assert model.predict_one({"a": 1}) == copy.deepcopy(model).predict_one({"a": 1})


def test_time_series_model_is_calibrated_per_step():
    values = np.random.default_rng(0).normal(size=1500).cumsum()
    model = ConformalForecaster(time_series.HoltWinters(alpha=0.99), horizon=4, method="split")
    for value in values:
        model.learn_one(value)
    radii = [band.upper - band.forecast for band in model.forecast(4, with_interval=True)]
    assert radii == pytest.approx(1.645 * np.sqrt([1, 2, 3, 4]), rel=0.12)


def test_documented_forecaster_smooths_and_restores_state(tmp_path):
    page = (REPOSITORY_ROOT / "docs/forecasters.md").read_text()
    source = page.partition("`smooth.py`:\n\n```python\n")[2].partition("```")[0]
    name, records = (
        write_forecaster(tmp_path, source.replace("Smooth", "Mine")),
        build_readings([4, 8, 0, 8, 5, 10]),
    )
    settings = {"forecaster": name, "horizon": 2, "data": str(tmp_path / "data")}
    batches = (run_service(batch, **settings)["intervals"] for batch in (records[:3], records[3:]))
    issued = [row for batch in batches for row in batch]
    assert [row["forecast"] for row in issued] == np.repeat([4, 6, 4, 5, 5, 6], 2).tolist()
    assert {row["forecaster"] for row in issued} == {"Mine"}


@pytest.mark.parametrize("pattern", IRREGULAR_STEP_INDICES)
def test_builtin_forecasts_stay_accurate_with_repeated_or_decreasing_times(pattern):
    values = generate_sinusoid(3000)
    readings = build_batch(values)
    readings = readings._replace(time=IRREGULAR_STEP_INDICES[pattern] * readings.cadence)
    forecasts = BuiltinForecaster().forecast_many(readings, 3).value
    assert np.isfinite(forecasts).all()
    assert abs(forecasts[500:-1, 0] - values[501:]).mean() < 0.2 * abs(np.diff(values)).mean()
