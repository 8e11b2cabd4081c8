"""Undecoded messages, as transports store and deliver them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

OUTPUT_NAMES = ("intervals", "adjustments", "alerts", "rejects")


class Message(Protocol):
    """An undecoded record, in the shape that aiokafka delivers."""

    @property
    def topic(self) -> str:
        """The topic that it was read from."""
        ...

    @property
    def partition(self) -> int:
        """Its partition of that topic."""
        ...

    @property
    def offset(self) -> int:
        """Its position in that partition."""
        ...

    @property
    def timestamp(self) -> int:
        """The send or append time, in milliseconds since 1970."""
        ...

    @property
    def key(self) -> bytes | None:
        """Its key, if it has one."""
        ...

    @property
    def value(self) -> bytes | None:
        """Its payload, or None for a tombstone."""
        ...


class StoredMessage(msgspec.Struct, gc=False):
    """A minimal implementation of `Message`."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class MessageBatch(NamedTuple):
    """Messages for one topic."""

    keys: Sequence[bytes | None]
    values: Sequence[bytes]
