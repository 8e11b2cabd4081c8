"""The kernels that write JSON rows and Kafka's batches, compared with reference libraries."""

import json

import numpy as np
import pytest
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.record.memory_records import MemoryRecords

from driftband.streams.codecs.json_rows import encode_json_rows
from driftband.streams.codecs.packed_bytes import PackedBytes
from driftband.streams.transports.kafka.aiokafka_internals import check_private_attributes
from driftband.streams.transports.kafka.record_batch import BATCH_BYTES, build_record_batches


@pytest.mark.parametrize(("nanoseconds", "shown"), [(0, ""), (1000, ".000001"), (1, ".000000001")])
def test_every_column_type_is_encoded_as_json(nanoseconds, shown):
    table = {
        'a "name"': np.array(['a,b\n"c"]', "", "é\\"], object),
        "sets": np.array([["x,", "y\n"], [], None], object),
        "number": np.array([[0.1, 0], [-np.inf, 0], [1e-300, 0]])[:, 0],
        "whole": np.array([1, -2, 3], np.int16),
        "flag": np.array([True, False, True]),
        "time": np.array([nanoseconds, 0, -(10**9)]).view("M8[ns]"),
    }
    rows = encode_json_rows(table)
    assert [list(json.loads(row).values()) for row in rows] == [
        ['a,b\n"c"]', ["x,", "y\n"], 0.1, 1, True, f"1970-01-01T00:00:00{shown}Z"],
        ["", [], None, -2, False, "1970-01-01T00:00:00Z"],
        ["é\\", None, 1e-300, 3, True, "1969-12-31T23:59:59Z"],
    ]
    assert list(json.loads(rows[-1])) == list(table)
    assert rows[-2:] == list(rows)[1:]
    assert not encode_json_rows({name: column[:0] for name, column in table.items()})


@pytest.mark.parametrize("packed", [False, True])
def test_record_batches_round_trip_at_every_varint_width(packed):
    random = np.random.default_rng(0)
    sizes = [*range(50, 70), *range(8170, 8200), BATCH_BYTES + 1, 2**20, *[0] * 9000]
    values = [random.bytes(size) for size in sizes]
    keys = [(None, b"", b"k" * 64)[i % 3] for i in range(len(values))]
    values = PackedBytes.from_items(values) if packed else [*values[:-1], None]
    decoded = []
    for batch in build_record_batches(keys, values, transactional=packed):
        batch._set_producer_state(7, 3, len(decoded))
        assert batch.size() <= BATCH_BYTES or batch.record_count() == 1
        read = MemoryRecords(bytes(batch._build())).next_batch()
        assert read.validate_crc()
        assert (read.producer_id, read.base_sequence) == (7, len(decoded))
        assert (read.is_transactional, read.next_offset) == (packed, batch.record_count())
        records = list(read)
        assert [record.offset for record in records] == list(range(batch.record_count()))
        decoded += [(record.key, record.value) for record in records]
    assert decoded == list(zip(keys, values, strict=True))


def test_a_missing_private_attribute_of_aiokafka_is_named(monkeypatch):
    check_private_attributes()
    monkeypatch.delattr(PartitionRecords, "_contains_abort_marker")
    with pytest.raises(ImportError, match=r"PartitionRecords\._contains_abort_marker"):
        check_private_attributes()
