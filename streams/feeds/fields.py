"""Extracts the numbers from a parsed message, and counts the fields that are skipped."""

import re
from collections.abc import Sequence
from contextlib import suppress
from math import isfinite
from typing import Any

from ..codecs.missing_values import parse_sentinels
from ..codecs.record_decoder import MAX_NESTING_DEPTH
from ..schema.messages import Message
from ..schema.records import MAX_NAME_LENGTH
from ..schema.rejections import REJECTION_REASONS
from ..skip_counters import SKIPPED_INPUT
from .connect import DECIMAL_HINT, UnscaledDecimal
from .field_names import is_identifier_field
from .formats import MAX_NUMBERS, TOO_MANY_NUMBERS, MessageError
from .paths import PathGetter, get_document

# An exponent needs a point or a sign, since "12E4" may be hexadecimal.
_NUMERIC_TEXT = re.compile(
    r"\s*+(?:[-+]?(?:(?P<integer>\d++)|(?:\d++\.\d*+|\.\d++)(?:e[-+]?\d++)?|\d++e[-+]\d++)"
    r"|(?P<non_finite>[-+]?(?:nan|inf|infinity)))\s*",
    re.ASCII | re.IGNORECASE,
)
_MAX_KNOWN_WORDS = 10_000
_MAX_WORD_LENGTH = 16
"""Limits on the cache of non-numeric texts."""
_MAX_INTEGER_DIGITS = 9
"""Tuned: longer quoted integers are serial numbers, addresses and epoch times."""


class FieldReader:
    """Reads numbers by field name.

    Parameters
    ----------
    missing : sequence of str
        The `--missing` setting.
    ignored : dict of str to str
        Fields that are not read, with the reason to count them under, or "" for none.
    """

    def __init__(self, missing: Sequence[str], ignored: dict[str, str]) -> None:
        self.missing_words = frozenset(map(str.lower, missing))
        self.error: tuple[str, str] | None = None
        """The reason and detail of a field that could not be decoded. The caller resets it."""
        self.excluded_count = 0
        """The cumulative number of fields and messages that the settings exclude."""
        self._sentinels = frozenset(parse_sentinels(missing))
        self._ignored = ignored
        self._skipped_counts: dict[str, int] = dict.fromkeys(SKIPPED_INPUT.counts, 0)
        self._examples: dict[str, str] = {}
        self._known_words: set[str] = set()
        """A cache of short texts that are neither numbers nor listed in `missing`."""

    def read_numbers(
        self, sources: list[tuple[PathGetter, str]], document: Any, message: Message
    ) -> dict[str, float]:
        """Return the numbers of `document` by dotted field name.

        Parameters
        ----------
        sources : list of (PathGetter, str)
            The getter and field name of each number, object or array to read.
        document : Any
            The parsed payload.
        message : Message
            Supplies the key and topic to the getters.

        Raises
        ------
        MessageError
            If the document exceeds a limit on nesting, name length or number count.
        """
        numbers: dict[str, float] = {}
        for getter, field in sources:
            node = document if getter is get_document else getter(document, message)
            if (node_type := type(node)) is dict or node_type is list:
                self._collect_numbers(
                    node, f"{field}." if field else "", numbers, MAX_NESTING_DEPTH
                )
            elif node_type is float or node_type is int:
                numbers[field] = node
            elif node is not None:
                self._read_selected_scalar(node, field, numbers)
        if self._sentinels and not self._sentinels.isdisjoint(numbers.values()):
            for field in [field for field in numbers if numbers[field] in self._sentinels]:
                del numbers[field]
                self.count_excluded("missing", field)
        return numbers

    def count_excluded(self, reason: str, name: str) -> None:
        """Count the field or topic `name`, which a setting excludes."""
        self.excluded_count += 1
        self._count_skipped(reason, name)

    def flush_counts(self) -> None:
        """Add the fields skipped since the last call to `SKIPPED_INPUT`."""
        for reason, example in self._examples.items():
            SKIPPED_INPUT.add(reason, example, self._skipped_counts[reason])
            self._skipped_counts[reason] = 0
        self._examples.clear()

    def _count_skipped(self, reason: str, name: str) -> None:
        self._skipped_counts[reason] += 1
        self._examples[reason] = name

    def _collect_numbers(
        self, node: Any, prefix: str, numbers: dict[str, float], remaining_depth: int
    ) -> None:
        """Add the numbers under the object or array `node` to `numbers`, keyed by dotted path."""
        if not remaining_depth:
            raise MessageError(
                "too_large", f"the message exceeds {MAX_NESTING_DEPTH} levels of nesting"
            )
        if len(prefix) > MAX_NAME_LENGTH:
            raise MessageError("bad_name", REJECTION_REASONS["bad_name"])
        if len(numbers) + len(node) > MAX_NUMBERS:
            raise MessageError(*TOO_MANY_NUMBERS)
        ignored = self._ignored
        is_object = type(node) is dict
        is_root = is_object and not prefix
        children: Any = node.items() if is_object else enumerate(node)
        for key, child in children:
            if (field := key if is_root else f"{prefix}{key}") in ignored:
                if ignored[field]:
                    self.count_excluded(ignored[field], field)
            elif (node_type := type(child)) is float or node_type is int:
                numbers[field] = child
            elif node_type is dict or node_type is list:
                self._collect_numbers(child, f"{field}.", numbers, remaining_depth - 1)
            elif node_type is bool or (node_type is str and child in self._known_words):
                self._count_skipped("not_numeric", field)
            elif node_type is str:
                self._read_text(child, field, numbers)
            elif node_type is UnscaledDecimal and not is_identifier_field(
                field[-MAX_NAME_LENGTH:], False
            ):
                self._reject_decimal(field)
            else:
                self._count_skipped("timestamp" if isinstance(child, int) else "not_numeric", field)

    def _read_text(self, text: str, field: str, numbers: dict[str, float]) -> None:
        if self.missing_words and text.strip().lower() in self.missing_words:
            self.count_excluded("missing", field)
        elif not (match := _NUMERIC_TEXT.fullmatch(text)):
            if len(text) <= _MAX_WORD_LENGTH and len(self._known_words) < _MAX_KNOWN_WORDS:
                self._known_words.add(text)
            self._count_skipped("not_numeric", field)
        elif match["non_finite"] or not isfinite(number := float(text)):
            self._count_skipped("not_finite", field)
        elif _is_identifier(field, match["integer"]):
            self._count_skipped("identifier", field)
        else:
            numbers[field] = number

    def _read_selected_scalar(self, node: Any, field: str, numbers: dict[str, float]) -> None:
        """Read a scalar that a path selects explicitly, without the test for identifiers."""
        number = None
        if type(node) is not bool:
            with suppress(ValueError):
                number = float(node)
        if type(node) is str and node.strip().lower() in self.missing_words:
            self.count_excluded("missing", field)
        elif number is not None and isfinite(number):
            numbers[field] = number
        elif type(node) is UnscaledDecimal:
            self._reject_decimal(field)
        else:
            self._count_skipped("not_numeric" if number is None else "not_finite", field)

    def _reject_decimal(self, field: str) -> None:
        name = field[:MAX_NAME_LENGTH]
        detail = f"'{name}' looks like a base64 decimal without a scale: {DECIMAL_HINT}"
        self.error = self.error or ("bad_field", detail)


def _is_identifier(field: str, digits: str | None) -> bool:
    if digits and (len(digits) > _MAX_INTEGER_DIGITS or (digits[0] == "0" and len(digits) > 2)):
        return True
    return is_identifier_field(field[-MAX_NAME_LENGTH:], digits is not None)
