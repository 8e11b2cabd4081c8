"""Recursive least squares with drifting weights, and shrinkage of its predictions."""

import numpy as np

from ..jit import Array, kernel
from ..typed_records import Struct, create_dtype
from .intrinsics import VECTOR_WIDTH, add_scaled, compute_dot

HUBER_THRESHOLD = 2
"""Tuned. Errors beyond this many standard deviations are down-weighted."""
MAX_LEVERAGE = 25
"""Tuned. The most that one sample adds to `Shrinkage.sum_xx`."""
SHRINKAGE_FORGETTING_RATE = 0.003
"""Tuned. The per-sample decay of the sums in `Shrinkage`."""
SHRINKAGE_RIDGE = 2
"""Tuned. Added to `sum_xx`, so that the factor starts at zero."""
SHRINKAGE_GAIN = 1.2
"""Tuned. Scales the fitted slope, so that a nearly unbiased model is not shrunk."""
_EPSILON = 1e-12


class Regression(Struct):
    """A linear model, the last Kalman gain, and the weights' covariance, all float32."""

    weights: Array
    gain: Array
    covariance: Array


class Shrinkage(Struct):
    """Decayed sums for the regression of observed targets (y) on a model's predictions (x)."""

    sum_xy: float
    sum_xx: float


SHRINKAGE_DTYPE = create_dtype(Shrinkage)


def create_regression_dtype(input_count: int) -> np.dtype[np.void]:
    """Return the dtype of a `Regression`. `input_count` must be a multiple of `VECTOR_WIDTH`."""
    assert input_count % VECTOR_WIDTH == 0
    vector, matrix = ("f4", input_count), ("f4", (input_count, input_count))
    return create_dtype(Regression, weights=vector, gain=vector, covariance=matrix)


@kernel
def predict_linear(weights: Array, inputs: Array) -> float:
    """Return the dot product of two float32 vectors."""
    return compute_dot(weights, inputs)


@kernel
def update_least_squares(
    model: Regression,
    inputs: Array,
    error: float,
    noise_variance: float,
    prior: float,
    drift: float,
) -> None:
    """Apply one Kalman filter update to `model`, in place.

    Parameters
    ----------
    model : Regression
        Keeps this update's gain, so that other weights on the same inputs can `apply_gain`.
    inputs : float32 array
        The regressors of this observation.
    error : float
        The target minus the model's prediction.
    noise_variance : float
        The variance of the observation.
    prior : float
        The initial variance of each weight. It is also the maximum, which prevents windup.
    drift : float
        The variance added to each weight per update.
    """
    size, covariance, gain = len(model.weights), model.covariance, model.gain
    for i in range(size):
        variance = covariance[i, i]
        covariance[i, i] = min(variance + drift, prior) if variance > 0 else prior
    for i in range(size):
        gain[i] = compute_dot(covariance[i], inputs)
    prediction_variance = compute_dot(gain, inputs)
    if not prediction_variance >= 0:  # Rounding made the covariance indefinite: reset it.
        covariance[:] = 0
        gain[:] = 0
        return
    # The gain is scaled in two stages, so that the covariance stays exactly symmetric.
    inverse_sd = np.float32(1 / np.sqrt(noise_variance + prediction_variance))
    for i in range(size):
        gain[i] *= inverse_sd
    for i in range(size):
        add_scaled(covariance[i], -gain[i], gain)
    for i in range(size):
        gain[i] *= inverse_sd
    apply_gain(model, model.weights, error)


@kernel
def apply_gain(model: Regression, weights: Array, error: float) -> None:
    """Add `error` times the gain of the model's last update to `weights`, in place."""
    add_scaled(weights, error, model.gain)


@kernel
def update_shrinkage(state: Shrinkage, predicted: float, actual: float, noise_sd: float) -> None:
    """Update the Huber-weighted regression of `actual` on `predicted`, through the origin.

    Parameters
    ----------
    state : Shrinkage
        Modified in place.
    predicted, actual : float
        The model's prediction and the observed target, in the same units.
    noise_sd : float
        The standard deviation of the prediction error. Must be positive.
    """
    huber_factor = max(1.0, abs(actual - predicted) / (HUBER_THRESHOLD * noise_sd))
    weight = min(1 / (noise_sd**2 * huber_factor), MAX_LEVERAGE / (predicted**2 + _EPSILON))
    state.sum_xy += weight * predicted * actual - SHRINKAGE_FORGETTING_RATE * state.sum_xy
    state.sum_xx += weight * predicted**2 - SHRINKAGE_FORGETTING_RATE * state.sum_xx


@kernel
def get_shrinkage_factor(state: Shrinkage) -> float:
    """Return the multiplier in [0, 1] for a model's predictions: 0 if it only fits noise."""
    return max(0.0, min(SHRINKAGE_GAIN * state.sum_xy / (state.sum_xx + SHRINKAGE_RIDGE), 1.0))
