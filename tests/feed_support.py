"""Messages and format examples that the feed tests share."""

import asyncio
import json
from types import SimpleNamespace

from support import REPOSITORY_ROOT, START_TIME_S, create_engine

from driftband.streams.codecs.result_encoder import encode_results
from driftband.streams.connectors.ingestion import Ingestor, ReceivedMessage
from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.feeds.settings import MappingSettings

FORMAT_EXAMPLES = sorted((REPOSITORY_ROOT / "examples/formats").glob("*.toml"))


def create_message(payload, topic="t", **fields):
    value = payload if isinstance(payload, bytes | None) else json.dumps(payload).encode()
    return ReceivedMessage(topic, 7, START_TIME_S * 1000, value, **fields)


def translate_messages(*messages, **settings):
    """Return the records and the rejects that `messages` give when received over MQTT."""
    batch, rejects = Ingestor(
        None, MappingSettings(**settings), detect_format=True
    ).translate_messages(messages)
    records = [json.loads(value) for value in batch.values]
    assert batch.keys == [record["series"].encode() for record in records]
    return records, rejects


def get_values_by_series(records):
    return {record["series"]: record["value"] for record in records}


def post_body(body, **settings):
    """Return the HTTP status and response for `body`, the results and the published rejects."""
    stored = []

    async def submit_readings(batch):
        stored.extend(create_message(value, "readings") for value in batch.values)

    settings = MappingSettings(**settings)
    status, response = asyncio.run(
        Ingestor(SimpleNamespace(submit_readings=submit_readings), settings).ingest_body(body)
    )
    results = create_engine().process_records(*get_decoder(settings)(stored))
    outputs = encode_results(results, stored)
    return status, response, results, [json.loads(value) for value in outputs["rejects"].values]
