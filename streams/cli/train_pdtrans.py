"""The `driftband train pdtrans` command."""

from pathlib import Path
from typing import Annotated, Literal

import click
import numpy as np
from pydantic import Field

from ...conformal.limits import MAX_HORIZON
from ...models.pdtrans.windows import MAX_PERIOD, detect_period
from ...models.torch_device import resolve_device
from ..offline.training_data import load_series_histories
from .options import add_settings_options
from .training import TrainSettings, create_train_command, track_training


class PDTransSettings(TrainSettings):
    """The settings of `driftband train pdtrans`."""

    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = 24
    """The maximum number of steps ahead that the model forecasts."""
    size: Literal["small", "paper"] = "small"
    """small trains on a CPU in minutes; paper is the published size, for a GPU."""
    period: Annotated[int, Field(ge=1, le=MAX_PERIOD)] | None = None
    """Readings in a season, or 1 for none. By default it is detected from the file."""
    epochs: Annotated[int, Field(ge=1)] = 16
    """The maximum number of epochs."""
    patience: Annotated[int, Field(ge=1)] = 6
    """Stop early after this many epochs with no improvement on the held-out end of the series."""
    resume: bool = False
    """Continue from the checkpoint that an earlier run saved beside the model."""


@create_train_command("pdtrans")
@add_settings_options(PDTransSettings)
def command(file: Path, output: Path, settings: PDTransSettings) -> None:
    """Train the PDTrans forecaster on the series in FILE."""
    with track_training(file, output) as report_progress:
        from ...models.pdtrans.network import PDTransShape
        from ...models.pdtrans.training import Trainer, WindowDataset

        device = resolve_device(settings.device)
        histories = load_series_histories(file, settings)
        times = [history.time for history in histories]
        values = [history.value for history in histories]
        gaps_ns = np.diff(max(times, key=len))
        sampling_interval_ns = np.median(gaps_ns) if len(gaps_ns) else 1.0
        period = settings.period or detect_period(values, sampling_interval_ns)
        shape = PDTransShape(size=settings.size, horizon=settings.horizon, period=period)
        trainer = Trainer(WindowDataset(times, values, shape), output, settings.seed, device)
        if settings.resume:
            trainer.load_checkpoint()
        report_progress(
            0, f"{len(trainer.examples.training):,} windows, a season of {period} readings"
        )
        for result in trainer.run_epochs(settings.epochs, settings.patience):
            report_progress(
                result.epoch / settings.epochs, f"epoch {result.epoch}: error {result.error:.4f}"
            )
    progress = trainer.progress
    click.echo(
        f"Kept epoch {progress.best_epoch} of {progress.epoch}, whose held-out error is "
        f"{progress.best_error:.4f}. Use it with --forecaster pdtrans:{output}"
    )
