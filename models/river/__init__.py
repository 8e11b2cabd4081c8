"""River models as forecasters, and conformal intervals for river models."""

from .estimators import ConformalForecaster, ConformalRegressor
from .forecaster import RiverForecaster

__all__ = ["ConformalForecaster", "ConformalRegressor", "RiverForecaster"]
