"""Conformal prediction intervals and label sets, with no I/O, clock or global random state."""

from .calibrator import Calibrator, Calibrators, Interval, Intervals
from .label_sets.calibrator import LabelSet, LabelSets, SetCalibrator
from .offline.joint_radii import bonferroni_radii, copula_radii
from .offline.tqa import TQAB, TQAE, CohortSplit

__all__ = [
    "TQAB",
    "TQAE",
    "Calibrator",
    "Calibrators",
    "CohortSplit",
    "Interval",
    "Intervals",
    "LabelSet",
    "LabelSets",
    "SetCalibrator",
    "bonferroni_radii",
    "copula_radii",
]
