"""Decoding of transport messages to records. It is stateless, because recovery replays it."""

import functools
from collections.abc import Callable, Sequence

from ..codecs.record_decoder import decode_records
from ..codecs.reject_envelope import unwrap_reject
from ..codecs.timestamps import TimestampParser, get_arrival_times
from ..schema.messages import Message
from ..schema.records import Records
from ..schema.results import Rejection
from .formats import detect_binary_format
from .mapping import MessageMapper
from .native import extract_heartbeats, skip_missing_numbers, skip_missing_words
from .settings import MappingSettings

type Decoder = Callable[[Sequence[Message]], tuple[Records, list[Rejection]]]


@functools.lru_cache(maxsize=4)
def get_decoder(settings: MappingSettings, is_native_topic: bool = True) -> Decoder:
    """Return the cached function that decodes a batch of messages.

    Parameters
    ----------
    settings : MappingSettings
        The format, paths, time zone and missing values.
    is_native_topic : bool
        Whether the topic is the service's own input, which holds native records whatever
        `settings.format` is.
    """
    parse_timestamps = TimestampParser(settings.zone, settings.time_unit, is_stateful=False)

    def decode_native(messages: Sequence[Message]) -> tuple[Records, list[Rejection]]:
        records, rejections = decode_records(
            [message.value for message in messages], get_arrival_times(messages), parse_timestamps
        )
        if settings.missing:
            records = skip_missing_numbers(records, settings.missing)
            rejections = skip_missing_words(rejections, messages, settings.missing)
        heartbeats, rejections = extract_heartbeats(rejections, messages)
        if heartbeats:
            records = records._replace(heartbeats=heartbeats)
        return records, refine_rejections(rejections, messages)

    if is_native_topic or settings.format in (None, "native"):
        return decode_native
    mapper = MessageMapper(settings, is_stateful=False)

    def decode_mapped(messages: Sequence[Message]) -> tuple[Records, list[Rejection]]:
        mapped = mapper(messages)
        records = mapped.to_records(get_arrival_times(messages))
        return records, refine_rejections(mapped.rejections, messages)

    return decode_mapped


def refine_rejections(rejections: list[Rejection], messages: Sequence[Message]) -> list[Rejection]:
    """Return `rejections` with the root cause for binary and previously rejected messages."""
    return [
        _refine_rejection(rejection, messages[rejection.message_index]) for rejection in rejections
    ]


def _refine_rejection(rejection: Rejection, message: Message) -> Rejection:
    if original := unwrap_reject(message.value):
        return Rejection(rejection.message_index, original["reason"], original["detail"])
    if format_name := detect_binary_format(message.topic, message.value or b""):
        detail = f"{format_name} is not supported: convert the message to JSON"
        return Rejection(rejection.message_index, "unsupported_format", detail)
    return rejection
