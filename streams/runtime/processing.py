"""Decoding and calibration of input messages, shared by live processing and recovery."""

import asyncio

from ..checkpoint.settings import ProcessingSettings
from ..engine import Engine
from ..feeds.decoder import Decoder, get_decoder
from ..schema.records import Records
from ..schema.results import Rejection, Results
from .warmup import compile_label_set_kernels


def get_input_decoder(settings: ProcessingSettings) -> Decoder:
    """Return the function that decodes a partition's input messages into records."""
    is_native_topic = settings.topic is None
    # A frozen model is hashable, which Pyright does not infer.
    return get_decoder(settings.mapping, is_native_topic)  # pyright: ignore[reportArgumentType]


async def process_records(engine: Engine, records: Records, rejections: list[Rejection]) -> Results:
    """Do what `Engine.process_records` does, with a slow forecaster run outside the event loop."""
    await compile_label_set_kernels(records)
    if not engine.forecaster.slow:
        return engine.process_records(records, rejections)
    batch = engine.plan_batch(records)
    details = await asyncio.to_thread(engine.forecast_batch, batch)
    return engine.calibrate_batch(batch, details, rejections)
