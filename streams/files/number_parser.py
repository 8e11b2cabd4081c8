"""Parsing of numbers with a decimal point or comma, and with optional digit grouping."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from ..schema.errors import InputFormatError
from .type_inference import GROUPING_CHARACTERS, UNICODE_MINUS


def parse_numbers(cells: pl.Series, decimal_separator: str) -> pl.Series:
    """Parse `cells` as floats, with null where a cell is invalid for `decimal_separator`."""
    if cells.dtype != pl.String:
        return cells.cast(pl.Float64)
    if decimal_separator == ".":
        numbers = cells.cast(pl.Float64, strict=False)
        if numbers.null_count() == cells.null_count():
            return numbers
    other_separator = "," if decimal_separator == "." else "."
    grouping = f"[{other_separator}{GROUPING_CHARACTERS}]"
    grouped_pattern = rf"^[-+]?[1-9]\d{{0,2}}({grouping}\d{{3}})+([{decimal_separator}]\d*)?$"
    text = pl.first().str.replace(UNICODE_MINUS, "-", literal=True)
    ungrouped = (
        pl.when(text.str.contains(grouped_pattern))
        .then(text.str.replace_all(grouping, ""))
        .when(~text.str.contains(other_separator, literal=True))
        .then(text)
    )
    numbers = ungrouped.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return cells.to_frame().select(numbers).to_series()


def concatenate_columns(block: pl.DataFrame, names: Sequence[str]) -> pl.Series:
    """Concatenate columns of one dtype, because a Polars call costs more than 1,000 cells do."""
    return pl.concat([block[name] for name in names], rechunk=True).alias("cell")


class DecimalSeparatorDetector:
    """Detects each column's decimal separator. A column without evidence follows the majority.

    Parameters
    ----------
    decimal_setting : str or None
        The `--decimal` setting, which overrides detection.
    cell_separator : str or None
        The separator between cells. A semicolon suggests decimal commas.
    """

    def __init__(self, decimal_setting: str | None, cell_separator: str | None) -> None:
        self._decimal_setting = decimal_setting
        self._cell_separator = cell_separator
        self._detected: dict[str, str] = {}
        self._ambiguous_cells: dict[str, str] = {}

    @property
    def is_resolved(self) -> bool:
        """Whether the separator is configured, or detected in at least one column."""
        return bool(self._decimal_setting or self._detected)

    @property
    def is_ambiguous(self) -> bool:
        """Whether every number with a point or a comma is valid with both separators."""
        return bool(self._ambiguous_cells) and not self.is_resolved

    def inspect_block(self, block: pl.DataFrame, names: Sequence[str]) -> None:
        """Collect evidence from the columns `names` of `block`, which hold numbers as text."""
        if self._decimal_setting or not (
            names := [name for name in names if name not in self._detected]
        ):
            return
        cells = concatenate_columns(block, names).to_frame().with_row_index("index")
        cells = cells.filter(pl.col("cell").str.contains("[.,]"))
        fits_point, fits_comma = (
            parse_numbers(cells["cell"], decimal_separator).is_not_null()
            for decimal_separator in ".,"
        )
        columns = (
            cells.with_columns(
                point_margin=fits_point.cast(pl.Int64) - fits_comma,
                is_ambiguous=fits_point & fits_comma,
            )
            .group_by(pl.col("index") // len(block), maintain_order=True)
            .agg(pl.sum("point_margin"), pl.col("cell").filter("is_ambiguous").first())
        )
        for column_index, point_margin, ambiguous_cell in columns.iter_rows():
            if point_margin:
                self._detected[names[column_index]] = "." if point_margin > 0 else ","
            elif ambiguous_cell:
                self._ambiguous_cells[names[column_index]] = ambiguous_cell

    def get_separators(self, names: Sequence[str]) -> dict[str, str]:
        """Return the separator of each of `names`, or raise `InputFormatError` if ambiguous."""
        if self._decimal_setting:
            return dict.fromkeys(names, self._decimal_setting)
        default = "," if self._cell_separator == ";" and self._ambiguous_cells else "."
        if self._detected:
            default = Counter(self._detected.values()).most_common(1)[0][0]
        for name in () if self._detected else names:
            if default not in self._ambiguous_cells.get(name, default):
                raise InputFormatError(
                    f'{self._ambiguous_cells[name]} in column "{name}" could have decimals or '
                    "thousands: give --decimal . or --decimal ,"
                )
        return {name: self._detected.get(name, default) for name in names}
