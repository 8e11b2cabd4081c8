"""A script: serves every kind of record, and prints the kernels first called on the event loop.

Loading a kernel from the cache counts too, since on a fresh cache that call would compile it. The
argument is the settings as JSON. It exits without a checkpoint, so a second run replays the input.
"""

import asyncio
import json
import os
import sys
import threading
import time
import traceback
from contextlib import asynccontextmanager

import aiohttp
import numpy as np
from numba.core.dispatcher import Dispatcher

from driftband.streams.app import serve as serve_module
from driftband.streams.app.serve import ServeSettings, run_until_signal
from driftband.streams.engine import Engine
from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.schema.events import ControlEvent, create_reassignment_event
from driftband.streams.schema.messages import StoredMessage
from driftband.streams.web.server import DASHBOARD_ADDRESS

START_TIME_S = 1_750_000_000
FOREIGN_PAYLOADS = {
    "json": [b'{"v":1}', b'{"v":1,"time":1750000000.5}', b'{"v":1,"time":"2025-06-15T15:07:00Z"}'],
    "senml": [b'[{"n":"kg","v":1,"t":1750000000}]', b'[{"n":"kg","v":1,"t":-1.5}]'],
    "line": [b"pump kw=1 1750000000000000001", b"pump kw=1"],
    "telegraf": [b'{"name":"cpu","tags":{},"fields":{"idle":1},"timestamp":1750000000}'],
}
blocking_kernels = set()


def create_transport(settings, original=serve_module.create_transport):
    """Start recording: from here on, a Kafka worker would have joined its group."""
    compile_kernel = Dispatcher.compile

    def compile_and_record(dispatcher, signature):
        if threading.current_thread() is threading.main_thread():
            blocking_kernels.add(f"{dispatcher.py_func.__module__}.{dispatcher.__name__}")
        return compile_kernel(dispatcher, signature)

    Dispatcher.compile = compile_and_record
    return original(settings)


def generate_records():
    values = np.random.default_rng(0).normal(size=700) * np.repeat([1, 20], [650, 50])
    for index, value in enumerate(values.tolist()):
        timestamp = START_TIME_S + 60 * index
        reading = {"time": timestamp, "value": value}
        yield reading | {"series": "plain"}
        yield reading | {"series": "float", "time": timestamp + 0.5, "cohort": "c"}
        yield reading | {"series": "text", "time": f"{np.datetime64(timestamp, 's')}Z"}
        yield reading | {"series": "features", "features": {"x": value, "y": None}, "cohort": "c"}
        yield reading | {"series": "own", "forecast": 0}
        yield reading | {"series": "sd", "forecast": 0, "forecast_sd": 1}
        yield reading | {"series": "quantiles", "forecast_lower": -1, "forecast_upper": 1}
        yield {"series": "undated", "value": value}
        classified = {"time": timestamp, "probabilities": {"a": 0.7, "b": 0.3}}
        yield classified | {"series": "sets", "label": "ab"[value > 0]}
        yield classified | {"series": "late", "embedding": [value, 1]}
        yield {"series": "late", "time": timestamp - 60, "label": "a"}
    yield {"series": "plain", "time": "never", "value": 1}


async def exercise_service(service, settings):
    transport, records = service.transport, list(generate_records())

    async def wait_until_processed():
        while not await transport.is_drained():
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.2)

    async with aiohttp.ClientSession(DASHBOARD_ADDRESS.get(), raise_for_status=True) as session:
        for batch in [*([record] for record in records[:11]), records[11:]]:
            await session.post("/readings", data="\n".join(map(json.dumps, batch)))
            await wait_until_processed()
        for path in ("/metrics", "/api/overview", "/api/series?name=own", "/api/series?name=sets"):
            await session.get(path)
    engine = transport.engines[0]
    transport.enqueue_event(engine.cohorts.create_merge_event([engine.cohorts.encode_summary()]))
    transport.enqueue_event(create_reassignment_event(["own"]))
    if settings.engine.model:
        transport.enqueue_event(
            ControlEvent("model", settings.engine.model.with_suffix(".next").read_bytes())
        )
    transport.enqueue_event(ControlEvent.create_flush())
    transport.enqueue_event(ControlEvent.create_series_limit(1))
    for day_count in (0, 1, 100, 200):
        transport.enqueue_event(
            ControlEvent.create_tick(time.time_ns() + day_count * 86_400 * 10**9)
        )
    await wait_until_processed()
    process_foreign_payloads(settings)


def process_foreign_payloads(settings):
    """Decode and process them as the records of a `--topic` would be."""
    for format_name, payloads in FOREIGN_PAYLOADS.items():
        decode = get_decoder(
            settings.mapping.model_copy(update={"format": format_name}), is_native_topic=False
        )
        for payload in payloads:
            records, rejections = decode(
                [StoredMessage("t", 0, 0, START_TIME_S * 1000, None, payload)]
            )
            assert records.series, rejections
            Engine(settings.engine).process_records(records)


@asynccontextmanager
async def start_probe(service, settings):
    async def run_probe():
        try:
            await exercise_service(service, settings)
            print(json.dumps(sorted(blocking_kernels)), flush=True)
            os._exit(0)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    task = asyncio.create_task(run_probe())
    yield
    task.cancel()


if __name__ == "__main__":
    serve_module.create_transport = create_transport
    settings = ServeSettings.from_flat(port=0, **json.loads(sys.argv[1]))
    asyncio.run(run_until_signal(settings, lambda service: start_probe(service, settings)))
