"""The journal's stored types: the commit record and the entries that follow a checkpoint."""

from typing import NamedTuple

import msgspec

from ..schema.errors import CheckpointError

JOURNAL_VERSION = 2


class CommitRecord(msgspec.Struct, frozen=True, kw_only=True):
    """How far a partition has been processed, and where its checkpoint is stored."""

    version: int = JOURNAL_VERSION
    source: str
    source_id: str | None = None
    """Distinguishes two sources of one name, such as a topic that was deleted and recreated."""
    offset: int
    """The offset of the next input message."""
    event_count: int = msgspec.field(name="facts", default=0)
    """The number of journal entries after the checkpoint."""
    checkpoint_offset: int = msgspec.field(name="start")
    """The value of `offset` at the checkpoint."""
    checkpoint_time_s: float = msgspec.field(name="taken")
    checkpoint_buffer: int = msgspec.field(name="slot")
    location: tuple[int, ...]
    """Identifies the checkpoint within its buffer. Each transport defines its meaning."""

    @property
    def has_tail(self) -> bool:
        """Whether any input or event was committed after the checkpoint."""
        return self.event_count > 0 or self.offset > self.checkpoint_offset

    @classmethod
    def from_json(cls, text: bytes) -> CommitRecord:
        """Decode `text`. Raises `CheckpointError` if a newer release wrote it."""
        version = msgspec.json.decode(text)["version"]
        if version > JOURNAL_VERSION:
            raise CheckpointError(
                f"the journal has version {version}, and this version of Driftband reads versions "
                f"1 to {JOURNAL_VERSION}. It was not modified. Upgrade Driftband."
            )
        return msgspec.json.decode(text, type=cls)


class JournalEntry(NamedTuple):
    """An event, or a transport's routing decision, that precedes the input message at `offset`."""

    offset: int
    kind: str
    payload: bytes
