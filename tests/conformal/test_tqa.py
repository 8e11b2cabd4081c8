"""The published TQA methods against the authors' outputs, and against their guarantees."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from driftband.conformal.metrics import tail_coverage
from driftband.conformal.offline.tqa import TQAB, TQAE, CohortSplit

create_rng = np.random.default_rng
every_method = pytest.mark.parametrize("method", [CohortSplit, TQAB, TQAE])


def load_cases(shared, name):
    return json.loads((shared / "golden" / name).read_text())["cases"]


def assert_close(actual, expected, null=np.nan):
    expected = np.array(expected, float)
    assert_allclose(actual, np.where(np.isnan(expected), null, expected), rtol=0, atol=1e-6)


def generate_scores(count, steps, seed=0):
    """Return absolute errors with a different constant scale for each series."""
    generator = create_rng(seed)
    return abs(generator.normal(size=(count, steps))) * generator.lognormal(0, 0.5, (count, 1))


def test_tqa_b_matches_reference_outputs(shared):
    for case in load_cases(shared, "tqa_b.json"):
        method = TQAB(case["alpha"], case["beta"], case["max_level"])
        actual = method.calibrate_many(case["calibration_scores"], case["test_scores"])
        for name in ("rank", "level", "radius"):
            assert_close(getattr(actual, name), case[name])


def test_tqa_e_matches_reference_outputs(shared):
    for case in load_cases(shared, "tqa_e.json"):
        method = TQAE(case["alpha"], case["gamma"], case["decay_below_zero"])
        actual = method.calibrate_many(case["calibration_scores"], case["test_scores"])
        assert_close(actual.radius, case["radius"], null=np.inf)
        assert_close(1 - actual.level, np.array(case["a"])[:, :-1])
        assert_array_equal(np.array(case["test_scores"]) > actual.radius, case["miss"])


def test_tqa_b_matches_oracle_after_one_million_steps():
    scores = create_rng(0).exponential(size=(14, 1_000_000))
    actual = TQAB(0.2).calibrate_many(scores[:12], scores[12:])
    for step in range(-50, 0):
        decayed = scores[:, step - 300 : step] @ 0.8 ** np.arange(299, -1, -1)
        rank = (decayed[:12] < decayed[12:, None]).mean(axis=1)
        excess, base_level = rank - 0.8, 0.8 * 13 / 12
        level = base_level + (0.99 - base_level) / 0.2 * np.where(excess > 0, excess, excess / 16)
        assert_array_equal(actual.rank[:, step], rank)
        assert_allclose(actual.radius[:, step], np.quantile(scores[:12, step], level))


@every_method
def test_stepwise_equals_batch_and_prediction_preserves_state(method):
    calibration, test = generate_scores(40, 30), generate_scores(5, 30, seed=1)
    batch_radii, stepwise = method().calibrate_many(calibration, test), method()
    for step in range(30):
        assert (stepwise.predict_many(calibration[:, step]) == batch_radii.radius[:, step]).all()
        stepwise.calibrate_many(calibration[:, [step]], test[:, [step]])


def test_adjustments_preserve_mean_coverage_and_raise_tail_coverage():
    calibration, test = generate_scores(1000, 40), generate_scores(1000, 40, seed=1)
    tails = []
    for method in (CohortSplit(), TQAB(), TQAE()):
        covered = (test <= method.calibrate_many(calibration, test).radius)[:, 20:]
        assert 0.885 < covered.mean() < 0.95
        tails.append(tail_coverage(covered.mean(axis=1)))
    assert tails[0] + 0.05 < tails[1] < tails[2]


def test_tqa_e_bounds_miss_rate_of_worst_series():
    radius = TQAE().calibrate_many(generate_scores(50, 2000), np.full((1, 2000), 1e6)).radius
    assert np.isfinite(radius).mean() <= 0.1 + 0.15 / (0.05 * 2000)


def test_tqa_b_never_narrows_high_error_series():
    calibration, test = generate_scores(200, 9), np.array([[0.0] * 9, [99.0] * 9])
    easy, hard = TQAB(0.01).calibrate_many(calibration, test).radius
    assert (hard >= easy).all()
    assert np.isinf(TQAB().calibrate_many(calibration[:5], test).radius).all()


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: TQAB(0.5), "alpha"),
        (lambda: TQAE(gamma=0), "gamma"),
        (lambda: TQAE().calibrate_many([[1.0, 2.0]], [[1.0]]), "steps"),
        (lambda: TQAE().calibrate_many([[-1.0]], [[1.0]]), "absolute errors"),
        (lambda: TQAB().calibrate_many([[1.0]], [[np.nan]]), "test"),
        (lambda: CohortSplit().calibrate_many([1.0], [1.0]), "shape"),
    ],
)
def test_invalid_argument_error_names_cause(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
