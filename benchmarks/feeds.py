"""CPU time per reading by message format and by transport, relative to native records on Kafka."""

import json
import re
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from urllib.request import urlopen

import confluent_kafka
import numpy as np
import psutil
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from driftband.streams.codecs.result_encoder import encode_results
from driftband.streams.connectors.ingestion import Ingestor, ReceivedMessage
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.feeds.decoder import get_decoder
from driftband.streams.feeds.settings import MappingSettings
from driftband.streams.schema.messages import StoredMessage
from tools.broker import Broker, find_free_port
from tools.mosquitto import Mosquitto

from .common import DRIFTBAND_COMMAND, measure_cpu_seconds, print_table

SERIES_COUNT = 2000
START_TIME_S = 1_750_000_000
MQTT_CONNECT_PACKET = b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0"
MQTT_PUBLISH_QOS_1 = 0x32
MQTT_ACK_SIZE = 4

# By format: its settings, and the topic and payload templates of a message with one reading.
FORMATS = {
    "native": ({}, "t", '{"series":"NAME","time":"ISOZ","value":VALUE}'),
    "bare number": ({"format": "json"}, "home/NAME", "VALUE"),
    "JSON by paths": (
        {"name_path": ["device.id"], "values_path": "data"},
        "t",
        '{"device":{"id":"NAME"},"ts":EPOCH,"data":{"air":{"co2":VALUE}}}',
    ),
    "Telegraf": (
        {"format": "telegraf"},
        "t",
        '{"name":"pump","tags":{"id":"NAME"},"fields":{"bar":VALUE},"timestamp":EPOCH}',
    ),
    "line protocol": ({"format": "line"}, "t", "pump,id=NAME bar=VALUE EPOCH000000000"),
    "SenML": ({"format": "senml"}, "t", '[{"bn":"NAME:","bt":EPOCH,"n":"t","v":VALUE}]'),
    "Zigbee2MQTT": (
        {"format": "zigbee2mqtt"},
        "zigbee2mqtt/NAME",
        '{"temperature":VALUE,"contact":true,"last_seen":"ISOZ"}',
    ),
    "Tasmota": (
        {"format": "tasmota", "zone": "Europe/Berlin"},
        "tele/NAME/SENSOR",
        '{"Time":"ISO","BME280":{"Humidity":VALUE},"TempUnit":"C"}',
    ),
    "The Things Stack": (
        {"format": "ttn"},
        "v3/app@ttn/devices/NAME/up",
        '{"end_device_ids":{"device_id":"NAME"},"received_at":"ISO.123456789Z",'
        '"uplink_message":{"f_cnt":4,"decoded_payload":{"soil":VALUE}}}',
    ),
    "Kafka Connect": (
        {"format": "connect"},
        "t",
        '{"schema":{"type":"struct","fields":[{"field":"kw","type":"double"},{"field":"ts",'
        '"type":"int64","name":"org.apache.kafka.connect.data.Timestamp"}]},'
        '"payload":{"kw":VALUE,"ts":EPOCH000}}',
    ),
    "Debezium": (
        {"format": "debezium", "name_path": ["after.id"]},
        "t",
        '{"op":"c","before":null,"after":{"id":"NAME","v":VALUE,"ts":EPOCH000000},'
        '"source":{"ts_ms":EPOCH000},"ts_ms":EPOCH000}',
    ),
}


def generate_batches(format_name="native", step_count=20):
    """Yield, per time step, one message for each series."""
    _, topic, template = FORMATS[format_name]
    walks = np.random.default_rng(0).normal(size=(step_count, SERIES_COUNT)).cumsum(0).round(3)
    for step, values in enumerate(walks.tolist()):
        time_s = START_TIME_S + 60 * step
        iso_time = str(np.datetime64(time_s, "s"))
        payload = template.replace("EPOCH", str(time_s)).replace("ISO", iso_time)
        yield [
            ReceivedMessage(
                topic.replace("NAME", f"s{index}"),
                index,
                time_s * 1000,
                payload.replace("NAME", f"s{index}").replace("VALUE", str(value)).encode(),
                key=b"s%d" % index,
            )
            for index, value in enumerate(values)
        ]


def measure_format(format_name, uses_connector):
    """Yield each batch's CPU µs per reading, from the message to its encoded outputs.

    If `uses_connector`, messages are first translated to native records, as MQTT input is.
    """
    settings = MappingSettings(**FORMATS[format_name][0])
    engine = Engine(EngineSettings())
    ingestor = Ingestor(None, settings)
    decode_messages = get_decoder(settings, is_native_topic=uses_connector)

    def process_messages(messages):
        if uses_connector:
            translated, _ = ingestor.translate_messages(messages)
            messages = [
                StoredMessage("readings", 0, 0, 0, *pair) for pair in zip(*translated, strict=True)
            ]
        outputs = encode_results(engine.process_records(*decode_messages(messages)), messages)
        assert len(outputs["intervals"].values) > 0.99 * SERIES_COUNT

    for batch in generate_batches(format_name):
        yield measure_cpu_seconds(process_messages, batch) / SERIES_COUNT * 1e6


@contextmanager
def run_service(*flags):
    """Run `driftband serve`, and yield its process and URL when it is ready."""
    port = find_free_port()
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(
            [*DRIFTBAND_COMMAND, "serve", f"--port={port}", *flags],
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        ) as process,
    ):
        try:
            next(line for line in process.stderr if b"Ready" in line)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def get_accepted_count(url):
    metrics = urlopen(f"{url}/metrics").read().decode()
    return float(re.search(r"^driftband_readings_total (.*)", metrics, re.M)[1])


def measure_transport(send_batch, *flags, step_count=50, get_progress=get_accepted_count):
    """Return the service's CPU µs per reading, excluding the batch that creates the series.

    `send_batch` takes a batch, the process and its URL. `get_progress` takes the URL, and returns
    the number of readings that are complete.
    """
    with run_service(*flags) as (process, url):

        def process_batches(batches, expected_count):
            for batch in batches:
                send_batch(batch, process, url)
            while get_progress(url) < expected_count:
                time.sleep(0.5)
            return sum(psutil.Process(process.pid).cpu_times()[:2])

        first_batch, *timed_batches = generate_batches(step_count=step_count + 1)
        start_s = process_batches([first_batch], SERIES_COUNT)
        end_s = process_batches(timed_batches, (step_count + 1) * SERIES_COUNT)
    return (end_s - start_s) / (step_count * SERIES_COUNT) * 1e6


def encode_lines(batch):
    return b"".join(message.value + b"\n" for message in batch)


def send_by_http(batch, _process, url):
    assert json.load(urlopen(f"{url}/readings", encode_lines(batch)))["accepted"] == len(batch)


def send_by_stdin(batch, process, _url):
    process.stdin.write(encode_lines(batch))
    process.stdin.flush()


def create_mqtt_sender(broker):
    """Return a function that writes raw QoS 1 packets, so that the sender is not the bottleneck."""
    connection = socket.create_connection(("127.0.0.1", broker.port))
    connection.sendall(MQTT_CONNECT_PACKET)
    connection.recv(MQTT_ACK_SIZE)

    def send_batch(batch, *_):
        for packet_id, message in enumerate(batch, 1):
            body = b"\0\x01t" + packet_id.to_bytes(2) + message.value
            connection.sendall(bytes([MQTT_PUBLISH_QOS_1, len(body)]) + body)
        connection.recv(MQTT_ACK_SIZE * len(batch), socket.MSG_WAITALL)

    return send_batch


def measure_mqtt_round_trip(broker, send_batch, *flags):
    """Like `measure_transport`, with every interval published and received by a subscriber."""
    received = []
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda *_: received.append(1)
    client.connect("127.0.0.1", broker.port)
    client.subscribe("driftband/intervals/#")
    client.loop_start()
    flags += ("--mqtt-publish=intervals",)
    cpu_us = measure_transport(
        send_batch, *flags, step_count=10, get_progress=lambda _: len(received)
    )
    client.disconnect()
    return cpu_us


def measure_paho(broker, send_batch, step_count=5):
    """Return the CPU µs per message of a Paho client that only receives and acknowledges."""
    events = []
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = client.on_subscribe = lambda *_: events.append(1)
    client.connect("127.0.0.1", broker.port)
    client.subscribe("t", qos=1)

    def wait_for_events(count):
        while len(events) < count:
            client.loop()

    wait_for_events(1)
    for batch in generate_batches(step_count=step_count):
        send_batch(batch)
    message_count = step_count * SERIES_COUNT
    cpu_s = measure_cpu_seconds(wait_for_events, 1 + message_count)
    client.disconnect()
    return cpu_s / message_count * 1e6


def measure_kafka(directory):
    with Broker(directory) as broker:
        producer = confluent_kafka.Producer({"bootstrap.servers": broker.address})

        def send_batch(batch, *_):
            for message in batch:
                producer.produce("driftband.readings", message.value, message.key)
            producer.flush()

        cpu_us = measure_transport(send_batch, "--broker", broker.address, "--partitions=1")
        producer.close()
    return cpu_us


def compare_formats():
    """Print median times. Formats alternate by batch, so that machine load affects all equally."""
    runs = [measure_format(*case) for case in product(FORMATS, (False, True))]
    medians_us = np.median(list(zip(*runs, strict=True)), axis=0).reshape(-1, 2)
    native_us = medians_us[0, 0]
    print_table(
        "CPU time from a message with one reading to its encoded interval and adjustment",
        ["Format", "On a Kafka topic, µs", "x native", "By MQTT, HTTP or stdin, µs", "x native"],
        [
            [name, kafka_us, kafka_us / native_us, connector_us, connector_us / native_us]
            for name, (kafka_us, connector_us) in zip(FORMATS, medians_us, strict=True)
        ],
    )


def compare_transports():
    with tempfile.TemporaryDirectory() as directory:
        times_us = {"Kafka": measure_kafka(Path(directory))}
        times_us["HTTP, 2,000 per request"] = measure_transport(send_by_http)
        times_us["Standard input"] = measure_transport(send_by_stdin, "--stdin")
        with Mosquitto(Path(directory), find_free_port()) as broker:
            send_batch = create_mqtt_sender(broker)
            flags = ("--mqtt", broker.url, "--mqtt-topic=t")
            times_us["MQTT QoS 1 in"] = measure_transport(send_batch, *flags)
            times_us["MQTT QoS 1 in and out"] = measure_mqtt_round_trip(broker, send_batch, *flags)
            times_us["Peer: Paho, only receiving"] = measure_paho(broker, send_batch)
    print_table(
        "CPU time of the whole service per native reading, stored durably",
        ["Transport", "µs", "x Kafka"],
        [[name, cpu_us, cpu_us / times_us["Kafka"]] for name, cpu_us in times_us.items()],
    )


def main():
    compare_formats()
    compare_transports()
