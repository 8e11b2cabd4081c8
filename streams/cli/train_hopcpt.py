"""The `driftband train hopcpt` command."""

from pathlib import Path
from typing import Annotated

import click
import numpy as np
from pydantic import Field

from ...conformal.intervals.windowed import MAX_WINDOW
from ...conformal.limits import MAX_FEATURES
from ...models.hopcpt.inputs import ExampleRecorder, ResidualExamples
from ...models.hopcpt.model import MAX_LAGS, MIN_MEMORY, HopCPTShape
from ...models.model_file import write_model_bytes
from ..engine import Engine
from ..engine.settings import ForecastSettings
from ..files.reader import read_file
from ..offline.training_data import group_row_indices, process_chunks
from ..schema.errors import InputFormatError
from .options import add_settings_options
from .training import TrainSettings, create_train_command, track_training


class HopCPTSettings(TrainSettings, ForecastSettings):
    """The settings of `driftband train hopcpt`."""

    lags: Annotated[int, Field(ge=1, le=MAX_LAGS)] = 2
    """The number of recent values in the network's input."""
    memory: Annotated[int, Field(ge=MIN_MEMORY, le=MAX_WINDOW)] = 1000
    """Past errors kept per series. Serving takes time and space in proportion."""
    steps: Annotated[int, Field(ge=1)] = 4000
    """Train for at most this many steps. It stops sooner once validation stops improving."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The learning rate of the AdamW optimizer."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The fraction of the encoder's outputs dropped while training."""


def _collect_examples(
    file: Path, settings: HopCPTSettings
) -> tuple[list[ResidualExamples], HopCPTShape]:
    """Run `file` through an engine, so that training and serving have identical inputs."""
    chunks = list(read_file(file, settings, Engine(settings.for_engine()).batch_size))
    keys: set[int] = set()
    for chunk in chunks:
        features = chunk.records.features
        keys.update(np.unique(features.key[~np.isnan(features.value)]).tolist())
    if len(keys) > MAX_FEATURES:
        raise InputFormatError(f"{file} has {len(keys)} features, and a model takes {MAX_FEATURES}")
    shape = HopCPTShape(settings.lags, tuple(sorted(keys)), settings.memory)
    recorder = ExampleRecorder(shape)
    for _ in process_chunks(Engine(settings.for_engine(), recorder), chunks):
        pass
    table = recorder.recorded
    examples = [
        ResidualExamples(
            table["inputs"][rows],
            table["residual"][rows],
            int(table["horizon"][rows].max(initial=1)),
        )
        for rows in group_row_indices(table["calibrator_index"])
    ]
    return examples, shape


@create_train_command("hopcpt")
@add_settings_options(HopCPTSettings)
def command(file: Path, output: Path, settings: HopCPTSettings) -> None:
    """Learn which past errors resemble the next one, for --method hopcpt."""
    with track_training(file, output) as report_progress:
        from ...models.hopcpt.training import TrainingConfig, train_network

        config = TrainingConfig(**settings.model_dump(include=set(TrainingConfig._fields)))
        model, step, score = train_network(
            *_collect_examples(file, settings), config, report_progress
        )
    write_model_bytes(output, model.to_bytes())
    click.echo(
        f"Wrote {output}, with {len(model.shape.features)} features. "
        + (
            f"At step {step:,} its validation Winkler score was {score:.3f} of that without it."
            if step
            else "No attention beat equal weights in validation, so it weights all errors equally."
        )
    )
