"""The interface between the service and the system that stores its input, output and state."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from ..engine import Engine
from ..schema.events import ControlEvent
from ..schema.messages import Message, MessageBatch
from ..schema.records import Records
from ..schema.results import Rejection, Results
from .journal import JournalEntry
from .outputs import OutputChunk, OutputMarker, OutputReader

MAX_PAYLOAD_BYTES = 950_000
"""Derived: an event or a shared value must fit a Kafka message of the default size."""
POLL_TIMEOUT_S = 0.1


class Batch(NamedTuple):
    """One unit of work for an engine: `messages`, an `event`, or a `committed_result`."""

    partition: int
    engine: Engine
    messages: Sequence[Message]
    event: ControlEvent | None = None
    decoded: tuple[Records, list[Rejection]] | None = None
    """The records and rejections of `messages`, if there are any messages."""
    journal_entry: JournalEntry | None = None
    """What a replay needs in order to decode the same records, if the input does not say."""
    committed_result: BatchResult | None = None
    """Output that a restore reissued and committed. It only has to reach the listeners."""


class BatchResult(NamedTuple):
    """What an engine computed from `batch`."""

    batch: Batch
    results: Results
    outputs: dict[str, MessageBatch]
    """The encoded `results`, by each of `OUTPUT_NAMES`."""
    duration_s: float = 0.0
    """The processing time."""


class Transport(AbstractAsyncContextManager["Transport"]):
    """Supplies a worker's batches and commits their results. It is open inside `async with`."""

    def __init__(self) -> None:
        self.engines: dict[int, Engine] = {}
        """By partition that this worker serves. An engine may be one cycle ahead of the last
        commit, and is replaced if that commit fails, so do not keep a reference to it."""
        self.partition_count = 1
        """The number of partitions over all workers."""
        self.shared_store: dict[str, bytes] = {}
        """By key, the latest value that any worker passed to `put_value`."""
        self.is_ready = False
        """Whether this worker is connected, and has restored every partition assigned to it."""
        self.failures: dict[str, str] = {}
        """By component name, why input is not being served. Any entry means not ready."""
        self.lag: dict[int, int] = {}
        """By partition, the number of unprocessed input messages."""
        self.checkpoint_times_s: dict[int, float] = {}
        """By partition, the time of its last checkpoint, in seconds since 1970."""

    @abstractmethod
    async def poll_batches(self, max_message_count: int, /) -> list[Batch]:
        """Return the next batches in order, or none after about `POLL_TIMEOUT_S`.

        Together they hold at most `max_message_count` messages.
        """

    @abstractmethod
    async def publish(self, results: list[BatchResult], /) -> list[BatchResult]:
        """Commit the `results` of one poll, and return those whose commit succeeded."""

    @abstractmethod
    async def submit_readings(self, readings: MessageBatch) -> None:
        """Append JSON records, keyed by series, to the input, and return once they are stored.

        It waits while the backlog is full, and raises `OSError` if they cannot be stored.
        """

    @abstractmethod
    async def is_drained(self) -> bool:
        """Return whether all input and events for this worker's partitions have been polled."""

    @abstractmethod
    def enqueue_event(self, event: ControlEvent, partition: int | None = None, /) -> None:
        """Have the engine of `partition`, or all of `engines`, apply `event` between batches.

        The event is journaled with its results. If that commit fails, the event is lost.
        """

    @abstractmethod
    async def put_value(self, key: str, value: bytes | None) -> None:
        """Set `key` in every worker's `shared_store`, outside any transaction.

        `value` has at most `MAX_PAYLOAD_BYTES`, and None deletes the key. Raises `OSError` if it
        cannot be stored.
        """

    @abstractmethod
    def stream_outputs(
        self, output_names: Collection[str], position: str | None
    ) -> AsyncGenerator[OutputChunk | OutputMarker]:
        """Yield the committed output of all workers, in order within each partition, until closed.

        The first item is an `OutputMarker` with the starting position. A marker with `is_gap`
        stands wherever output is missing, and is the first item if `position` is unknown.

        Parameters
        ----------
        output_names : collection of str
            Some of `OUTPUT_NAMES`.
        position : str or None
            The position of a message or marker to continue after, `OLDEST_POSITION` for all
            output that is retained, or None for the output from now on. It is untrusted text.
        """

    async def open_output_reader(
        self, consumer_name: str, output_names: Collection[str]
    ) -> OutputReader | None:
        """Return a reader of this worker's output that resumes across restarts.

        None means that the transport stores no such position. See `Service.open_output_reader`.
        """
        return None


def check_payload_size(payload: bytes | None) -> None:
    """Raise `ValueError` if `payload` is longer than `MAX_PAYLOAD_BYTES`."""
    if payload and len(payload) > MAX_PAYLOAD_BYTES:
        raise ValueError(
            f"an event or shared value has {len(payload):,} bytes; "
            f"the limit is {MAX_PAYLOAD_BYTES:,}"
        )
