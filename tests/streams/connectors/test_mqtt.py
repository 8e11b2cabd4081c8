"""The service on real Mosquitto, fed and read by another client."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from mqtt_support import MqttDevice, create_mqtt_broker
from support import (
    START_TIME_S,
    build_readings,
    create_engine,
    process_records,
    require_dependency,
    start_server,
    table_to_rows,
    wait_until,
)

from driftband.streams.app.serve import ServeSettings, run_until_signal

pytestmark = pytest.mark.servers


@pytest.fixture
def broker(tmp_path):
    with create_mqtt_broker(tmp_path) as broker:
        yield broker


@pytest.mark.parametrize("version", [5, 3])
def test_own_output_is_not_ingested_and_retained_message_is_learned_once(broker, tmp_path, version):
    flags = ["--mqtt", broker.url, "--mqtt-topic", "#", "--mqtt-version", version]
    flags += ["--mqtt-publish", "intervals", "--mqtt-publish", "rejects"]
    with MqttDevice().connect_to(broker) as device:
        device.send_payloads("kept/dated", {"t": 1, "time": START_TIME_S}, retain=True)
        device.send_payloads("kept/bare", 2, retain=True)
        with start_server(tmp_path, *flags):
            device.send_payloads("live/a", 3, '{"value":', 4)
            device.send_payloads(
                "x", {"series": "odd/#+\0", "time": START_TIME_S, "forecast": 12.25}
            )
            wait_until(lambda: device.get_outputs("intervals/odd/%23%2B%00"))
            broker.stop()
            broker.start()
            wait_until(lambda: (tmp_path / "serve.log").read_text().count("Reading #") == 2)
            device.send_payloads("live/last", 5)
            wait_until(lambda: device.get_outputs("intervals/live/last"))
    series = [interval["series"] for interval in device.get_outputs("intervals")]
    assert sorted(series) == ["kept/dated/t", "live/a", "live/a", "live/last", "odd/#+\0"]
    assert device.get_outputs("intervals/odd")[0]["forecast"] == 12.25
    reasons = {(reject["reason"], reject["topic"]) for reject in device.get_outputs("rejects")}
    assert {("undated", "kept/bare"), ("bad_json", "live/a")} <= reasons
    assert not any(topic.startswith("driftband/") for _, topic in reasons)


CRASHING_SERVICE_SCRIPT = """
import os, signal, sys, time
from driftband.streams.cli import main
from driftband.streams.connectors.ingestion import Ingestor
from driftband.streams.connectors.mqtt.subscriber import MqttSubscriber

crash_point, submit, received = sys.argv.pop(1), Ingestor.ingest_messages, []

async def ingest_and_crash(self, messages):
    received.extend(messages)
    if len(received) < 300 or crash_point == "once stored":
        await submit(self, messages)
    if len(received) >= 300:
        time.sleep(0.5)  # Any acknowledgement that was queued is sent.
        os.kill(os.getpid(), signal.SIGKILL)

Ingestor.ingest_messages = ingest_and_crash
if crash_point == "having acknowledged":
    def acknowledge_on_receipt(subscriber, messages, deliver=MqttSubscriber._on_delivery):
        subscriber.client.acknowledge_packets(message.offset for message in messages)
        deliver(subscriber, [message._replace(offset=0) for message in messages])

    MqttSubscriber._on_delivery = acknowledge_on_receipt
main()
"""
WALKS = np.random.default_rng(0).normal(size=(50, 61)).cumsum(1)
RECORDS = sorted(
    (record for i, walk in enumerate(WALKS) for record in build_readings(walk, f"s{i}")),
    key=lambda record: record["time"],
)


def serve_with_crashes(broker, directory, crash_points, *flags):
    """Return each series' actual and expected last interval, which depends on every reading."""
    flags = ["--mqtt", broker.url, "--mqtt-topic", "in/+", "--mqtt-publish", "intervals", *flags]
    log = directory / "process.log"
    last = table_to_rows(process_records(create_engine(), RECORDS).intervals)[-len(WALKS) :]

    def restart_broker():
        broker.stop()
        broker.start()

    def get_last_intervals():
        return [
            interval
            for interval in device.get_outputs("intervals")
            if interval["time"] == last[0]["time"]
        ]

    with MqttDevice().connect_to(broker) as device:
        for index, crash_point in enumerate(crash_points):
            command = [sys.executable, "-c", CRASHING_SERVICE_SCRIPT, crash_point, "serve", *flags]
            with (
                log.open("w") as file,
                subprocess.Popen(command, cwd=directory, stderr=file) as process,
            ):
                try:
                    wait_until(lambda: "Reading in/+" in log.read_text(), 300)
                    device.send_payloads("in/a", *RECORDS[index * 700 : (index + 1) * 700])
                    assert process.wait(120) == -signal.SIGKILL, log.read_text()
                finally:
                    process.kill()
            restart_broker()
        with start_server(directory, *flags):
            remaining = RECORDS[len(crash_points) * 700 :]
            device.send_payloads("in/a", *remaining[: -len(WALKS)], before_waiting=restart_broker)
            device.send_payloads("in/a", *remaining[-len(WALKS) :])
            wait_until(lambda: len(get_last_intervals()) >= len(WALKS))
    return {interval["series"]: interval for interval in get_last_intervals()}, {
        interval["series"]: interval for interval in last
    }


def test_crashes_and_broker_restarts_lose_and_repeat_no_reading(broker, tmp_path):
    actual, expected = serve_with_crashes(broker, tmp_path, ["before storing", "once stored"])
    assert actual == expected


def test_acknowledging_on_receipt_would_lose_readings(broker, tmp_path):
    actual, expected = serve_with_crashes(broker, tmp_path, ["having acknowledged"])
    assert actual != expected


def test_bridge_to_kafka_loses_and_repeats_no_reading(broker, kafka, prefix, tmp_path):
    require_dependency(shutil.which("kcat"), "needs kcat")
    flags = ["--broker", kafka.address, "--prefix", prefix, "--partitions", "2", "--session-s", "6"]
    actual, expected = serve_with_crashes(
        broker, tmp_path, ["before storing", "once stored"], *flags
    )
    assert actual == expected
    dump = ["kcat", "-C", "-eq", "-b", kafka.address, "-t", f"{prefix}.readings", "-f", "%k %s\\n"]
    stored = [line.split(" ", 1) for line in subprocess.check_output(dump, text=True).splitlines()]
    assert len(stored) > len(RECORDS), "nothing was redelivered"
    assert all(key == json.loads(value)["series"] for key, value in stored)


@pytest.fixture
def secure_broker(tmp_path):
    """A broker that requires TLS, a client certificate and a password."""
    pem, passwords = tmp_path / "both.pem", tmp_path / "passwords"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), names, "-keyout", "key", "-out", "cert"], cwd=tmp_path)
    pem.write_text((tmp_path / "key").read_text() + (tmp_path / "cert").read_text())
    subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, "me", "right"], check=True)
    tls = {"cafile": pem, "certfile": pem, "keyfile": pem, "require_certificate": "true"}
    with create_mqtt_broker(
        tmp_path, allow_anonymous="false", password_file=passwords, **tls
    ) as broker:
        yield broker, pem


def test_connects_with_tls_and_credentials(secure_broker, tmp_path, monkeypatch):
    broker, pem = secure_broker
    device = MqttDevice()
    device.tls_set(pem, pem)
    device.username_pw_set("me", "right")
    monkeypatch.setenv("DRIFTBAND_MQTT_PASSWORD", "right")
    flags = ["--mqtt", f"mqtts://127.0.0.1:{broker.port}", "--mqtt-ca", pem, "--mqtt-cert", pem]
    flags += ["--mqtt-username", "me", "--mqtt-topic", "a", "--mqtt-publish", "intervals"]
    with device.connect_to(broker), start_server(tmp_path, *flags):
        device.send_payloads("a", 1)
        assert wait_until(lambda: device.get_outputs("intervals/a"))[0]["forecast"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"mqtt_password": "incorrect"}, "Not authorized"), ({"mqtt_ca": None}, "verify failed")],
)
def test_refusing_or_untrusted_broker_fails_startup(secure_broker, overrides, message):
    broker, pem = secure_broker
    options = {"mqtt_ca": pem, "mqtt_cert": pem, "mqtt_username": "me", "mqtt_password": "right"}
    settings = ServeSettings.from_flat(
        mqtt=broker.url, mqtt_topic=["a"], data="temporary", **options | overrides
    )
    with pytest.raises(OSError, match=message):
        asyncio.run(run_until_signal(settings))


def test_unreachable_broker_at_startup_is_retried(tmp_path):
    broker = create_mqtt_broker(tmp_path)
    flags = ["--mqtt", broker.url, "--format", "tasmota", "--mqtt-publish", "intervals"]
    with (
        start_server(tmp_path, *flags, "--zone", "+02:00"),
        broker,
        MqttDevice().connect_to(broker) as device,
    ):
        wait_until(lambda: "Reading tele/+/SENSOR" in (tmp_path / "serve.log").read_text())
        device.send_payloads(
            "tele/k/SENSOR", {"Time": "2025-06-15T17:06:40", "BME280": {"Humidity": 41.5}}
        )
        [interval] = wait_until(lambda: device.get_outputs("intervals"))
    assert (interval["series"], interval["time"][:16]) == ("k/BME280.Humidity", "2025-06-15T15:06")
