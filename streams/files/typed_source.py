"""Tables with typed columns, such as Parquet, as blocks of rows."""

from collections.abc import Iterator

import polars as pl

from ..codecs.record_decoder import MAX_NESTING_DEPTH
from ..schema.errors import InputFormatError
from .column_roles import LINE_NUMBER_COLUMN

BLOCK_CELLS = 1 << 18


class TypedSource:
    """A table source over a lazy frame. A nested field becomes the column `outer.inner`.

    Parameters
    ----------
    scan : polars.LazyFrame
        The table.
    description : str
        The name of the format, for the log.
    """

    separator = None

    def __init__(self, scan: pl.LazyFrame, description: str) -> None:
        for _ in range(MAX_NESTING_DEPTH):
            if not (struct_names := scan.select(pl.selectors.struct()).collect_schema().names()):
                break
            scan = scan.unnest(struct_names, separator=".")
        else:
            raise InputFormatError(f"the columns exceed {MAX_NESTING_DEPTH} levels of nesting")
        text_columns = pl.selectors.by_dtype(pl.Categorical, pl.Enum, pl.Time, pl.Null)
        self._cells = scan.with_columns(text_columns.cast(pl.String)).with_row_index(
            LINE_NUMBER_COLUMN, 1
        )
        self.description = description

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield blocks of the rows that are not entirely null."""
        block_row_count = max(1, BLOCK_CELLS // len(self._cells.collect_schema()))
        unread_count = self._cells.select(pl.len()).collect().item()
        for block in self._cells.collect_batches(chunk_size=block_row_count):
            unread_count -= len(block)
            yield block.filter(pl.any_horizontal(pl.exclude(LINE_NUMBER_COLUMN).is_not_null()))
        if unread_count:  # Polars can stop at a damaged page without raising.
            raise InputFormatError(f"the file is damaged: {unread_count:,} rows cannot be read")
