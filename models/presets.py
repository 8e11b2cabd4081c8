"""Creates the forecaster for `--forecaster`. This may run code, so never pass it record data."""

import pkgutil
import runpy
from pathlib import Path

from .builtin.forecaster import BuiltinForecaster
from .fallback import FallbackForecaster
from .forecaster import Forecaster, LastValueForecaster
from .torch_device import require_torch

FORECASTERS = ("builtin", "last", "pdtrans:MODEL", "river:EXPRESSION", "python:FILE.py:NAME")


def create_forecaster(name: str, horizon: int = 1) -> Forecaster:
    """Return a new forecaster for steps 1 to `horizon`. `name` has a form in `FORECASTERS`."""
    kind, _, argument = name.partition(":")
    if name in ("builtin", "last"):
        forecaster = BuiltinForecaster() if name == "builtin" else LastValueForecaster()
    elif kind == "pdtrans":
        forecaster = FallbackForecaster(_load_pdtrans(argument, horizon), kind, horizon)
    elif kind == "river" and argument:
        from .river.expression import parse_river_model
        from .river.forecaster import RiverForecaster

        forecaster = FallbackForecaster(RiverForecaster(parse_river_model(argument)), kind, horizon)
    elif kind == "python" and ":" in argument:
        forecaster = FallbackForecaster(
            _load_user_forecaster(argument), argument.rpartition(":")[2], horizon
        )
    else:
        raise ValueError(f"forecaster must be one of {', '.join(FORECASTERS)}, not {name!r}")
    forecaster.identity = forecaster.identity or name
    return forecaster


def _load_pdtrans(path: str, horizon: int) -> Forecaster:
    require_torch("PDTrans")
    if not path:
        raise ValueError("name the file that `driftband train pdtrans` wrote, as pdtrans:MODEL")
    from .pdtrans.forecaster import PDTransForecaster

    return PDTransForecaster(Path(path).expanduser(), horizon)


def _load_user_forecaster(reference: str) -> Forecaster:
    """Call `NAME()` from a file or a module. It must return a `Forecaster` or a river model."""
    source, _, name = reference.rpartition(":")
    try:
        namespace = runpy.run_path(source) if source.endswith(".py") else None
        model = (namespace or vars(pkgutil.resolve_name(source)))[name]()
    except Exception as error:
        raise ValueError(f"cannot make a forecaster from {reference}: {error!r}") from error
    if isinstance(model, Forecaster):
        return model
    from .river.forecaster import RiverForecaster

    return RiverForecaster(model)
