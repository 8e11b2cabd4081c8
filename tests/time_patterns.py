"""Sequences of 3,000 step indices in which time repeats or decreases."""

import numpy as np

_STEPS = np.arange(3000)
IRREGULAR_STEP_INDICES = {
    "constant": 0 * _STEPS,
    "groups_of_five": _STEPS // 5,
    "long_repeat": np.where(_STEPS < 1000, _STEPS, np.maximum(_STEPS - 1000, 1000)),
    "step_back": np.where(_STEPS < 1500, _STEPS, _STEPS - 700),
}
