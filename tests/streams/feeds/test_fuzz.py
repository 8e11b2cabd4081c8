"""Corrupt and oversized messages. DRIFTBAND_FUZZ multiplies the case count."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
from feed_support import FORMAT_EXAMPLES, create_message
from support import create_engine

from driftband.streams.codecs.reject_envelope import unwrap_reject, wrap_reject
from driftband.streams.codecs.result_encoder import encode_results
from driftband.streams.connectors.ingestion import Ingestor
from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.feeds.formats import FORMAT_PRESETS
from driftband.streams.feeds.settings import MappingSettings

ROUND_COUNT = 4 * int(os.environ.get("DRIFTBAND_FUZZ", 1))
VALID_PAYLOADS = [
    b'{"series":"s","time":"2026-01-12T08:30:00","value":1,"forecast":2,"features":{"f":1}}',
    *(
        payload
        for path in FORMAT_EXAMPLES
        for payload in re.findall(rb"^# > \S+ (.*)", path.read_bytes(), re.M)
    ),
]
EDGE_VALUES = [
    None,
    True,
    0,
    -1,
    2**64 - 1,
    1e308,
    5e-324,
    "",
    "nan",
    "\0",
    "é" * 600,
    [],
    {},
    [[1]],
    [{}],
]
EDGE_VALUES += ["2026-10-25T02:30:00", "2149-12-31T23:59:60-23:59", "1900-01-01T00:00:00", "9" * 19]
BYTE_FRAGMENTS = [*(bytes([c]) for c in b'{}[]",:\\ =\n\0\xff-'), b"e999", b"\\ud800", b"9" * 25]
SETTINGS = [
    *({"format": name} for name in FORMAT_PRESETS if name != "debezium"),
    {"format": "debezium", "name_path": ["$key", "after.oven"], "time_unit": "us"},
    {"feature_path": ["fields", "m"], "cohort_path": "tags", "skip_when": ["op=u"]},
    {},
]


def mutate_document(node, rng):
    if rng.random() < 0.08:
        return rng.choice(EDGE_VALUES)
    if isinstance(node, dict):
        return {
            key: mutate_document(child, rng) for key, child in node.items() if rng.random() > 0.05
        }
    return [mutate_document(child, rng) for child in node] if isinstance(node, list) else node


def generate_corrupt_payload(rng):
    payload = rng.choice(VALID_PAYLOADS)
    if payload[:1] in b"{[" and rng.random() < 0.7:
        return json.dumps(mutate_document(json.loads(payload), rng)).encode()
    for _ in range(rng.randrange(4)):
        offset = rng.randrange(len(payload) + 1)
        payload = (
            payload[:offset] + rng.choice(BYTE_FRAGMENTS) + payload[offset + rng.randrange(3) :]
        )
    return payload


@pytest.mark.parametrize(
    "options", SETTINGS, ids=lambda options: options.get("format", str(len(options)))
)
def test_corrupt_messages_give_readings_or_rejects_independently_of_batching(options):
    settings, rng = MappingSettings(zone="Europe/Vienna", **options), random.Random(0)
    engine, decode = create_engine(method="split"), get_decoder(settings, is_native_topic=False)
    for _ in range(ROUND_COUNT):
        keys = [None, b"k", b"\xff", generate_corrupt_payload(rng)]
        messages = [
            create_message(generate_corrupt_payload(rng), "a/b/c", key=rng.choice(keys))
            for _ in range(500)
        ]
        records, rejections = decode(messages)
        outputs = encode_results(engine.process_records(records, rejections), messages)
        assert all(json.loads(value) for batch in outputs.values() for value in batch.values)
        if not settings.skip_when:
            assert {*records.message_index.tolist(), *(r.message_index for r in rejections)} == set(
                range(500)
            )
        split_index = rng.randrange(500)
        head, tail = decode(messages[:split_index])[0], decode(messages[split_index:])[0]
        assert head.series + tail.series == records.series
        assert [*head.time, *tail.time] == records.time.tolist()

        batch, rejects = Ingestor(None, settings, detect_format=True).translate_messages(messages)
        assert all(unwrap_reject(wrap_reject(reject)) == reject for reject in rejects)
        stored, _ = get_decoder(settings)([create_message(value) for value in batch.values])
        assert [name.encode() for name in stored.series] == batch.keys


RESOURCE_LIMIT_SCRIPT = """
import resource, psutil
from driftband.streams.connectors.ingestion import Ingestor, ReceivedMessage
from driftband.streams.feeds.settings import MappingSettings

def get_reasons(payload, **settings):
    ingestor = Ingestor(None, MappingSettings(**settings))
    batch, rejects = ingestor.translate_messages([ReceivedMessage("t", 0, 0, payload)])
    return {len(batch.keys), *(reject["reason"] for reject in rejects)}

assert get_reasons(b'{"a":1,"ts":"2026-01-01T00:00:00Z"}', format="json") == {1}
limit = psutil.Process().memory_info().data + 400 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for format in ("native", "json", "senml", "line"):
    for payload in (b"[" * 10**6, b'{"a":' * 10**5, b"9" * 10**6, b" " * 2**24):
        outcome = get_reasons(payload, format=format)
        assert len(outcome) == 2 and 0 in outcome, (format, payload[:9], outcome)
for payload, reason in (
    (b'{"a":' * 40 + b"1" + b"}" * 40, "too_large"),
    (b"[" + b"1," * 2 * 10**6 + b"1]", "too_large"),
    (b"[" + b"{}," * 10**6 + b"{}]", "too_large"),
    (b"[" + b'{"a":1},' * 400_000 + b"{}]", "too_large"),
    (b'{"' + b"k" * 10**6 + b'":[' + b"1," * 40_000 + b"1]}", "bad_name"),
    (b'{"series":"' + b"k" * 10**6 + b'","a":[' + b"1," * 40_000 + b"1]}", "bad_name"),
):
    assert get_reasons(payload, format="json") == {0, reason}, payload[:20]
long_base = b'[{"bn":"' + b"n" * 10**6 + b'"}' + b',{"n":"a","v":1}' * 10**5 + b"]"
assert get_reasons(long_base, format="senml") == {0, "bad_senml"}
assert get_reasons(b"m a=1\\n" * 600_000, format="line") == {0, "too_large"}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits memory only on Linux")
def test_oversized_messages_are_rejected_within_memory_and_cpu_limits():
    result = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMIT_SCRIPT], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]
