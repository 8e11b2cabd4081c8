"""Every use of aiokafka's private or undocumented API.

`install_patches` changes aiokafka for the whole process. It first checks that each private name
used here exists, so that an incompatible release fails at start instead of misbehaving later.
"""

import logging
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import aiokafka
import numpy as np
from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka import client as client_module
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.producer.transaction_manager import TransactionManager
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest, MetadataRequest_v5
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
)
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.util import calc_crc32c
from numpy.typing import NDArray

from ...schema.messages import StoredMessage

ProtocolClient = client_module.AIOKafkaClient
"""Sends any request to a chosen broker."""

# Base offset, length of the rest, leader epoch, format, CRC.
_BATCH_PREFIX = struct.Struct(">qiibI")
# Covered by the CRC: flags, last offset delta, two timestamps, producer state, record count.
_BATCH_FIELDS = struct.Struct(">hiqqqhii")
BATCH_HEADER_BYTES = _BATCH_PREFIX.size + _BATCH_FIELDS.size
_TRANSACTIONAL_FLAG = 0x10


class InvalidRecordError(errors.BrokerResponseError):
    """Error code 87, which aiokafka would report as unknown."""

    errno = 87
    message = "INVALID_RECORD"


@cache
def install_patches() -> None:
    """Check aiokafka's private names, then patch it. Later calls do nothing."""
    check_private_attributes()
    records_class: Any = PartitionRecords
    records_class._consumer_record = _create_record
    records_class._contains_abort_marker = _contains_abort_marker
    # By default a metadata refresh makes the broker recreate a deleted topic, with wrong settings.
    client_module.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)
    errors.kafka_errors[InvalidRecordError.errno] = InvalidRecordError
    # It logs every retry of every client. Failures reach the caller as errors or timeouts.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(_is_unrelated_to_kafka)


def check_private_attributes() -> None:
    """Raise `ImportError` if aiokafka lacks a private attribute that this module relies on."""
    required = {
        "PartitionRecords": (PartitionRecords, "_consumer_record _contains_abort_marker"),
        "BatchBuilder": (BatchBuilder(0, 0), "_relative_offset _closed _set_producer_state _build"),
        "TransactionManager": (TransactionManager, "producer_id producer_epoch"),
        "client": (client_module, "MetadataRequest"),
        "errors": (errors, "kafka_errors"),
    }
    missing = [
        f"{owner_name}.{name}"
        for owner_name, (owner, names) in required.items()
        for name in names.split()
        if not hasattr(owner, name)
    ]
    # A producer cannot be built without an event loop, so look at what its constructor assigns.
    if "_txn_manager" not in AIOKafkaProducer.__static_attributes__:  # pyright: ignore
        missing.append("AIOKafkaProducer._txn_manager")
    if missing:
        raise ImportError(
            f"aiokafka {aiokafka.__version__} is not supported: it has no {', '.join(missing)}"
        )


def get_producer_identity(producer: Any) -> tuple[int, int]:
    """Return the producer id and epoch of a started transactional producer."""
    return producer._txn_manager.producer_id, producer._txn_manager.producer_epoch


@contextmanager
def capture_connection_errors() -> Iterator[list[str]]:
    """Collect the reasons for failed connections, which aiokafka passes only to its logger."""
    reasons: list[str] = []

    class ReasonHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if isinstance(record.args, tuple) and record.args:
                reasons.append(str(record.args[-1]))

    handler = ReasonHandler()
    logger = logging.getLogger("aiokafka")
    level = logger.level
    logger.propagate = False
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING)
    try:
        yield reasons
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


class FramedBatch(BatchBuilder):
    """A closed batch whose records are already encoded in `frame`, after space for the header."""

    def __init__(self, frame: NDArray[np.uint8], record_count: int, transactional: bool) -> None:
        # The base constructor would allocate a record builder that is never used.
        self._frame = frame
        self._relative_offset = record_count
        self._closed = True
        self._flags = _TRANSACTIONAL_FLAG if transactional else 0
        self._time_ms = time.time_ns() // 10**6

    def _set_producer_state(
        self, producer_id: int, producer_epoch: int, base_sequence: int
    ) -> None:
        frame = self._frame.data
        count = self._relative_offset
        timestamps = self._time_ms, self._time_ms
        producer = producer_id, producer_epoch, base_sequence
        _BATCH_FIELDS.pack_into(
            frame, _BATCH_PREFIX.size, self._flags, count - 1, *timestamps, *producer, count
        )
        checksum = calc_crc32c(frame[_BATCH_PREFIX.size :])  # pyright: ignore[reportArgumentType]
        _BATCH_PREFIX.pack_into(frame, 0, 0, len(frame) - 12, -1, 2, checksum)

    def _build(self) -> Any:
        return self._frame.data

    def size(self) -> int:
        """Return the size of the batch in bytes."""
        return len(self._frame)


def _create_record(_: object, partition: TopicPartition, record: Any) -> StoredMessage:
    """Create a message at a third of the cost of aiokafka's own dataclass."""
    return StoredMessage(
        partition[0], partition[1], record.offset, record.timestamp, record.key, record.value
    )


def _contains_abort_marker(_: object, batch: Any) -> bool:
    """Compaction leaves empty control batches behind, on which aiokafka's own method raises."""
    marker = next(batch, None)
    return marker is not None and ControlRecord.parse(marker.key) == ABORT_MARKER


def _is_unrelated_to_kafka(record: logging.LogRecord) -> bool:
    """Filter out the copies of a client's error that it leaves in futures never awaited."""
    return not (record.exc_info and isinstance(record.exc_info[1], errors.KafkaError))


# The rest defines two requests of Kafka 2.8 and later that aiokafka does not implement.

_STRING = CompactString("utf-8")
_UUID = Schema(("high", Int64), ("low", Int64))


def _define_array(**fields: Any) -> CompactArray:
    return CompactArray(_define_schema(**fields))


def _define_schema(**fields: Any) -> Schema:
    return Schema(*fields.items(), tagged_fields=())


class _MetadataResponseV10(Response):
    API_KEY, API_VERSION = 3, 10  # pyright: ignore
    SCHEMA = _define_schema(
        throttle_time_ms=Int32,
        brokers=_define_array(node_id=Int32, host=_STRING, port=Int32, rack=_STRING),
        cluster_id=_STRING,
        controller_id=Int32,
        topics=_define_array(
            error_code=Int16,
            topic=_STRING,
            topic_id=_UUID,
            is_internal=Boolean,
            partitions=_define_array(
                error_code=Int16,
                partition=Int32,
                leader=Int32,
                leader_epoch=Int32,
                replicas=CompactArray(Int32),
                isr=CompactArray(Int32),
                offline_replicas=CompactArray(Int32),
            ),
            topic_authorized_operations=Int32,
        ),
        cluster_authorized_operations=Int32,
    )


class _MetadataRequestV10(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _MetadataResponseV10
    SCHEMA = _define_schema(
        topics=_define_array(topic_id=_UUID, name=_STRING),
        allow_auto_topic_creation=Boolean,
        include_cluster_authorized_operations=Boolean,
        include_topic_authorized_operations=Boolean,
    )


class TopicMetadataRequest(Request[MetadataRequest_v5 | _MetadataRequestV10]):
    """Describes `topics` without creating them. Version 10 adds their ids."""

    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: Any) -> Any:
        """Return the request in the version that the broker supports."""
        if request_struct_class is MetadataRequest_v5:
            return request_struct_class(self._topics, False)
        return request_struct_class([((0, 0), name) for name in self._topics], False, False, False)


class _DescribeProducersResponseV0(Response):
    API_KEY, API_VERSION = 61, 0  # pyright: ignore
    SCHEMA = _define_schema(
        throttle_time_ms=Int32,
        topics=_define_array(
            topic=_STRING,
            partitions=_define_array(
                partition=Int32,
                error_code=Int16,
                error_message=_STRING,
                producers=_define_array(
                    producer_id=Int64,
                    producer_epoch=Int32,
                    last_sequence=Int32,
                    last_timestamp=Int64,
                    coordinator_epoch=Int32,
                    transaction_start_offset=Int64,
                ),
            ),
        ),
    )


class _DescribeProducersRequestV0(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 61, 0, _DescribeProducersResponseV0
    SCHEMA = _define_schema(topics=_define_array(topic=_STRING, partitions=CompactArray(Int32)))


class DescribeProducersRequest(Request[_DescribeProducersRequestV0]):
    """Lists the producers of `partitions`, with their open transactions. Send it to the leader."""

    API_KEY = 61

    def __init__(self, partitions: Mapping[str, list[int]]) -> None:
        self._partitions = partitions

    def build(self, request_struct_class: Any) -> Any:
        """Return the request in the version that the broker supports."""
        return request_struct_class(list(self._partitions.items()))
