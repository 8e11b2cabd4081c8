"""The settings that an engine's output depends on."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...conformal.limits import MAX_HORIZON, validate_alphas
from ...conformal.presets import METHODS
from ...models.presets import FORECASTERS
from ..settings import Settings


class ForecastSettings(Settings):
    """The settings that forecasts depend on."""

    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = 1
    """Issue intervals for 1 up to this many steps ahead."""
    forecaster: Annotated[str, Field(description=f"One of {', '.join(FORECASTERS)}.")] = "builtin"
    zone: str | None = None
    """The time zone whose daylight-saving changes the daily and weekly profiles may follow."""

    def for_engine(self, **overrides: Any) -> EngineSettings:
        """Return engine settings with these values, and the fields in `overrides`."""
        shared = {name: getattr(self, name) for name in ForecastSettings.model_fields}
        return EngineSettings(**shared, **overrides)


class EngineSettings(ForecastSettings):
    """The settings that intervals, label sets and alerts depend on."""

    alpha: tuple[float, ...] = (0.1,)
    """The target miss rate. Repeat it for nested bands."""
    method: Annotated[str, Field(description=f"One of {', '.join(METHODS)}, hopcpt.")] = "auto"
    score: Literal["lac", "aps", "raps"] = "lac"
    """For label sets, which follow --method split and ncp, and otherwise use auto."""
    joint: Literal["copula", "bonferroni"] | None = None
    """Also give bands that hold all the steps of a path at once, with probability 1 - alpha."""
    model: Path | None = None
    """For --method hopcpt: the file from `driftband train hopcpt`. A service reloads it."""
    feedback: bool = False
    """For --method hopcpt: adjust each tail's level by its misses."""
    max_series: Annotated[int, Field(ge=1)] = 1_000_000
    """The maximum number of series per partition. The memory budget may allow fewer."""
    expire_days: Annotated[float, Field(gt=0, le=36_500)] = 90
    """Delete a series after this much running time, and ten sampling intervals, with no record."""
    false_alert_every: Annotated[float, Field(ge=1e3, le=1e15)] = 10_000_000
    """At most one false alert in this many healthy readings. A lower value detects sooner."""

    @field_validator("alpha")
    @classmethod
    def _validate_alphas(cls, alphas: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(validate_alphas(alphas).tolist())

    @model_validator(mode="after")
    def _validate_model_setting(self) -> Self:
        if (self.method == "hopcpt") != (self.model is not None):
            raise ValueError("give --method hopcpt and --model FILE together")
        return self

    @functools.cached_property
    def weights(self) -> bytes:
        """The contents of `model` when first read. Later contents reach an engine as events."""
        from ...models.hopcpt.model import read_hopcpt_file

        return read_hopcpt_file(self.model) if self.model else b""
