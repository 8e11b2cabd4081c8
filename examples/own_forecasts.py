"""Get intervals for your own forecasts: python own_forecasts.py

A forecast gets its interval at once. Its value can be sent at any later time.
"""

import asyncio
import json
import os
import random
import time

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

BROKER = os.environ.get("DRIFTBAND_BROKER", "127.0.0.1:9092")
PREFIX = os.environ.get("DRIFTBAND_PREFIX", "driftband")
HISTORY_HOURS = 200


async def main():
    now = int(time.time())
    rng = random.Random(0)
    series = f"example/load-{now}"
    async with (
        AIOKafkaProducer(bootstrap_servers=BROKER) as producer,
        AIOKafkaConsumer(
            f"{PREFIX}.intervals",
            bootstrap_servers=BROKER,
            isolation_level="read_committed",
            auto_offset_reset="earliest",
        ) as consumer,
    ):

        async def send_record(**fields):
            record = json.dumps({"series": series, **fields})
            await producer.send(f"{PREFIX}.readings", record.encode(), key=series.encode())

        for time_s in range(now - HISTORY_HOURS * 3600, now, 3600):
            await send_record(time=time_s, forecast=50.0)
            await send_record(time=time_s, value=rng.gauss(50, 2))
        await send_record(time=now + 3600, forecast=52.25)

        async for message in consumer:
            interval = json.loads(message.value)
            if interval["series"] == series and interval["forecast"] == 52.25:
                print("{forecast} for {time}: {lower:.2f} to {upper:.2f}".format(**interval))
                return


asyncio.run(main())
