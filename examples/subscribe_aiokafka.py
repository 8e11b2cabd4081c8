"""Print intervals as they are issued: python subscribe_aiokafka.py"""

import asyncio
import json
import os

from aiokafka import AIOKafkaConsumer

BROKER = os.environ.get("DRIFTBAND_BROKER", "127.0.0.1:9092")
PREFIX = os.environ.get("DRIFTBAND_PREFIX", "driftband")


async def main():
    async with AIOKafkaConsumer(
        f"{PREFIX}.intervals",
        bootstrap_servers=BROKER,
        isolation_level="read_committed",  # Hides the output of aborted transactions.
        auto_offset_reset="earliest",
    ) as consumer:
        async for message in consumer:
            interval = json.loads(message.value)
            if interval["status"] == "calibrated":
                print("{series} at {time}: {lower} to {upper}".format(**interval), flush=True)


asyncio.run(main())
