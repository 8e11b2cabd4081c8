"""Delimited text as blocks of cells, with detection of the separator and the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple

import polars as pl

from ..schema.errors import InputFormatError
from .column_roles import LINE_NUMBER_COLUMN, ROW_ERROR_COLUMN, is_known_name
from .settings import FileSettings
from .text_encoding import format_encoding
from .type_inference import BLANK_CELLS, GAP_MARKERS, are_dates, are_numbers, is_data_cell

MAX_LINE = 1 << 20
"""The maximum characters in a line, and the approximate size of a block."""
MAX_COLUMNS = 20_000
MAX_ROW_LINES = 100
"""The maximum lines in a row whose quoted cells contain line breaks."""
SAMPLE_LINES = 400

_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_Row = list[str]


class _Columns(NamedTuple):
    """The columns below one header, and the number of cells that a row must have."""

    names: list[str]
    min_cell_count: int

    @classmethod
    def from_header(cls, header: _Row, rows: list[_Row]) -> _Columns:
        header = list(header)
        names = _build_column_names(header, rows)
        min_cell_count = len(names)
        while min_cell_count > 1 and header and not header[min_cell_count - 1]:
            min_cell_count -= 1
        return cls(names, min_cell_count)


class ColumnsAddedError(Exception):
    """A later header has new columns. The source now has them all, and must be read again."""


class DelimitedSource:
    """A table in delimited text. All cells are text, or null where blank.

    Each iteration reads the file again. Below a repeated header, cells are matched to columns by
    name.

    Parameters
    ----------
    file : binary file
        Seekable text.
    encoding : str
        The codec of `file`. Invalid bytes raise `UnicodeDecodeError`.
    settings : FileSettings
        `separator` and `header_line` override detection.
    format_name : str, optional
        Replaces the encoding and separator in `description`.
    """

    def __init__(
        self,
        file: io.BufferedIOBase,
        encoding: str,
        settings: FileSettings,
        format_name: str | None = None,
    ) -> None:
        self._text = io.TextIOWrapper(file, encoding)  # pyright: ignore[reportArgumentType]
        sample = _split_lines(next(self._read_blocks(), ""))[
            : (settings.header_line or 0) + SAMPLE_LINES
        ]
        self.separator = (settings.separator or "").replace("tab", "\t") or _detect_separator(
            sample
        )
        rows = [[cell.strip() for cell in row] for row in _split_cells(sample, self.separator)]
        header_line = settings.header_line
        if header_line is None:
            header_line = _find_first_header(rows, _detect_header_line(rows))
        if header_line > len(rows):
            raise InputFormatError(f"--header-line is {header_line}, but the file has fewer lines")
        data_indices = (
            i for i, row in enumerate(rows) if i >= header_line and any(map(is_data_cell, row))
        )
        self._preamble_line_count = (
            next(data_indices, header_line) if settings.header_line is None else header_line
        )
        self._header = rows[header_line - 1] if header_line else []
        self._title_count = max(0, header_line - 1)
        self._unit_count = self._preamble_line_count - header_line
        self._titles = {cell for row in rows[: self._title_count] for cell in row}
        self.differing_title: str | None = None
        """A title above a repeated header that is not above the first, once it has been read."""
        body = takewhile(
            lambda row: not _is_like_header(row, self._header), rows[self._preamble_line_count :]
        )
        self._first_columns = _Columns.from_header(self._header, list(body))
        self._names = list(self._first_columns.names)
        labels = [cell for cell in self._header if cell and not is_data_cell(cell)]
        self._header_label = next(filter(is_known_name, labels), labels[0] if labels else "")
        self.description = self._describe_format(encoding, format_name, header_line)

    def _describe_format(self, encoding: str, format_name: str | None, header_line: int) -> str:
        parts = [format_name or f"{format_encoding(encoding)} text"]
        if len(self._names) > 1 and not format_name:
            separator_name = _SEPARATOR_NAMES.get(self.separator, repr(self.separator))
            parts.append(f"separated by {separator_name}")
        parts.append(f"header on line {header_line}" if header_line else "no header")
        parts.append(f"data from line {self._preamble_line_count + 1}")
        return ", ".join(parts)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Yield blocks of non-blank rows, or raise `ColumnsAddedError`."""
        line_number = self._preamble_line_count + 1
        for sections in self._read_sections():
            if any(not set(columns.names) <= set(self._names) for columns, _ in sections):
                self._add_columns()
                raise ColumnsAddedError
            frames = (
                cells
                for columns, text in sections
                for cells in self._parse_regular(text, columns)
                or self._parse_irregular(text, columns)
            )
            if len(sections) > 1 or sections[0][0].names != self._names:
                empty = pl.DataFrame(schema=dict.fromkeys(self._names, pl.String))
                frames = [pl.concat([empty, *frames], how="diagonal")]
            for cells in frames:
                cells = cells.select(pl.all().str.strip_chars().replace("", None))
                is_nonblank = pl.any_horizontal(pl.exclude(LINE_NUMBER_COLUMN).is_not_null())
                yield cells.with_row_index(LINE_NUMBER_COLUMN, line_number).filter(is_nonblank)
                line_number += len(cells)

    def _add_columns(self) -> None:
        names = dict.fromkeys(self._names)
        for sections in self._read_sections():
            names |= {name: None for columns, _ in sections for name in columns.names}
            _check_column_count(len(names))
        self._names = list(names)

    def _read_sections(self) -> Iterator[list[tuple[_Columns, str]]]:
        """Split each block where the columns change. Repeated headers become blank lines."""
        columns = self._first_columns
        label_pattern = re.compile(
            rf'{re.escape(self._header_label)}[" ]*(?:{re.escape(self.separator)}|$)', re.MULTILINE
        )
        for text in self._read_blocks(self._preamble_line_count):
            if not self._header_label or not label_pattern.search(text):
                yield [(columns, text)]
                continue
            lines = text.split("\n")
            sections = []
            start = 0
            for index, line in enumerate(lines):
                if label_pattern.search(line) and _is_like_header(
                    row := self._parse_line(line), self._header
                ):
                    self._blank_header(lines, index, len(columns.names))
                    new_columns = _Columns.from_header(row, [])
                    new_columns = self._first_columns if row == self._header else new_columns
                    if new_columns != columns:
                        if index > start:
                            sections.append((columns, "\n".join(lines[start:index])))
                        columns = new_columns
                        start = index
            yield [*sections, (columns, "\n".join(lines[start:]))]

    def _blank_header(self, lines: list[str], index: int, width: int) -> None:
        """Blank `lines[index]`, and as many titles and unit rows as the first header has."""
        lines[index] = ""
        for title_index in reversed(range(max(0, index - self._title_count), index)):
            row = self._parse_line(lines[title_index])
            if len(row) == width and any(map(is_data_cell, row)) and not row[0].startswith("#"):
                break
            if set(row) - self._titles - {""}:
                self.differing_title = lines[title_index][:60]
            lines[title_index] = ""
        for unit_index in range(index + 1, min(len(lines), index + 1 + self._unit_count)):
            if any(map(is_data_cell, self._parse_line(lines[unit_index]))):
                break
            lines[unit_index] = ""

    def _parse_line(self, line: str) -> _Row:
        return [cell.strip() for cell in _split_cells([line], self.separator)[0]]

    def _read_blocks(self, skipped_line_count: int = 0) -> Iterator[str]:
        """Yield blocks of text that end at a row boundary, after `skipped_line_count` lines."""
        self._text.seek(0)
        if self._text.read(1) != "\ufeff":
            self._text.seek(0)
        for _ in range(skipped_line_count):
            self._text.readline(MAX_LINE)
        while text := self._text.read(MAX_LINE):
            parts = [text]
            quote_count = text.count('"')
            while len(parts) == 1 or (quote_count % 2 and len(parts) < MAX_ROW_LINES):
                parts.append(self._text.readline(MAX_LINE))
                quote_count += parts[-1].count('"')
                if len(parts[-1]) == MAX_LINE:
                    raise InputFormatError(f"a line exceeds {MAX_LINE:,} characters")
            yield "".join(parts).replace("\0", "").replace("\xa0", " ").removesuffix("\n")

    def _parse_regular(self, text: str, columns: _Columns) -> list[pl.DataFrame]:
        """Parse unquoted rows of equal width with Polars, or return an empty list.

        Polars is faster than `csv`, but cannot identify an invalid row or continue after one.
        """
        expected_count = (text.count("\n") + 1) * (len(columns.names) - 1)
        if (
            '"' in text
            or self.separator == " "
            or not 0 < text.count(self.separator) == expected_count
        ):
            return []
        try:
            schema = dict.fromkeys(columns.names, pl.String)
            cells = pl.read_csv(
                text.encode(), has_header=False, separator=self.separator, schema=schema
            )
        except pl.exceptions.PolarsError:
            return []
        return [cells]

    def _parse_irregular(self, text: str, columns: _Columns) -> Iterator[pl.DataFrame]:
        """Parse quoted or ragged rows with `csv`, and add `ROW_ERROR_COLUMN`."""
        lines = _split_lines(text)
        width = len(columns.names)
        all_rows = _split_cells(lines, self.separator)
        slice_size = max(1, MAX_LINE // width)
        for rows in (
            all_rows[start : start + slice_size] for start in range(0, len(lines), slice_size)
        ):
            row_errors = [None] * len(rows)
            if set(map(len, rows)) != {width}:
                row_errors = [
                    f"the row has {len(row)} cells, not {width}"
                    if any(
                        map(str.strip, row[width:] if len(row) >= columns.min_cell_count else row)
                    )
                    else None
                    for row in rows
                ]
                rows = [row[:width] + [""] * (width - len(row)) for row in rows]
            cells = zip(
                [*columns.names, ROW_ERROR_COLUMN],
                [*zip(*rows, strict=True), row_errors],
                strict=True,
            )
            yield pl.DataFrame([pl.Series(name, column, pl.String) for name, column in cells])


def _split_lines(text: str) -> list[str]:
    return io.StringIO(text + "\n").readlines()


def _split_cells(lines: list[str], separator: str) -> list[_Row]:
    """Return one row per line. A row that spans several lines is followed by empty rows."""

    def create_reader(lines: list[str], strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    try:
        if len(rows := list(create_reader(lines))) == len(lines):
            return rows
    except csv.Error:
        pass
    rows = []
    while len(rows) < len(lines):
        reader = create_reader(lines[len(rows) : len(rows) + MAX_ROW_LINES], strict=True)
        try:
            rows += [next(reader), *[[]] * (reader.line_num - 1)]
        except csv.Error:  # An unmatched quote must not consume the following lines.
            line = lines[len(rows)]
            rows.append([line] if line.count('"') % 2 else line.split(separator))
    return rows


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that gives the most cells with a number or a date."""
    nonblank_lines = [line.strip() for line in lines if line.strip()]
    may_be_single_column = (
        nonblank_lines and "," not in nonblank_lines[0] and len(nonblank_lines) > 1
    )
    if may_be_single_column and all(
        re.fullmatch(r"-?[\d.]+(,\d+)?|[^,;|\s]*", line) for line in nonblank_lines[1:]
    ):
        return ";"  # One column, in which a comma can only be part of a number.
    scores = {
        separator: sum(
            is_data_cell(cell.strip())
            for row in _split_cells(nonblank_lines[-50:], separator)
            for cell in row[:200]
        )
        + any(separator in line for line in nonblank_lines) / 2
        for separator in "\t;|,"
    }
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else " "


def _detect_header_line(rows: list[_Row]) -> int:
    """Return the number of the line that best names the numeric and date columns, or 0."""
    width = _find_modal_width(rows)
    nonblank_rows = [row for row in rows if any(row)]
    body = [row for row in nonblank_rows[len(nonblank_rows) // 2 :] if len(row) == width]
    columns = [
        i
        for i, cells in enumerate(zip(*body[-50:], strict=True))
        if 2 * sum(map(is_data_cell, cells))
        > sum(cell.lower() not in GAP_MARKERS for cell in cells)
    ] or range(width)
    best_score = 0
    best_line = 0
    data_row_count = 0
    for line_number, row in enumerate(rows, 1):
        cells = [row[i] for i in columns if i < len(row)]
        data_row_count = (
            data_row_count + 1 if len(row) == width and all(map(is_data_cell, cells)) else 0
        )
        if data_row_count == 3:
            break
        if len(row) == width - 1:
            cells = row
        names = {
            cell for cell in cells if cell.lower() not in BLANK_CELLS and not is_data_cell(cell)
        }
        if len(row) == width and body:  # A date above numbers is a name.
            pairs = zip(row[1:], body[-1][1:], strict=True)
            dates = {cell for cell, below in pairs if are_dates([cell]) and are_numbers([below])}
            names |= dates if len(dates) > 2 else set()
        score = len(names) + 2 * any(map(is_known_name, names))
        score /= 1 if width - 1 <= len(row) <= width + 1 else 100
        if score > best_score:
            best_score = score
            best_line = line_number
    return best_line


def _find_first_header(rows: list[_Row], line: int) -> int:
    """Return the line of the first table's header, given that of any table's header."""
    for index, row in enumerate(rows[: max(0, line - 1)]):
        has_data = any(map(is_data_cell, chain.from_iterable(rows[index + 1 : line - 1])))
        if has_data and _is_like_header(row, rows[line - 1]):
            return index + 1
    return line


def _is_like_header(row: _Row, header: _Row) -> bool:
    """Whether `row` is `header`, or has only names and shares at least half of them with it."""
    if row == header:
        return any(row)
    names = set(row) - {""}
    header_names = set(header) - {""}
    shared_count = len(names & header_names)
    is_similar = 2 * shared_count >= min(len(names), len(header_names)) and len(names) > 1
    return shared_count > 0 and is_similar and not any(map(is_data_cell, names))


def _check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputFormatError(f"the table has {count:,} columns, and the limit is {MAX_COLUMNS:,}")


def _find_modal_width(rows: list[_Row]) -> int:
    """Return the most common cell count in the second half of the non-blank `rows`."""
    widths = [len(row) for row in rows if any(row)]
    counts = Counter(widths[len(widths) // 2 :]) or {1: 1}
    return max(counts, key=lambda width: (counts[width], widths.count(width)))


def _build_column_names(header: _Row, rows: list[_Row]) -> list[str]:
    """Return distinct names. Inserts a cell into `header` if it omits the row label column."""
    width = _find_modal_width(rows)
    full_rows = [row for row in rows if len(row) == width]
    if header and len(header) == width - 1 and any(row[-1] for row in full_rows):
        labels = [row[0] for row in full_rows]
        if len(set(labels)) == len(labels) and all(
            re.fullmatch(r"\d{1,8}", label) for label in labels
        ):
            header.insert(0, "")  # R omits the name of the row label column.
    names = header or [""] * width
    _check_column_count(len(names))
    counts = Counter(names)
    if duplicates := [name for name in counts if counts[name] > 1 and is_known_name(name)]:
        raise InputFormatError(f"two columns are named {duplicates[0]}: rename one")
    return [
        name
        if name and counts[name] == 1
        else f"{name or ('column' if i > 1 or not header else 'index')} {i}"
        for i, name in enumerate(names, 1)
    ]
