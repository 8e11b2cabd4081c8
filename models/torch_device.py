"""Checks that PyTorch and its devices are available."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def require_torch(purpose: str) -> None:
    """Raise `ValueError`, naming `purpose`, if PyTorch is missing. Call before importing it."""
    if importlib.util.find_spec("torch") is None:
        raise ValueError(
            f'{purpose} needs PyTorch: run `pip install ".[torch]"` in a clone of Driftband'
        )


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, or raise `ValueError` if a test allocation on it fails."""
    import torch

    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:  # Depends on the backend.
        raise ValueError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from None
    return torch.device(name)
