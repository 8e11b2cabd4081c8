"""The `driftband replay` command."""

from pathlib import Path

import click

from ..offline.replay import ReplaySettings, replay_file
from .options import add_settings_options

INPUT_FILE_TYPE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)


@click.command("replay")
@click.argument("file", type=INPUT_FILE_TYPE)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Write a row per reading to a .csv, .jsonl or .parquet file; - is standard output.",
)
@add_settings_options(ReplaySettings)
def command(file: Path, output: Path | None, settings: ReplaySettings) -> None:
    """Run a CSV, JSON Lines, Parquet or Excel file through the engine; - is standard input."""
    summary = replay_file(file, output, settings)
    for line in summary.format_lines():
        click.echo(line, err=str(output) == "-")
    if summary.rejection_counts and not (summary.reading_count or summary.unscored_count):
        raise click.ClickException("no reading was accepted")
