"""Settings that describe an input file."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from ..codecs.missing_values import MissingValueSettings
from ..codecs.timestamps import TimeSettings


class FileSettings(MissingValueSettings, TimeSettings):
    """How to read a file. Each setting overrides the corresponding detection."""

    series_column: tuple[str, ...] = ()
    """The column that names the series. Repeat it to join several."""
    time_column: tuple[str, ...] = ()
    """The column of times. Repeat it for a date and a time of day."""
    value_column: tuple[str, ...] = ()
    """The column of values. Repeat it to make each a series."""
    forecast_column: str | None = None
    """The column of your own forecasts."""
    ignore_column: tuple[str, ...] = ()
    """A column to ignore. May repeat."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """dmy, mdy or ymd, for dates such as 01/02/03."""
    time_format: str | None = None
    """A pattern such as "%d.%m.%Y %Hh%M"; or, for numbers, epoch, s, ms, us, ns or excel."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator: a point or a comma."""
    separator: Annotated[str, Field(pattern=r"^([\t !#-~]|tab)$")] | None = None
    """The character between cells, or tab."""
    header_line: Annotated[int, Field(ge=0)] | None = None
    """The line that names the columns, or 0 if none does."""
    encoding: str | None = None
    """The text encoding. Default: detected, out of UTF-8, UTF-16 and Windows-1252."""
    sheet: str | None = None
    """The worksheet to read, if a workbook has several tables."""
    unpivot: Literal["auto", "always", "never"] = "auto"
    """Whether each row is a day whose columns are times of day: auto, always or never."""
    sort: Literal["auto", "always", "never"] = "auto"
    """Whether to sort readings by time: auto, always or never."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown text encoding {encoding!r}") from None
        return encoding


def describe_zone(zone: str | None) -> str:
    """Describe the zone of times that have no UTC offset, for the log."""
    return f"in {zone}" if zone else "taken as UTC (--zone if not)"
