"""Runs the real service and transports inside the test's process, which avoids a process start."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress

import numpy as np
from support import build_readings

from driftband.streams.app.serve import ServeSettings, create_transport
from driftband.streams.runtime.service import Service
from driftband.streams.schema.messages import MessageBatch


def generate_random_walks(count, length):
    """Return the readings of `count` random walks of `length` steps, interleaved by time."""
    values = np.random.default_rng(0).normal(size=(count, length)).cumsum(1)
    readings = [build_readings(walk, f"s{i}") for i, walk in enumerate(values)]
    return [record for step in zip(*readings, strict=True) for record in step]


def encode_records(records):
    return MessageBatch(
        [r["series"].encode() for r in records], [json.dumps(r).encode() for r in records]
    )


class CrashError(Exception):
    pass


def run_service(records=(), crash=False, events=(), **options):
    """Serve until all input is processed, and return the outputs. A crash saves no checkpoint."""
    settings = ServeSettings.from_flat(**options)
    outputs = defaultdict(list)

    def collect_outputs(result):
        for name, messages in result.outputs.items():
            outputs[name] += map(json.loads, messages.values)

    async def serve_input():
        async with create_transport(settings) as transport:
            service = Service(transport)
            service.listeners.append(collect_outputs)
            service.restore_callbacks.append(
                lambda partition, _: [transport.enqueue_event(event, partition) for event in events]
            )
            if records:
                await transport.submit_readings(encode_records(records))
            service.input_ended = True
            await asyncio.wait_for(service.run(), 300)
            if crash:
                raise CrashError

    with suppress(CrashError):
        asyncio.run(serve_input())
    return outputs
