"""The baseline workers. Each reads PREFIX.readings and writes two messages per reading.

python -m benchmarks.contenders plain|tuned|pass-through BROKER PREFIX
"""

import asyncio
import copy
import gc
import sys
import tempfile

import orjson
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from river import drift, stats, time_series

from .load_generator import PATTERN_COUNT, LoadGenerator

BATCH_BYTES = 512 * 1024
PARTITION_COUNT = 8
OUTPUT_TOPICS = ("intervals", "adjustments")


class RiverPipeline:
    """One series' SNARIMAX, the two quantiles of river's jackknife, and ADWIN on the misses."""

    __slots__ = ("detector", "forecast", "high_quantile", "low_quantile", "lower", "model", "upper")

    def __init__(self):
        self.model = time_series.SNARIMAX(3, 1, 0)
        self.detector = drift.ADWIN()
        self.low_quantile = stats.RollingQuantile(0.05, 200)
        self.high_quantile = stats.RollingQuantile(0.95, 200)
        self.forecast = self.lower = self.upper = 0.0

    def learn_value(self, value):
        """Learn `value`. Return the forecast and bounds it was scored on, and if they covered."""
        is_covered = self.lower <= value <= self.upper
        scored = self.forecast, self.lower, self.upper, is_covered
        self.detector.update(not is_covered)
        self.low_quantile.update(value - self.forecast)
        self.high_quantile.update(value - self.forecast)
        self.model.learn_one(value)
        self.forecast = forecast = self.model.forecast(1)[0]
        self.lower = forecast + self.low_quantile.get()
        self.upper = forecast + self.high_quantile.get()
        return scored

    def process_reading(self, series, time, value):
        """Return the messages for `OUTPUT_TOPICS`."""
        _, lower, upper, is_covered = self.learn_value(value)
        interval = {
            "series": series,
            "time": time,
            "alpha": 0.1,
            "forecast": self.forecast,
            "lower": self.lower,
            "upper": self.upper,
        }
        adjustment = {
            "series": series,
            "time": time,
            "value": value,
            "lower": lower,
            "upper": upper,
            "covered": is_covered,
            "drift": self.detector.drift_detected,
        }
        return interval, adjustment


def create_river_pipelines(load):
    """Return a pipeline with full buffers for each series of the `LoadGenerator` `load`."""
    templates = [RiverPipeline() for _ in range(PATTERN_COUNT)]
    for template, values in zip(templates, load.history[-250:].T.tolist(), strict=True):
        for value in values:
            template.learn_value(value)
    return {
        name: copy.deepcopy(templates[index % PATTERN_COUNT])
        for index, name in enumerate(load.series_names)
    }


def run_plain_agent(broker, prefix):
    """Run a per-event agent in the style of Faust's documentation, with state in a dictionary."""
    import faust

    class Reading(faust.Record):
        series: str
        time: str
        value: float

    with tempfile.TemporaryDirectory() as directory:
        app = faust.App(prefix, broker=f"kafka://{broker}", datadir=directory, web_enabled=False)
        input_topic = app.topic(f"{prefix}.readings", value_type=Reading)
        output_topics = [app.topic(f"{prefix}.{name}") for name in OUTPUT_TOPICS]
        pipelines = create_river_pipelines(LoadGenerator())

        @app.agent(input_topic)
        async def process_stream(stream):
            async for reading in stream:
                pipeline = pipelines[reading.series]
                outputs = pipeline.process_reading(reading.series, reading.time, reading.value)
                for topic, output in zip(output_topics, outputs, strict=True):
                    await topic.send(key=reading.series, value=output)

        app.finalize()
        print("Ready.", file=sys.stderr)
        faust.Worker(app, loglevel="error", quiet=True).execute_from_commandline()


async def run_tuned_pipeline(broker, prefix):
    """Process whole batches with orjson. It uses no transactions and stores no state."""
    pipelines = create_river_pipelines(LoadGenerator())
    async with create_producer(broker) as producer:
        async for batches in fetch_batches(broker, prefix):
            for topic_partition, messages in batches.items():
                outputs = []
                for message in messages:
                    row = orjson.loads(message.value)
                    pipeline = pipelines[row["series"]]
                    outputs.append(
                        pipeline.process_reading(row["series"], row["time"], row["value"])
                    )
                await send_outputs(producer, prefix, topic_partition.partition, messages, outputs)


async def run_pass_through(broker, prefix):
    """Copy the input, with no model. Each batch and its offset are one transaction."""

    async def commit_batch(topic_partition, messages):
        partition_id = topic_partition.partition
        producer = producers[partition_id]
        async with producer.transaction():
            outputs = [(orjson.loads(message.value),) * 2 for message in messages]
            futures = await send_outputs(producer, prefix, partition_id, messages, outputs)
            offset = b"%d" % messages[-1].offset
            futures.append(await producer.send(f"{prefix}.journal", offset, b"head", partition_id))
            await asyncio.gather(*futures)

    producers = [
        create_producer(broker, transactional_id=f"{prefix}-{partition_id}")
        for partition_id in range(PARTITION_COUNT)
    ]
    await asyncio.gather(*(producer.start() for producer in producers))
    async for batches in fetch_batches(broker, prefix):
        await asyncio.gather(*(commit_batch(*batch) for batch in batches.items()))


def create_producer(broker, **options):
    return AIOKafkaProducer(
        bootstrap_servers=broker, max_batch_size=BATCH_BYTES, retry_backoff_ms=20, **options
    )


async def fetch_batches(broker, prefix):
    """Yield the messages of each fetch, by partition."""
    async with AIOKafkaConsumer(
        f"{prefix}.readings",
        bootstrap_servers=broker,
        auto_offset_reset="earliest",
        fetch_max_wait_ms=100,
        group_id=prefix,
    ) as consumer:
        gc.freeze()
        gc.set_threshold(200_000, 20, 100)
        print("Ready.", file=sys.stderr)
        while True:
            yield await consumer.getmany(timeout_ms=100, max_records=20_000)


async def send_outputs(producer, prefix, partition_id, messages, outputs):
    """Send each pair in `outputs` under its input's key. Return the delivery futures."""
    futures = []
    for topic_index, name in enumerate(OUTPUT_TOPICS):
        topic = f"{prefix}.{name}"
        batch = producer.create_batch()
        for message, pair in zip(messages, outputs, strict=True):
            value = orjson.dumps(pair[topic_index])
            while batch.append(key=message.key, value=value, timestamp=None) is None:
                futures.append(await producer.send_batch(batch, topic, partition=partition_id))
                batch = producer.create_batch()
        futures.append(await producer.send_batch(batch, topic, partition=partition_id))
    return futures


if __name__ == "__main__":
    contender, *arguments = sys.argv[1:]
    if contender == "plain":
        run_plain_agent(*arguments)
    else:
        coroutines = {"tuned": run_tuned_pipeline, "pass-through": run_pass_through}
        asyncio.run(coroutines[contender](*arguments))
