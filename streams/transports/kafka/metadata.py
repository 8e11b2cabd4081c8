"""Queries that aiokafka's clients do not offer: topic ids, and open transactions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors

from .aiokafka_internals import DescribeProducersRequest, ProtocolClient, TopicMetadataRequest
from .errors import enforce_deadline

REQUEST_TIMEOUT_S = 5
NO_LEADER = -1


class TopicMetadata(NamedTuple):
    """The identity of a topic, and its partitions."""

    topic_id: str | None
    """Changes when the topic is deleted and created again. None before Kafka 2.8."""
    leaders: dict[int, int]
    """Per partition, the node id of its leader, or `NO_LEADER`."""


class MetadataClient:
    """Asks one broker, and switches to another after a failure.

    Parameters
    ----------
    options : mapping
        Connection options, as for aiokafka's clients.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._client: Any = None
        self._node_id: int | None = None

    async def connect(self) -> None:
        """Connect to a bootstrap server."""
        self._client = ProtocolClient(**self._options)
        async with enforce_deadline():
            await self._client.bootstrap()

    async def close(self) -> None:
        """Close all connections."""
        if self._client:
            await self._client.close()

    async def describe_topics(self, names: Iterable[str]) -> dict[str, TopicMetadata]:
        """Return the metadata of each topic in `names` that exists."""
        node_id = self._client.get_random_node() if self._node_id is None else self._node_id
        topics = {}
        for topic in await self._send_request(node_id, TopicMetadataRequest(list(names))):
            if topic["error_code"] != errors.UnknownTopicOrPartitionError.errno:
                await _check_error_code(topic["error_code"], topic["topic"])
                uuid = topic.get("topic_id")
                topics[topic["topic"]] = TopicMetadata(
                    uuid and "".join(f"{half % 2**64:016x}" for half in uuid.values()),
                    {entry["partition"]: entry["leader"] for entry in topic["partitions"]},
                )
        self._node_id = node_id
        return topics

    async def find_hanging_transactions(
        self,
        partitions: Iterable[TopicPartition],
        topics: Mapping[str, TopicMetadata],
        producer_id: int,
        producer_epoch: int,
    ) -> dict[TopicPartition, int]:
        """Return the first offset of each transaction that an earlier epoch left open.

        The coordinator grants `producer_epoch` only after it has ended all earlier transactions
        of `producer_id`. So one that a leader still reports as open has lost its marker.

        Parameters
        ----------
        partitions : iterable of TopicPartition
            Where to look.
        topics : mapping of str to TopicMetadata
            The leaders of `partitions`.
        """
        by_leader = defaultdict(lambda: defaultdict(list))
        for topic, index in partitions:
            if (leader := topics[topic].leaders.get(index, NO_LEADER)) == NO_LEADER:
                raise ConnectionError(f"partition {index} of {topic} has no leader")
            by_leader[leader][topic].append(index)
        described_topics = []
        try:
            for leader, indices in by_leader.items():
                request = DescribeProducersRequest(indices)
                described_topics += await self._send_request(leader, request)
        except ConnectionError as error:
            if isinstance(error.__cause__, errors.IncompatibleBrokerVersion):
                return {}  # The broker is older than both the request and KAFKA-20734.
            raise
        offsets = {}
        for topic in described_topics:
            for partition in topic["partitions"]:
                await _check_error_code(partition["error_code"], topic["topic"])
                for producer in partition["producers"]:
                    if (
                        producer["producer_id"] == producer_id
                        and producer["producer_epoch"] < producer_epoch
                        and (offset := producer["transaction_start_offset"]) >= 0
                    ):
                        offsets[TopicPartition(topic["topic"], partition["partition"])] = offset
        return offsets

    async def _send_request(self, node_id: int, request: Any) -> list[dict[str, Any]]:
        try:
            async with enforce_deadline(REQUEST_TIMEOUT_S):
                return (await self._client.send(node_id, request)).to_object()["topics"]
        except OSError:
            self._node_id = None
            self._client.force_metadata_update()
            raise


async def _check_error_code(code: int, topic: str) -> None:
    if code:
        async with enforce_deadline():
            raise errors.for_code(code)(topic)
