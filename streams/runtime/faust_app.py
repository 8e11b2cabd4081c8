"""The Faust app: the `calibrate` agent feeds the `publish` agent.

One item per cycle passes through the channels, holding every partition's batch, because Faust's
cost is per item. Its Kafka layer, tables and web pages are disabled.
"""

import asyncio
import logging
from collections.abc import AsyncIterable
from typing import Any

import faust
from faust.app.base import BootStrategy

from .service import Service
from .transport import Batch, BatchResult


class _AgentsOnlyBootStrategy(BootStrategy):
    enable_kafka = False
    enable_web = False


class _App(faust.App):
    BootStrategy = _AgentsOnlyBootStrategy  # pyright: ignore[reportIncompatibleVariableOverride]
    logger = logging.getLogger("faust")  # The default would inherit Driftband's log level.

    async def on_first_start(self) -> None:
        """Skip creating Faust's data directories: they are unused, and `/` may be read-only."""


async def run_faust_app(service: Service) -> None:
    """Run `service` until it stops, with each stage of its cycle in a Faust agent.

    Parameters
    ----------
    service : Service
        Its transport must be open. An exception in either of its stages is raised here.
    """
    app: Any = _App("driftband", loop=asyncio.get_running_loop())
    polled_channel, computed_channel = app.channel(maxsize=1), app.channel(maxsize=1)
    outcomes: asyncio.Queue[Exception | None] = asyncio.Queue()

    # Faust would restart an agent that raised and drop its item, so they report instead.
    @app.agent(polled_channel)
    async def calibrate(cycles: AsyncIterable[list[Batch]]) -> None:
        async for batches in cycles:
            try:
                await computed_channel.put(await service.calibrate_batches(batches))
            except Exception as error:
                outcomes.put_nowait(error)

    @app.agent(computed_channel)
    async def publish(cycles: AsyncIterable[list[BatchResult]]) -> None:
        async for results in cycles:
            try:
                await service.publish_results(results)
                outcomes.put_nowait(None)
            except Exception as error:
                outcomes.put_nowait(error)

    async def dispatch_batches(batches: list[Batch]) -> None:
        await polled_channel.put(batches)
        if error := await outcomes.get():
            raise error

    await app.start()
    try:
        app.flow_control.resume()
        await service.run(dispatch_batches)
    finally:
        await app.stop()
