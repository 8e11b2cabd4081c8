"""The `--missing` setting, which files and feeds share."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import field_validator

from ..settings import Settings


class MissingValueSettings(Settings):
    """The sentinel values that a source writes in place of a reading."""

    missing: tuple[str, ...] = ()
    """A number or word that means no reading, such as -200. May repeat."""

    @field_validator("missing", mode="before")
    @classmethod
    def _convert_to_text(cls, sentinels: tuple[object, ...]) -> tuple[str, ...]:
        return tuple(map(str, sentinels))


def parse_sentinels(missing: Sequence[str]) -> list[float]:
    """Return the entries of `missing` that are numbers, with either decimal mark."""
    numbers = []
    for text in missing:
        with suppress(ValueError):
            numbers.append(float(text.replace(",", ".")))
    return numbers
