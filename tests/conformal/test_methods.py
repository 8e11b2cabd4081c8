"""Each interval method against its oracle, its guarantee and a common set of properties."""

import copy

import numpy as np
import oracles
import pytest
from numpy.testing import assert_array_equal

from driftband.conformal import Calibrator, Calibrators
from driftband.conformal.intervals.base import BAND_DTYPE, OPERATION_DTYPE, PendingPredictions
from driftband.conformal.intervals.cohort import COHORT_RULES
from driftband.conformal.presets import METHODS, create_method
from driftband.conformal.rows import Rows

every_method = pytest.mark.parametrize("method", METHODS)
create_rng = np.random.default_rng
STREAMS = {
    "smooth": create_rng(0).normal(size=260),
    "ties": create_rng(1).integers(-3, 4, 260).astype(float),
    "constant": np.zeros(260),
    "growing": np.arange(260.0),
}


def compute_intervals(values, method, alpha=0.1, **options):
    return Calibrators(method, alpha, **options).calibrate_many([0] * len(values), 0.0, values)


def get_covered_mask(bands, values):
    return (bands.lower <= values) & (values <= bands.upper)


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("alpha", [0.1, 0.3])
@pytest.mark.parametrize(
    ("method", "oracle"),
    [
        ("split", oracles.compute_split_offsets),
        ("nexcp", oracles.compute_nexcp_offsets),
        ("enbpi", oracles.compute_enbpi_offsets),
    ],
)
def test_fixed_level_methods_match_their_oracles(method, oracle, alpha, stream):
    values = STREAMS[stream]
    bands = compute_intervals(values, method, alpha, window=49)
    expected = [oracle(values[:i].tolist(), alpha, 49) for i in range(len(values))]
    assert_array_equal(np.c_[bands.lower, bands.upper], expected)


@pytest.mark.parametrize("stream", STREAMS)
def test_aci_matches_its_oracle(stream):
    values = STREAMS[stream]
    expected = list(oracles.compute_aci_radii(values.tolist(), 0.1, 49))
    assert_array_equal(compute_intervals(values, "aci", window=49).upper, expected)


@pytest.mark.parametrize(
    ("alpha", "min_score_count"), [(0.1, 9), (0.005, 199), (0.01, 99), (0.25, 3)]
)
def test_split_is_finite_exactly_from_the_minimum_score_count(alpha, min_score_count):
    bands = compute_intervals(np.arange(300.0), "split", alpha)
    assert np.isfinite(bands.upper).argmax() == bands.calibrated.argmax() == min_score_count


@pytest.mark.parametrize("method", ["auto", "aci", "pid"])
def test_feedback_maintains_coverage_when_errors_grow(method):
    values = create_rng(0).normal(size=20_000) * 1.0005 ** np.arange(20_000)
    assert get_covered_mask(compute_intervals(values, method), values).mean() == pytest.approx(
        0.9, abs=0.01
    )


@every_method
@pytest.mark.parametrize("alpha", [0.005, 0.1, 0.5])
def test_exchangeable_errors_get_nominal_coverage_and_near_optimal_width(method, alpha):
    values = create_rng(0).normal(size=40_000)
    bands = compute_intervals(values, method, alpha)
    assert 1 - get_covered_mask(bands, values)[2000:].mean() == pytest.approx(alpha, rel=0.35)
    optimal_width = 2 * np.quantile(abs(values), 1 - alpha)
    assert np.median(bands.upper - bands.lower) == pytest.approx(optimal_width, rel=0.2)


@every_method
def test_bands_are_nested_and_in_the_order_of_alpha_arguments(method):
    bands = compute_intervals(create_rng(0).standard_t(3, 3000), method, [0.1, 0.005, 0.11])
    assert (np.diff(bands.upper[:, [2, 0, 1]].clip(max=1e9)) >= 0).all()
    assert (np.diff(bands.lower[:, [2, 0, 1]].clip(min=-1e9)) <= 0).all()


@every_method
def test_single_calls_equal_the_batch_and_prediction_has_no_side_effect(method):
    series_count = 1 if method in COHORT_RULES else 3  # A cohort's series affect each other.
    slots = create_rng(0).integers(1, 1 + series_count, 900)
    values = create_rng(1).normal(size=900)
    batch = Calibrators(method).calibrate_many(slots, 1.0, values)
    calibrator = Calibrator(method)
    for row in np.flatnonzero(slots == 1):
        calibrator.predict_one(123.0)
        interval = calibrator.predict_one(1.0)
        assert (interval.lower, interval.upper) == (batch.lower[row], batch.upper[row])
        calibrator.learn_one(interval, values[row])


@every_method
def test_value_affects_only_later_intervals(method):
    values = create_rng(0).normal(size=400)
    before = compute_intervals(values, method)
    values[300:] += 50
    after = compute_intervals(values, method)
    assert_array_equal(before.upper[:301], after.upper[:301])
    assert_array_equal(before.lower[:301], after.lower[:301])
    assert (before.upper[301:] != after.upper[301:]).any()


@every_method
def test_deep_copy_continues_like_the_original(method):
    slots, values = np.arange(900) % 4, create_rng(0).normal(size=900)
    original = Calibrators(method)
    original.calibrate_many(slots, 0.0, values)
    duplicate = copy.deepcopy(original)
    original.calibrate_many(slots, 0.0, values)
    duplicate.calibrate_many(slots, 0.0, values)
    bands = [
        calibrators.calibrate_many(slots + 1, 0.0, values) for calibrators in (original, duplicate)
    ]
    assert_array_equal(bands[0].upper, bands[1].upper)


@every_method
def test_reset_cohort_behaves_like_a_new_one_and_others_are_unchanged(method):
    def run_cohort(instance, cohort_index):
        operations = np.zeros(300, OPERATION_DTYPE)
        operations["should_predict"] = operations["should_update"] = True
        operations["horizon"] = 1
        operations["cohort_horizon_index"] = cohort_index
        operations["calibrator_index"] = 5 * cohort_index + np.arange(300) % 5
        operations["value"] = create_rng(0).normal(size=300)
        pending = PendingPredictions(
            np.zeros((1, 1), BAND_DTYPE),
            np.zeros(1, instance.context_dtype),
            Rows(instance.correction_context_dtype),
        )
        return instance.run_operations(operations, np.empty((1, 0)), pending)["upper"]

    instance = create_method(method, [0.1])
    expected = run_cohort(instance, 1)
    run_cohort(instance, 2)
    unmodified = copy.deepcopy(instance)
    instance.reset_calibrators(np.arange(5, 10))
    instance.reset_cohorts(np.array([1, 99]))
    assert_array_equal(run_cohort(instance, 1), expected)
    assert_array_equal(run_cohort(instance, 2), run_cohort(unmodified, 2))


def test_late_values_are_learned_against_the_forecast_as_issued():
    calibrators = Calibrators("split")
    issued = [calibrators.predict_many([0, 1], [100.0 * i, 0.0]) for i in range(9)]
    for i in reversed(range(9)):
        calibrators.learn_many(issued[i], [100.0 * i + 2, 3.0])
    assert calibrators.predict_many([0, 1], 0.0).upper.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Calibrator(alpha=0), "alpha"),
        (lambda: Calibrator(alpha=[0.1, 1]), "alpha"),
        (lambda: Calibrator("best"), "method"),
        (lambda: Calibrator("split", window=0), "window"),
        (lambda: Calibrator().predict_one(np.nan), "forecasts"),
        (lambda: Calibrators().predict_many([-1], [0.0]), "slots"),
        (lambda: Calibrators().calibrate_many([0, 1], 0.0, [1.0, np.inf]), "values"),
        (lambda: Calibrators().calibrate_many([0, 1], 0.0, [1.0, 2.0, 3.0]), "values"),
        (lambda: Calibrator().learn_one(Calibrator("aci").predict_one(0), 1), "other settings"),
    ],
)
def test_invalid_argument_error_names_the_parameter(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
