"""The settings, arguments and progress display of the `driftband train` subcommands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import click
from pydantic import Field
from rich.console import Console
from rich.progress import Progress

from ...models.torch_device import require_torch
from ..files.settings import FileSettings
from ..schema.errors import ConfigurationError
from .replay import INPUT_FILE_TYPE


class TrainSettings(FileSettings):
    """The settings that every training command has."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The random seed. The same seed, file and machine give the same model."""
    device: str = "cpu"
    """The PyTorch device to train on, such as cpu, cuda or mps."""


def create_train_command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator that turns a function of `file` and `output` into `train NAME`."""
    path = click.Path(dir_okay=False, path_type=Path)
    output = click.option("-o", "--output", type=path, required=True, help="The model's file.")
    return lambda function: click.command(name)(
        click.argument("file", type=INPUT_FILE_TYPE)(output(function))
    )


@contextmanager
def track_training(file: Path, output: Path) -> Iterator[Callable[[float, str], None]]:
    """Check that training can finish, and display its progress.

    Parameters
    ----------
    file, output : Path
        The training data, and the model file to write.

    Yields
    ------
    callable
        Call it with the completed fraction and a status message.

    Raises
    ------
    ConfigurationError
        If `output` is `file`, or its directory does not exist.
    """
    require_torch("training")
    if not output.parent.is_dir():
        raise ConfigurationError(f"there is no directory {output.parent} to write the model in")
    if output.is_file() and file.is_file() and output.samefile(file):
        raise ConfigurationError(f"{output} is the input: write the model to another file")
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=1)

        def report_progress(fraction: float, message: str) -> None:
            progress.update(task, completed=fraction, description=message)
            if not console.is_terminal:
                click.echo(f"{fraction:4.0%} {message}", err=True)

        yield report_progress
