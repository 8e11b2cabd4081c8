"""One worksheet of a workbook as CSV, so that titles and headers are found as in any table."""

import csv
import io
import re
import zipfile
from datetime import timedelta
from itertools import islice
from typing import IO, Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from ..schema.errors import InputFormatError
from .column_roles import format_names
from .delimited_source import SAMPLE_LINES, DelimitedSource
from .settings import FileSettings
from .type_inference import is_data_cell

WORKBOOK_SIGNATURE = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0")
MAX_WORKBOOK_BYTES = 1 << 28
"""After decompression."""
MAX_WORKSHEET_CELLS = 20_000_000
"""From A1 to the last row and column in use, including empty cells."""

_MIN_TABLE_ROWS = 3
_AMBIGUOUS_DECIMAL = re.compile(r"-?\d{1,3}\.\d{3}")


def open_workbook(file: IO[bytes], settings: FileSettings) -> DelimitedSource:
    """Open the worksheet that `settings.sheet` names, or else the only one that holds a table."""
    content = file.read(MAX_WORKBOOK_BYTES + 1)
    text = io.StringIO()
    try:
        if _get_unpacked_size(content) > MAX_WORKBOOK_BYTES:
            raise InputFormatError(
                f"the workbook exceeds {MAX_WORKBOOK_BYTES:,} bytes unpacked: save it as CSV"
            )
        sheet = _select_sheet(CalamineWorkbook.from_filelike(io.BytesIO(content)), settings.sheet)
        last_row, last_column = sheet.end or (0, 0)
        if (last_row + 1) * (last_column + 1) > MAX_WORKSHEET_CELLS:
            raise InputFormatError(
                f"the worksheet exceeds {MAX_WORKSHEET_CELLS:,} cells: save it as CSV"
            )
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputFormatError(
            f"the file cannot be read as an Excel workbook ({error}): "
            "save it as CSV or, if it is a zip archive, unpack it"
        ) from None
    csv.writer(text).writerows(map(_format_cell, row) for row in rows)
    return DelimitedSource(
        io.BytesIO(text.getvalue().encode()),
        "utf-8",
        settings.model_copy(update={"separator": ","}),
        f"worksheet {sheet.name!r}",
    )


def _get_unpacked_size(content: bytes) -> int:
    if len(content) > MAX_WORKBOOK_BYTES or not content.startswith(b"PK"):
        return len(content)
    return sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())


def _select_sheet(workbook: CalamineWorkbook, name: str | None) -> CalamineSheet:
    if name is not None:
        if name not in workbook.sheet_names:
            raise InputFormatError(
                f'--sheet "{name}" is not one of {format_names(workbook.sheet_names)}'
            )
        return workbook.get_sheet_by_name(name, load_merged_cells=False)
    row_counts = {}
    for metadata in workbook.sheets_metadata:
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible:
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            if sheet.height:
                row_counts[sheet] = _count_data_rows(sheet)
    sheets = [sheet for sheet, count in row_counts.items() if count >= _MIN_TABLE_ROWS]
    if not (sheets := sheets or list(row_counts)):
        raise InputFormatError("all worksheets are empty")
    if len(sheets) > 1:
        names = format_names([sheet.name for sheet in sheets])
        raise InputFormatError(
            f"the workbook has several worksheets, {names}: select one with --sheet"
        )
    return sheets[0]


def _count_data_rows(sheet: CalamineSheet) -> int:
    """Count the first rows that hold two numbers or dates, as those of a cover sheet do not."""
    rows = islice(sheet.iter_rows(), SAMPLE_LINES)
    min_count = min(2, sheet.width)
    return sum(sum(is_data_cell(_format_cell(cell)) for cell in row) >= min_count for row in rows)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        # A fourth decimal rules out a thousands separator.
        return text + "0" if _AMBIGUOUS_DECIMAL.fullmatch(text) else text
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return cell.value if isinstance(cell, CellError) else " ".join(str(cell).splitlines())
