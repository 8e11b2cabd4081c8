"""Translates messages from MQTT, HTTP and standard input to native records, and submits them."""

import asyncio
import codecs
import time
from collections.abc import Container, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...conformal.limits import MAX_HORIZON
from ..codecs.missing_values import parse_sentinels
from ..codecs.record_decoder import decode_records
from ..codecs.reject_envelope import wrap_reject
from ..codecs.result_encoder import build_reject
from ..codecs.timestamps import TimestampParser, get_arrival_times
from ..engine.forecast_uncertainty import fill_quantile_midpoints
from ..engine.validation import validate_records
from ..feeds.decoder import refine_rejections
from ..feeds.formats import UNDATED_REJECTION
from ..feeds.mapping import MappedBatch, MessageMapper
from ..feeds.native import encode_heartbeat, is_native, skip_missing_words
from ..feeds.settings import MappingSettings
from ..runtime.transport import Transport
from ..schema.messages import MessageBatch
from ..schema.records import Records
from ..schema.rejections import REJECTION_REASONS, build_rejections
from ..schema.results import Rejection
from ..schema.time import INVALID_TIME, INVALID_TIME_DETAIL, NO_TIME
from ..skip_counters import SKIPPED_INPUT
from .request_body import build_order_keys, order_payloads, split_body

MAX_BODY_MESSAGES = 200_000
MAX_BODY_COMMAS = 2_000_000
MAX_SORTED_BYTES = 32 * 2**20
"""A body whose native records exceed this is sorted in parts. Only a mapped body can."""
MAX_REPORTED_REJECTS = 10
MAX_TRACKED_SERIES = 1_000_000
"""The number of series whose last value is kept for `changes_only`."""
HEARTBEAT_INTERVAL_MS = 5000
"""Derived: a third of the shortest pause after which a series is suspected to be silent."""

_MAX_GROUP_BYTES = 256 * 1024
_MAX_GROUP_MESSAGES = 5000


class ReceivedMessage(NamedTuple):
    """A `Message` that a connector received and has not stored yet."""

    topic: str
    offset: int
    """The line number in a body or in standard input, or the MQTT packet id."""
    timestamp: int
    value: bytes
    is_redelivered: bool = False
    """Whether it may have been received before."""
    partition: int = 0
    key: bytes | None = None
    is_duplicate: bool = False
    """Whether it is a copy of the previous MQTT message, sent for another subscription."""


class _Translation(NamedTuple):
    """Native records and heartbeats, by column, and the messages that were rejected."""

    message_indices: list[int]
    series: list[str]
    payloads: list[bytes]
    rejections: list[Rejection]
    heartbeat_rows: frozenset[int] = frozenset()
    records: Records | None = None
    """The decoded `payloads`, if the translation already has them."""


class IngestResult(NamedTuple):
    """The JSON response to `POST /readings`."""

    accepted: int
    """Readings stored. The engine may still reject one for a reason that depends on its state."""
    rejected: int
    rejects: list[dict[str, Any]]
    """The first `MAX_REPORTED_REJECTS`, as the rejects output has them."""


class Ingestor:
    """Submits received messages to `transport`, as native records and forwarded rejects.

    Parameters
    ----------
    transport : Transport
        Stores the input.
    settings : MappingSettings
        The format of the messages.
    detect_format : bool
        With no format set, whether a message without the key `series` is read as `json`.
    max_horizon : int
        The engine's `horizon` setting, against which `ingest_body` validates records.
    """

    def __init__(
        self,
        transport: Transport,
        settings: MappingSettings,
        detect_format: bool = False,
        max_horizon: int = MAX_HORIZON,
    ) -> None:
        self._transport = transport
        self._settings = settings
        self._detect_format = detect_format
        self._max_horizon = max_horizon
        self._map_messages = MessageMapper(settings, is_stateful=True)
        self._parse_times = TimestampParser(settings.zone, settings.time_unit, is_stateful=False)
        self._last_values: dict[str, tuple[float, int]] = {}
        """By series: its last value, and when its last reading or heartbeat arrived."""

    async def ingest_body(self, body: bytes, topic: str = "http") -> tuple[int, dict[str, Any]]:
        """Validate, sort and store the readings in `body`. Return the HTTP status and response."""
        if body.count(b",") > MAX_BODY_COMMAS:  # Once split, `[1,1,1...` takes 25 times its size.
            return 413, {"error": f"a body may hold {MAX_BODY_COMMAS:,} commas"}
        parts = split_body(body.removeprefix(codecs.BOM_UTF8), self._settings.format)
        now_ms = get_time_ms()
        messages = [
            ReceivedMessage(topic, number, now_ms, text)
            for number, text in islice(parts, MAX_BODY_MESSAGES + 1)
        ]
        if len(messages) > MAX_BODY_MESSAGES:
            return 413, {"error": f"a body may hold {MAX_BODY_MESSAGES:,} messages"}
        if not messages:
            return 400, {"error": "the body holds no messages"}
        accepted_count, rejected_count, reported_rejects = 0, 0, []
        try:
            while messages:
                translation, message_count = await self._translate_sorted(messages)
                await self._submit_translation(translation, messages)
                accepted_count += len(translation.payloads) - len(translation.heartbeat_rows)
                rejected_count += len(translation.rejections)
                reported_count = MAX_REPORTED_REJECTS - len(reported_rejects)
                reported_rejects += _build_rejects(
                    translation.rejections[:reported_count], messages
                )
                del messages[:message_count]
        except OSError as error:
            return 503, {"error": str(error)}
        status = 400 if rejected_count and not accepted_count else 202
        return status, IngestResult(accepted_count, rejected_count, reported_rejects)._asdict()

    async def ingest_messages(self, messages: Sequence[ReceivedMessage]) -> None:
        """Store every reading and reject of `messages`, in order, or raise `OSError`."""
        for group in _split_into_groups([message.value for message in messages]):
            await self._submit_translation(self._translate_group(messages[group]), messages[group])

    def translate_messages(
        self, messages: Sequence[ReceivedMessage]
    ) -> tuple[MessageBatch, list[dict[str, Any]]]:
        """Return the native records and heartbeats of `messages`, in order, and the rejects."""
        translation = self._translate_group(messages)
        readings = MessageBatch(list(map(str.encode, translation.series)), translation.payloads)
        return readings, _build_rejects(translation.rejections, messages)

    async def _submit_translation(
        self, translation: _Translation, messages: Sequence[ReceivedMessage]
    ) -> None:
        rejections = translation.rejections
        rejected_values = [messages[rejection.message_index].value for rejection in rejections]
        try:
            for group in _split_into_groups(translation.payloads):
                keys = list(map(str.encode, translation.series[group]))
                await self._transport.submit_readings(
                    MessageBatch(keys, translation.payloads[group])
                )
            for group in _split_into_groups(rejected_values):
                rejects = _build_rejects(rejections[group], messages)
                keys = [reject["topic"].encode() for reject in rejects]
                await self._transport.submit_readings(
                    MessageBatch(keys, list(map(wrap_reject, rejects)))
                )
        except OSError:
            self._last_values.clear()  # Or the sender's retry would be dropped as unchanged.
            raise
        await asyncio.sleep(0)

    async def _translate_sorted(self, messages: list[ReceivedMessage]) -> tuple[_Translation, int]:
        """Translate, validate and sort `messages`, up to `MAX_SORTED_BYTES` of native records.

        Returns the translation, and the number of messages that it covers.
        """
        message_indices, series, payloads, rejections, key_arrays = [], [], [], [], []
        message_count = byte_count = 0
        for group in _split_into_groups([message.value for message in messages]):
            part, order_keys = self._reject_invalid_records(self._translate_group(messages[group]))
            message_indices += [group.start + index for index in part.message_indices]
            series += part.series
            payloads += part.payloads
            rejections += [Rejection(group.start + i, *cause) for i, *cause in part.rejections]
            key_arrays.append(order_keys)
            message_count = group.stop
            byte_count += sum(map(len, part.payloads))
            await asyncio.sleep(0)
            if byte_count > MAX_SORTED_BYTES:
                break
        order_keys = np.concatenate(key_arrays)
        order, duplicates = order_payloads(series, order_keys, payloads)
        detail = REJECTION_REASONS["duplicate"]
        rejections += [Rejection(message_indices[row], "duplicate", detail) for row in duplicates]
        heartbeat_rows = frozenset(np.flatnonzero(order_keys["horizon"][order] == 0).tolist())
        columns = _select_rows(order.tolist(), message_indices, series, payloads)
        return _Translation(*columns, sorted(rejections), heartbeat_rows), message_count

    def _reject_invalid_records(
        self, translation: _Translation
    ) -> tuple[_Translation, NDArray[Any]]:
        """Reject what the engine would reject in any state. Also return the rest's order keys."""
        payloads, records, failures = translation.payloads, translation.records, []
        if records is None:
            arrivals_ns = np.full(len(payloads), time.time_ns())
            records, failures = decode_records(payloads, arrivals_ns, self._parse_times)
            failures = [f for f in failures if f.message_index not in translation.heartbeat_rows]
        if records.uncertainty is not None:
            forecasts = fill_quantile_midpoints(records.forecast, records.uncertainty)
            records = records._replace(forecast=forecasts)
        order_keys = build_order_keys(records, len(payloads))
        if self._settings.missing:  # The engine skips these numbers, however large they are.
            sentinels = parse_sentinels(self._settings.missing)
            for column in (records.value, records.forecast, records.features.value):
                column[np.isin(column, sentinels)] = 0
        status_codes = validate_records(records, self._max_horizon)
        failures += build_rejections(status_codes, records.message_index)
        failures += [
            Rejection(int(records.message_index[row]), "bad_field", classification)
            for row, classification in (records.classifications or {}).items()
            if isinstance(classification, str) and not status_codes[row]
        ]
        if not failures:
            return translation, order_keys
        rows = np.delete(np.arange(len(payloads)), [row for row, _, _ in failures]).tolist()
        message_indices = translation.message_indices
        rejections = [Rejection(message_indices[row], *cause) for row, *cause in failures]
        columns = _select_rows(rows, message_indices, translation.series, payloads)
        return _Translation(*columns, translation.rejections + rejections), order_keys[rows]

    def _translate_group(self, messages: Sequence[ReceivedMessage]) -> _Translation:
        if self._settings.format is None and self._detect_format:
            native_flags = [is_native(message.value) for message in messages]
        else:
            native_flags = [self._settings.format in (None, "native")]
        if any(native_flags) and not all(native_flags):
            return self._translate_mixed(messages, native_flags)
        return self._translate_uniform(messages, any(native_flags))

    def _translate_uniform(
        self, messages: Sequence[ReceivedMessage], are_native: bool
    ) -> _Translation:
        redelivered = {index for index, message in enumerate(messages) if message.is_redelivered}
        translate = self._translate_native if are_native else self._translate_foreign
        return translate(messages, redelivered)

    def _translate_mixed(
        self, messages: Sequence[ReceivedMessage], native_flags: list[bool]
    ) -> _Translation:
        rows, rejections = [], []
        for are_native in (True, False):
            indices = [index for index, flag in enumerate(native_flags) if flag is are_native]
            part = self._translate_uniform([messages[index] for index in indices], are_native)
            message_indices = [indices[index] for index in part.message_indices]
            rows += zip(message_indices, part.series, part.payloads, strict=True)
            rejections += [Rejection(indices[index], *cause) for index, *cause in part.rejections]
        rows.sort(key=itemgetter(0))
        message_indices, series, payloads = ([row[column] for row in rows] for column in range(3))
        return _Translation(message_indices, series, payloads, sorted(rejections))

    def _translate_native(
        self, messages: Sequence[ReceivedMessage], redelivered: Container[int]
    ) -> _Translation:
        values = [message.value or None for message in messages]
        records, rejections = decode_records(values, get_arrival_times(messages), self._parse_times)
        rejections = skip_missing_words(rejections, messages, self._settings.missing)
        message_indices, series, payloads = [], [], []
        for index, name, time_ns in zip(
            records.message_index.tolist(), records.series, records.time.tolist(), strict=True
        ):
            if time_ns == INVALID_TIME:
                rejections.append(Rejection(index, "bad_time", INVALID_TIME_DETAIL))
            elif time_ns == NO_TIME and index in redelivered:
                rejections.append(Rejection(index, *UNDATED_REJECTION))
            else:
                message_indices.append(index)
                series.append(name)
                payloads.append(messages[index].value)
        translation = _Translation(message_indices, series, payloads, sorted(rejections))
        is_complete = len(payloads) == len(messages)
        return translation._replace(records=records) if is_complete else translation

    def _translate_foreign(
        self, messages: Sequence[ReceivedMessage], redelivered: Container[int]
    ) -> _Translation:
        mapped = self._map_messages(messages, redelivered)
        if self._settings.changes_only:
            return self._filter_unchanged(mapped, messages)
        series = [reading.series for reading in mapped.readings]
        return _Translation(
            mapped.message_index.tolist(), series, mapped.encode_payloads(), mapped.rejections
        )

    def _filter_unchanged(
        self, mapped: MappedBatch, messages: Sequence[ReceivedMessage]
    ) -> _Translation:
        """Drop repeated values. A heartbeat replaces some, so that the series is not silent."""
        last_values = self._last_values
        if len(last_values) > MAX_TRACKED_SERIES:
            last_values.clear()
        message_indices, series, payloads, unchanged_series, heartbeat_rows = [], [], [], [], []
        for index, reading, payload in zip(
            mapped.message_index.tolist(), mapped.readings, mapped.encode_payloads(), strict=True
        ):
            name, arrival_ms = reading.series, messages[index].timestamp
            if (previous := last_values.get(name)) and previous[0] == reading.value:
                unchanged_series.append(name)
                if abs(arrival_ms - previous[1]) < HEARTBEAT_INTERVAL_MS:
                    continue
                payload = encode_heartbeat(name)
                heartbeat_rows.append(len(payloads))
            last_values[name] = reading.value, arrival_ms
            message_indices.append(index)
            series.append(name)
            payloads.append(payload)
        if unchanged_series:
            SKIPPED_INPUT.add("unchanged", unchanged_series[0], len(unchanged_series))
        return _Translation(
            message_indices, series, payloads, mapped.rejections, frozenset(heartbeat_rows)
        )


def get_time_ms() -> int:
    """Return the wall-clock time in milliseconds since 1970."""
    return time.time_ns() // 10**6


def _build_rejects(
    rejections: list[Rejection], messages: Sequence[ReceivedMessage]
) -> list[dict[str, Any]]:
    return [
        build_reject(rejection, messages[rejection.message_index])
        for rejection in refine_rejections(rejections, messages)
    ]


def _select_rows(
    rows: list[int], message_indices: list[int], series: list[str], payloads: list[bytes]
) -> tuple[list[int], list[str], list[bytes]]:
    return (
        [message_indices[row] for row in rows],
        [series[row] for row in rows],
        [payloads[row] for row in rows],
    )


def _split_into_groups(values: Sequence[bytes]) -> Iterator[slice]:
    """Yield slices of `values` that bound the memory of mapping, and the delay of other tasks."""
    end_offsets = np.fromiter(map(len, values), np.int64, len(values)).cumsum()
    start = 0
    while start < len(values):
        byte_limit = _MAX_GROUP_BYTES + (end_offsets[start - 1] if start else 0)
        stop = int(np.searchsorted(end_offsets, byte_limit)) + 1
        stop = min(stop, start + _MAX_GROUP_MESSAGES, len(values))
        yield slice(start, stop)
        start = stop
