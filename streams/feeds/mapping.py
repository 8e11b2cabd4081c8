"""Mapping of third-party messages to readings.

A parser converts each payload to documents. In each document, paths select the sensor name and the
timestamp, and every number that no path reserves is a reading of the series `name/field`.
"""

import fnmatch
import functools
import re
from collections.abc import Callable, Container, Sequence
from itertools import islice
from types import NoneType
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...conformal.limits import MAX_FEATURES
from ..codecs.timestamps import RawTimestamp, TimestampParser, get_arrival_times
from ..schema.messages import Message
from ..schema.records import MAX_NAME_LENGTH, Records, SparseFeatures
from ..schema.rejections import REJECTION_REASONS
from ..schema.results import Rejection
from ..schema.time import INVALID_TIME, INVALID_TIME_DETAIL, NO_TIME, format_times
from .connect import DECIMAL_HINT
from .fields import FieldReader
from .formats import (
    CONNECT_FORMATS,
    MAX_NUMBERS,
    TOO_MANY_NUMBERS,
    UNDATED_REJECTION,
    MessageError,
    convert_logical_time,
    create_syntax,
    create_time_converter,
)
from .paths import (
    PathGetter,
    compile_path,
    create_first_getter,
    format_as_text,
    get_document,
    get_message_key,
)
from .settings import MappingSettings

MAX_MESSAGE_BYTES = 4 * 2**20
STDIN_TOPIC = "stdin"

_TIMESTAMP_TYPES = frozenset((str, int, float, NoneType))
_SCALAR_SOURCES: list[tuple[PathGetter, str]] = [(get_document, "")]
_encode_json = msgspec.json.Encoder().encode


class MappedReading(msgspec.Struct, omit_defaults=True, gc=False):
    """One reading. Its JSON encoding is a native record."""

    series: str
    time: RawTimestamp
    value: float
    features: dict[str, float] | None = None
    cohort: str | None = None


class MappedBatch(NamedTuple):
    """The readings and rejections of a batch of messages."""

    readings: list[MappedReading]
    message_index: NDArray[np.int64]
    """The index of each reading's message."""
    times: NDArray[np.int64]
    """The time of each reading in nanoseconds since 1970, or `NO_TIME`."""
    rejections: list[Rejection]
    """At most one per message."""

    def encode_payloads(self) -> list[bytes]:
        """Encode the readings as native records, setting their `time` to RFC 3339 in UTC."""
        dated_indices = np.flatnonzero(self.times != NO_TIME)
        formatted_times = format_times(self.times[dated_indices].view("M8[ns]"))
        for row, text in zip(dated_indices.tolist(), formatted_times, strict=True):
            self.readings[row].time = text
        return list(map(_encode_json, self.readings))

    def to_records(self, arrival_ns: NDArray[np.int64]) -> Records:
        """Convert the readings to `Records`, given each message's arrival time in `arrival_ns`."""
        readings = self.readings
        count = len(self.readings)
        cohort = [reading.cohort for reading in readings]
        return Records(
            self.message_index,
            [reading.series for reading in readings],
            self.times,
            arrival_ns[self.message_index],
            np.fromiter([reading.value for reading in readings], np.float64, count),
            np.full(count, np.nan),
            np.ones(count, np.int64),
            SparseFeatures.from_objects([reading.features for reading in readings]),
            cohort if any(cohort) else None,
        )


class MessageMapper:
    """Maps batches of messages to readings.

    Parameters
    ----------
    settings : MappingSettings
        The format and the paths.
    is_stateful : bool
        Whether the result for a message may depend on earlier messages.
    """

    def __init__(self, settings: MappingSettings, is_stateful: bool) -> None:
        self._convert_time = create_time_converter(settings.format, settings.time_unit)
        self._parse_timestamps = TimestampParser(settings.zone, settings.time_unit, is_stateful)
        self._name_getters = [compile_path(path) for path in settings.name_path or ["series"]]
        self._get_time = create_first_getter(settings.time_path)
        self._get_cohort = compile_path(settings.cohort_path) if settings.cohort_path else None
        self._get_batch = compile_path(settings.batch_path) if settings.batch_path else None
        self._is_skipped_topic = (
            _create_topic_matcher(settings.skip_topic) if settings.skip_topic else None
        )
        rules = [rule.split("=", 1) for rule in settings.skip_when]
        self._skip_rules = [
            (compile_path(path), _compile_wildcards([pattern]).match) for path, pattern in rules
        ]

        def get_field_name(path: str) -> str:
            return "" if path == settings.values_path else path.removeprefix(values_prefix)

        values_prefix = f"{settings.values_path}."
        value_paths = settings.field_path or [settings.values_path]
        self._value_sources = [(compile_path(path), get_field_name(path)) for path in value_paths]
        self._feature_sources = [(compile_path(path), path) for path in settings.feature_path]
        reserved_paths = (*settings.name_path, *settings.time_path, *settings.feature_path)
        reserved_paths += (settings.cohort_path or "", *(path for path, _ in rules))
        ignored = {
            get_field_name(path): reason
            for paths, reason in ((settings.skip_field, "excluded_field"), (reserved_paths, ""))
            for path in paths
            if values_prefix == "." or path.startswith(values_prefix)
        }
        self._value_reader = FieldReader(settings.missing, ignored)
        self._feature_reader = FieldReader(settings.missing, {})
        self._parse_payload = create_syntax(
            settings.format, is_stateful, self._value_reader.missing_words, ignored
        )
        name_paths = " or ".join(settings.name_path)
        self._is_named_by_topic = all(path.startswith("$topic") for path in settings.name_path)
        self._no_name_detail = name_paths and f"the message has no sensor name at {name_paths}"
        if name_paths and self._is_named_by_topic:
            self._no_name_detail += ": give --name-path, or over HTTP the topic as ?topic="
        self._no_value_detail = f"there is no number in {' or '.join(value_paths) or 'the message'}"
        if settings.format in CONNECT_FORMATS:
            self._no_value_detail += f"; if the value is a base64 decimal, {DECIMAL_HINT}"

    def __call__(
        self, messages: Sequence[Message], redelivered_indices: Container[int] = ()
    ) -> MappedBatch:
        """Map `messages`. An invalid part of a message does not discard its other parts.

        Parameters
        ----------
        messages : sequence of Message
            The batch.
        redelivered_indices : container of int
            Indices of messages that may be duplicates. Their readings require timestamps.

        Returns
        -------
        MappedBatch
            The readings in message order, and in time order within each message.
        """
        readings: list[MappedReading] = []
        end_offsets = [0]
        errors: dict[int, tuple[str, str]] = {}
        for index, message in enumerate(messages):
            arrival_s = None if index in redelivered_indices else message.timestamp / 1e3
            if error := self._map_message(message, arrival_s, readings):
                errors[index] = error
            end_offsets.append(len(readings))
        self._value_reader.flush_counts()
        self._feature_reader.flush_counts()
        message_indices = np.arange(len(messages)).repeat(np.diff(end_offsets))
        arrival_ns = get_arrival_times(messages)[message_indices]
        timestamps = [reading.time for reading in readings]
        series = [reading.series for reading in readings]
        times = self._parse_timestamps(timestamps, series, arrival_ns)
        for index in message_indices[times == INVALID_TIME].tolist():
            errors.setdefault(index, ("bad_time", INVALID_TIME_DETAIL))

        rows = np.lexsort((np.where(times == NO_TIME, arrival_ns, times), message_indices))
        rows = rows[times[rows] != INVALID_TIME]
        rejections = [Rejection(index, *errors[index]) for index in sorted(errors)]
        if not np.array_equal(rows, np.arange(len(readings))):
            readings = [readings[row] for row in rows.tolist()]
        return MappedBatch(readings, message_indices[rows], times[rows], rejections)

    def _map_message(
        self, message: Message, arrival_s: float | None, readings: list[MappedReading]
    ) -> Any:
        """Append to `readings`, and return the reason and detail of the first error, or None."""
        reader = self._value_reader
        if self._is_skipped_topic and self._is_skipped_topic(message.topic):
            reader.count_excluded("excluded_message", message.topic)
            return None
        if not (payload := message.value):
            return "tombstone", "the message is empty"
        if len(payload) > MAX_MESSAGE_BYTES:
            return "too_large", f"the message exceeds {MAX_MESSAGE_BYTES:,} bytes"
        missing_words = reader.missing_words
        if missing_words and payload.decode(errors="replace").strip().lower() in missing_words:
            reader.count_excluded("missing", message.topic)
            return None
        first_index = len(readings)
        first_error = None
        number_count = 0
        reader.error = None
        try:
            for parsed in self._parse_payload(payload, arrival_s):
                batch = (self._get_batch and self._get_batch(parsed, message)) or parsed
                is_batch = type(batch) is list and batch and type(batch[0]) is dict
                for document in batch if is_batch else (parsed,):
                    try:
                        number_count += (
                            self._map_document(document, message, arrival_s, readings) or 1
                        )
                    except MessageError as error:
                        number_count += MAX_NUMBERS + 1 if error.args == TOO_MANY_NUMBERS else 1
                        first_error = first_error or error.args
                    if number_count > MAX_NUMBERS:
                        raise MessageError(*TOO_MANY_NUMBERS)
        except MessageError as error:
            del readings[first_index:]
            return error.args
        return reader.error or first_error

    def _map_document(
        self,
        document: Any,
        message: Message,
        arrival_s: float | None,
        readings: list[MappedReading],
    ) -> int:
        """Append to `readings`, and return the number of values and features appended."""
        if (document_type := type(document)) is MessageError:
            raise document
        reader = self._value_reader
        for getter, match in self._skip_rules:
            if match(format_as_text(getter(document, message))):
                reader.count_excluded("excluded_message", message.topic)
                return 0
        sources = (
            self._value_sources
            if document_type is dict or document_type is list
            else _SCALAR_SOURCES
        )
        excluded_count = reader.excluded_count
        if not (values := reader.read_numbers(sources, document, message)):
            if reader.excluded_count > excluded_count:
                return 0
            raise MessageError("no_value", self._no_value_detail)
        name = None
        for getter in self._name_getters:
            if (part := getter(document, message)) is not None and (
                part := part if type(part) is str else format_as_text(part)
            ):
                name = f"{name},{part}" if name else part
        # Standard input has no topic levels, so its messages are those of one device.
        if (
            not name
            and self._no_name_detail
            and document_type is dict
            and not (self._is_named_by_topic and message.topic == STDIN_TOPIC)
        ):
            raise MessageError("bad_name", self._no_name_detail)
        name = (
            name
            or (message.key and format_as_text(get_message_key(document, message)))
            or message.topic
        )
        timestamp = self._get_time(document, message)
        if self._convert_time:
            timestamp = self._convert_time(timestamp)
        if (
            type(timestamp) not in _TIMESTAMP_TYPES
            and (timestamp := convert_logical_time(timestamp)) is None
        ):
            raise MessageError("bad_time", INVALID_TIME_DETAIL)
        if timestamp is None and arrival_s is None:
            raise MessageError(*UNDATED_REJECTION)
        features = cohort_name = None
        if self._feature_sources:
            features = self._feature_reader.read_numbers(self._feature_sources, document, message)
            features = dict(islice(features.items(), MAX_FEATURES))
        if self._get_cohort:
            cohort_name = format_as_text(self._get_cohort(document, message)) or None
        for field, value in values.items():
            if len(series := f"{name}/{field}" if field else name) > MAX_NAME_LENGTH:
                raise MessageError("bad_name", REJECTION_REASONS["bad_name"])
            readings.append(
                MappedReading(
                    series,
                    timestamp,
                    value,
                    features,
                    cohort_name and _join_name(cohort_name, field),
                )
            )
        return len(values) * (1 + len(features)) if features else len(values)


def _join_name(name: str, field: str) -> str:
    joined = f"{name}/{field}" if field else name
    if len(joined) > MAX_NAME_LENGTH:
        raise MessageError("bad_name", REJECTION_REASONS["bad_name"])
    return joined


def _create_topic_matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of whether a topic matches any of `patterns`."""
    pattern = _compile_wildcards(patterns)
    return functools.lru_cache(maxsize=2**14)(lambda topic: bool(pattern.match(topic)))


def _compile_wildcards(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))
