"""Delivery to a real Alertmanager, on loopback."""

import asyncio
import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import aiohttp
import numpy as np
import pytest
from service_support import encode_records
from support import build_readings, require_dependency, wait_until
from web_support import XSS_PAYLOAD, WebClient, start_web_worker

from driftband.streams.app.serve import ServeSettings, create_transport
from driftband.streams.connectors import alertmanager
from driftband.streams.runtime.outputs import MemoryOutputReader
from driftband.streams.runtime.service import Service
from driftband.streams.schema.messages import MessageBatch
from driftband.streams.transports.embedded.transport import TEMPORARY_DATA

pytestmark = pytest.mark.servers

EXECUTABLE = shutil.which("alertmanager") or shutil.which("prometheus-alertmanager")
SPREAD = np.repeat([1, 6, 1], [1300, 60, 500])
FAULT_INDEX = 1360
"""By this reading the alert is firing."""


def generate_faulty_readings(name, seed=0):
    return build_readings(
        (np.random.default_rng(seed).normal(size=len(SPREAD)) * SPREAD).cumsum(), name
    )


class Receiver:
    """A port that takes connections and never answers, except while Alertmanager is on it."""

    def __init__(self, directory):
        self.directory = directory
        self.unresponsive_socket = socket.create_server(("127.0.0.1", 0))
        self.client = WebClient(f"http://127.0.0.1:{self.unresponsive_socket.getsockname()[1]}")
        (directory / "am.yml").write_text("route: {receiver: none}\nreceivers: [{name: none}]")

    @contextmanager
    def run_alertmanager(self):
        self.unresponsive_socket.close()
        address = f"--web.listen-address=127.0.0.1:{self.client.port}"
        flags = ["--config.file=am.yml", "--storage.path=am", "--cluster.listen-address=", address]
        with subprocess.Popen([EXECUTABLE, *flags], cwd=self.directory) as process:
            try:
                wait_until(lambda: self.get_firing() is not None)
                yield
            finally:
                process.kill()

    def get_firing(self):
        with suppress(OSError):
            alerts = self.client.get("/api/v2/alerts")
            return {
                alert["labels"].get("series", alert["labels"]["cohort"]): alert for alert in alerts
            }


@pytest.fixture
def receiver(tmp_path):
    require_dependency(EXECUTABLE, "needs Prometheus' alertmanager on PATH")
    receiver = Receiver(tmp_path)
    with receiver.unresponsive_socket:
        yield receiver


def test_outage_blocks_no_input_and_firing_alerts_are_resent(receiver, monkeypatch):
    for name, seconds in {
        "SEND_INTERVAL_S": 0.05,
        "RESEND_INTERVAL_S": 0.5,
        "TIMEOUT_S": 600,
    }.items():
        monkeypatch.setattr(alertmanager, name, seconds)
    settings = ServeSettings.from_flat(alertmanager=(receiver.client.address,), data=TEMPORARY_DATA)
    service, scored = Service(create_transport(settings)), []
    service.listeners.append(lambda result: scored.extend(result.results.scored["series"]))

    def run_scenario(loop):
        def submit_records(records):
            batch = MessageBatch(
                [None] * len(records), [json.dumps(alert).encode() for alert in records]
            )
            expected = len(scored) + len(records)
            asyncio.run_coroutine_threadsafe(service.transport.submit_readings(batch), loop)
            wait_until(lambda: len(scored) == expected)

        submit_records(generate_faulty_readings(XSS_PAYLOAD)[:FAULT_INDEX])
        receiver.unresponsive_socket.settimeout(60)
        with receiver.unresponsive_socket.accept()[0]:  # The request now hangs.
            submit_records(generate_faulty_readings("other", 1)[:FAULT_INDEX])
        for _ in range(2):  # Alertmanager keeps no alerts through a restart.
            with receiver.run_alertmanager():
                wait_until(lambda: receiver.get_firing().keys() == {XSS_PAYLOAD, "other"})
        with receiver.run_alertmanager():
            alert = wait_until(lambda: receiver.get_firing().get(XSS_PAYLOAD))
            assert alert["labels"]["alertname"] == "ErrorShift"
            assert f"errors of {XSS_PAYLOAD} have grown" in alert["annotations"]["summary"]
            wait_until(lambda: receiver.get_firing()[XSS_PAYLOAD]["endsAt"] > alert["endsAt"])
            assert receiver.get_firing()[XSS_PAYLOAD]["startsAt"] == alert["startsAt"]
            submit_records(generate_faulty_readings(XSS_PAYLOAD)[FAULT_INDEX:])
            wait_until(lambda: receiver.get_firing().keys() == {"other"})

    async def run_service():
        async with (
            service.transport,
            alertmanager.run_alertmanager_notifiers(
                service, settings.alertmanager, settings.kafka.prefix
            ),
        ):
            service_task = asyncio.create_task(service.run())
            try:
                await asyncio.to_thread(run_scenario, asyncio.get_running_loop())
            finally:
                service.stopping.set()
                await service_task

    asyncio.run(run_service())


@pytest.mark.parametrize("skew_s", [5, 45])
def test_resolution_is_immediate_despite_clock_skew(receiver, monkeypatch, skew_s):
    class SkewedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(seconds=skew_s)

    monkeypatch.setattr(alertmanager, "datetime", SkewedDatetime)
    settings = ServeSettings.from_flat(alertmanager=(receiver.client.address,))
    notifier = alertmanager.AlertmanagerNotifier(
        None, MemoryOutputReader([]), settings.alertmanager.alertmanager[0], "plant"
    )
    alert = {"kind": "error_shift", "series": "pump", "member_of": "fleet", "message": "text"}

    async def send_alert(state):
        async with aiohttp.ClientSession() as session:
            await notifier._post_alerts(session, [alert | {"state": state}])

    with receiver.run_alertmanager():
        for _ in range(2):
            asyncio.run(send_alert("firing"))
            assert receiver.get_firing().keys() == {"pump"}
            asyncio.run(send_alert("resolved"))
            assert receiver.get_firing() == {}


def test_firing_alert_survives_worker_restart_and_resolves(receiver, kafka, prefix, tmp_path):
    flags = ("--broker", kafka.address, "--prefix", prefix, "--partitions", 2, "--port", 0)
    with start_web_worker(tmp_path / "first", *flags) as client:
        client.post(generate_faulty_readings("pump")[:FAULT_INDEX])
        wait_until(lambda: client.get("/api/overview")["firing"])
    flags += ("--alertmanager", receiver.client.address)
    with receiver.run_alertmanager(), start_web_worker(tmp_path / "second", *flags) as client:
        alert = wait_until(lambda: receiver.get_firing().get("pump"))
        assert alert["labels"]["service"] == prefix
        client.post(generate_faulty_readings("pump")[FAULT_INDEX:])
        wait_until(lambda: receiver.get_firing() == {})
        assert client.get("/api/overview")["fired"] == 0


@contextmanager
def run_webhook():
    """Yield the URL of a webhook receiver, and the list of alerts that it is notified of."""
    alerts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            alerts.extend(json.loads(body)["alerts"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", alerts
        finally:
            server.shutdown()


@pytest.mark.parametrize("is_restarted", [False, True])
def test_alert_that_resolves_during_an_outage_is_notified(
    receiver, tmp_path, monkeypatch, is_restarted
):
    monkeypatch.setattr(alertmanager, "SEND_INTERVAL_S", 0.05)
    receiver.unresponsive_socket.close()
    settings = ServeSettings.from_flat(
        alertmanager=(receiver.client.address,), data=str(tmp_path / "data")
    )

    async def run_service(records, before_stopping=lambda: None):
        service = Service(create_transport(settings))
        notifiers = alertmanager.run_alertmanager_notifiers(service, settings.alertmanager, "plant")
        async with service.transport, notifiers:
            await service.transport.submit_readings(encode_records(records))
            service.input_ended = True
            await service.run()
            await asyncio.to_thread(before_stopping)

    def start_alertmanager_and_wait():
        with receiver.run_alertmanager():
            wait_until(lambda: notified_alerts, timeout_s=30)

    with run_webhook() as (url, notified_alerts):
        receivers = [{"name": "hook", "webhook_configs": [{"url": url}]}]
        config = {"route": {"receiver": "hook", "group_wait": "1s"}, "receivers": receivers}
        (tmp_path / "am.yml").write_text(json.dumps(config))
        records = generate_faulty_readings("pump")
        if is_restarted:
            asyncio.run(run_service(records))
        asyncio.run(run_service([] if is_restarted else records, start_alertmanager_and_wait))
    by_kind = {alert["labels"]["kind"]: alert for alert in notified_alerts}
    assert by_kind["error_shift"]["labels"]["series"] == "pump"
    assert by_kind["error_shift"]["labels"]["delayed"] == "true"
    annotations = by_kind["error_shift"]["annotations"]
    assert annotations["since"] < annotations["resolved_at"]
    with receiver.run_alertmanager():  # A delivered alert is not sent again.
        asyncio.run(run_service([]))
        assert receiver.get_firing() == {}
