"""Creates an interval method from its name."""

from collections.abc import Iterable

from .intervals.auto.method import AutoMethod
from .intervals.base import Method
from .intervals.cohort import COHORT_RULES, CohortMethod
from .intervals.ncp import NeighborhoodMethod
from .intervals.windowed import (
    ABSOLUTE_SCORE,
    ACI_LEVEL,
    FIXED_LEVEL,
    PID_LEVEL,
    SIGNED_SCORE,
    WindowedMethod,
    WindowedMethodConfig,
)
from .limits import validate_alphas

WINDOWED_METHODS = {
    "split": WindowedMethodConfig(ABSOLUTE_SCORE, window=500, decay=1.0, level=FIXED_LEVEL),
    "enbpi": WindowedMethodConfig(SIGNED_SCORE, window=200, decay=1.0, level=FIXED_LEVEL),
    "nexcp": WindowedMethodConfig(ABSOLUTE_SCORE, window=500, decay=0.99, level=FIXED_LEVEL),
    "aci": WindowedMethodConfig(ABSOLUTE_SCORE, window=500, decay=1.0, level=ACI_LEVEL),
    "pid": WindowedMethodConfig(ABSOLUTE_SCORE, window=100, decay=1.0, level=PID_LEVEL),
}
METHODS = ("auto", *WINDOWED_METHODS, *COHORT_RULES, "ncp")


def create_method(name: str, alphas: Iterable[float], window: int | None = None) -> Method:
    """Return a method with no calibrators yet.

    Parameters
    ----------
    name : str
        One of `METHODS`.
    alphas : iterable of float
        The target miss rates, in any order.
    window : int, optional
        The number of past scores, for one of `WINDOWED_METHODS`.

    Raises
    ------
    ValueError
        If a parameter is invalid.
    """
    if name in WINDOWED_METHODS:
        return WindowedMethod(validate_alphas(alphas), WINDOWED_METHODS[name], window)
    if name not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {name!r}")
    if window is not None:
        raise ValueError(f"window applies only to {', '.join(WINDOWED_METHODS)}, not to {name}")
    if name in COHORT_RULES:
        return CohortMethod(validate_alphas(alphas), COHORT_RULES[name])
    if name == "ncp":
        return NeighborhoodMethod(validate_alphas(alphas))
    return AutoMethod(validate_alphas(alphas))
