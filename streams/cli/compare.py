"""The `driftband compare` command."""

import math
from pathlib import Path

import click
from rich.console import Console
from rich.table import Column, Table

from ..offline.compare import CompareSettings, Comparison, compare_methods
from .options import add_settings_options
from .replay import INPUT_FILE_TYPE

_TABLE_WIDTH = 120
"""Fixed, so that a narrow terminal does not truncate numbers."""
_COLUMNS = {
    "coverage": ("\ncoverage", ".1%"),
    "worst_hour": ("worst\nhour", ".1%"),
    "tail_coverage": ("tail\ncoverage", ".1%"),
    "width": ("mean\nwidth", ".4g"),
    "inverse_efficiency": ("inverse\nefficiency", ".4g"),
    "winkler": ("Winkler\nscore", ".4g"),
    "relative": ("over\nbest", ".2f"),
    "cpu_us": ("CPU\nus", ".1f"),
}
"""The title and number format of each column, by score attribute."""


@click.command("compare")
@click.argument("file", type=INPUT_FILE_TYPE)
@add_settings_options(CompareSettings)
def command(file: Path, settings: CompareSettings) -> None:
    """Score the methods side by side on a file, with the same forecasts."""
    with Console(stderr=True).status("Reading") as status:
        comparisons = compare_methods(file, settings, lambda name: status.update(f"Running {name}"))
    console = Console(width=_TABLE_WIDTH, highlight=False)
    for comparison in comparisons:
        alpha, interval_count, series_count, scores = comparison
        console.print(
            f"alpha {alpha:g}: {interval_count:,} intervals each, on {series_count:,} series\n"
        )
        console.print(_build_table(comparison), "")
        for score in scores:
            if score.unbounded:
                console.print(f"{score.method}: {score.unbounded:.2%} of intervals are unbounded")


def _build_table(comparison: Comparison) -> Table:
    columns = (Column(title, justify="right") for title, _ in _COLUMNS.values())
    table = Table("\nmethod", *columns, box=None, pad_edge=False)
    for score in comparison.scores:
        cells = [_format_cell(getattr(score, name), spec) for name, (_, spec) in _COLUMNS.items()]
        table.add_row(score.method, *cells)
    return table


def _format_cell(value: float, spec: str) -> str:
    return "-" if math.isnan(value) else format(value, spec)
