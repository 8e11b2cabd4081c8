"""Sends alerts to Alertmanager from a background task, so that it never delays processing.

Transitions come from the committed output. Firing alerts are also sent again from engine state, at
intervals and after any failure. Each request grants a lease, so an alert that is not renewed ends.

Alertmanager notifies nobody of an alert that is already resolved when it first arrives. So one that
fired and resolved during an outage is also sent as a separate firing alert, labeled `delayed`.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import batched
from typing import Any

import aiohttp
import orjson
from pydantic import HttpUrl

from ..runtime.background_task import run_background_task
from ..runtime.outputs import OutputReader
from ..runtime.service import Service
from ..runtime.transport import Transport
from ..schema.alerts import Alert
from ..settings import Settings

log = logging.getLogger(__name__)

SEND_INTERVAL_S = 1.0
RESEND_INTERVAL_S = 20.0
LEASE_S = 300.0
TIMEOUT_S = 10.0
MAX_CLOCK_SKEW_S = 60.0
"""How far this host's clock may be from Alertmanager's. A resolution is backdated by it, because
Alertmanager treats an alert as firing until its own clock passes `endsAt`."""
DELAYED_ALERT_DURATION_S = 300.0 + MAX_CLOCK_SKEW_S
"""Derived: longer than Alertmanager's default `group_interval`, so that it notifies."""
MAX_REQUEST_ALERTS = 500
MAX_UNSENT_ALERTS = 100_000
"""No more output is read while this many alerts are waiting to be sent."""

_API_PATH = "/api/v2/alerts"
_STORE_KEY_PREFIX = "alerts/"
_ANNOTATION_FIELDS = (
    "since",
    "measure",
    "observed",
    "expected",
    "readings",
    "affected",
    "members",
    "resolved_at",
)

type AlertKey = tuple[str, str | None, str]
"""An alert's kind, series and cohort."""


class AlertmanagerSettings(Settings):
    """Where alerts are sent."""

    alertmanager: tuple[HttpUrl, ...] = ()
    """Send alerts to this Alertmanager, such as http://127.0.0.1:9093. Repeat it for replicas."""


@asynccontextmanager
async def run_alertmanager_notifiers(
    service: Service, settings: AlertmanagerSettings, prefix: str
) -> AsyncIterator[None]:
    """Notify each `--alertmanager` during an `async with` block. `prefix` labels the service."""
    async with AsyncExitStack() as stack:
        for url in dict.fromkeys(settings.alertmanager):
            consumer_name = f"alertmanager {url.host}:{url.port}{url.path}"
            reader = await service.open_output_reader(consumer_name, ["alerts"])
            notifier = AlertmanagerNotifier(service.transport, reader, url, prefix)
            service.restore_callbacks.append(notifier.on_partition_restored)
            await stack.enter_async_context(
                run_background_task(notifier.run(), notifier.stopping.set)
            )
        if settings.alertmanager:
            await stack.enter_async_context(
                run_background_task(_share_cohort_alerts(service.transport))
            )
        yield


class AlertmanagerNotifier:
    """Keeps one Alertmanager up to date.

    Parameters
    ----------
    transport : Transport
        Its engines hold the firing alerts.
    reader : OutputReader
        The source of alert transitions. They are acknowledged once Alertmanager has them.
    url : HttpUrl
        Alertmanager's address, with or without the API path.
    service_name : str
        The value of the `service` label.
    """

    def __init__(
        self, transport: Transport, reader: OutputReader, url: HttpUrl, service_name: str
    ) -> None:
        self.stopping = asyncio.Event()
        """Set it to make `run` return after one more attempt to send."""
        self._transport = transport
        self._reader = reader
        self._service_name = service_name
        self._url = str(url).rstrip("/").removesuffix(_API_PATH) + _API_PATH
        self._description = f"Alertmanager at {url.host}:{url.port}"  # Without any password.
        self._read_offset = reader.acknowledged_offset
        self._unsent_alerts: dict[AlertKey, Alert] = {}
        """The latest transition of each alert."""
        self._missed_alerts: dict[AlertKey, Alert] = {}
        """Firing alerts that resolved before they were sent, each with `resolved_at`."""
        self._next_resend_time = 0.0
        self._is_failing = False

    def on_partition_restored(self, *_: object) -> None:
        """Send all firing alerts with the next request."""
        self._next_resend_time = 0.0

    async def run(self) -> None:
        """Send transitions every `SEND_INTERVAL_S`, until `stopping` is set."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session:
            await self._read_alerts()
            has_backlog = bool(self._unsent_alerts)
            is_last_attempt = False
            while not is_last_attempt:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.stopping.wait(), SEND_INTERVAL_S)
                is_last_attempt = self.stopping.is_set()
                await self._read_alerts()
                await self._send_due_alerts(session, include_missed=has_backlog)
                has_backlog = self._is_failing

    async def _read_alerts(self) -> None:
        reader, unsent = self._reader, self._unsent_alerts
        while len(unsent) < MAX_UNSENT_ALERTS and (chunks := await reader.read_chunks()):
            for chunk in chunks:
                for alert in map(orjson.loads, chunk.messages.values):
                    key = _get_alert_key(alert)
                    previous = unsent.get(key)
                    if previous and (previous["state"], alert["state"]) == ("firing", "resolved"):
                        self._missed_alerts[key] = previous | {"resolved_at": alert["time"]}
                    unsent[key] = alert
                self._read_offset = chunk.next_offsets[-1]
        if dropped_count := reader.dropped_count:
            reader.dropped_count -= dropped_count
            log.warning("%s is behind; dropped %d old alerts.", self._description, dropped_count)

    async def _send_due_alerts(self, session: aiohttp.ClientSession, include_missed: bool) -> None:
        """Make one attempt to send what is due. `include_missed` adds the `delayed` alerts."""
        due_alerts = dict(self._unsent_alerts)
        if time.monotonic() >= self._next_resend_time:
            self._next_resend_time = time.monotonic() + RESEND_INTERVAL_S
            for engine in self._transport.engines.values():
                due_alerts |= {_get_alert_key(alert): alert for alert in engine.get_firing_alerts()}
        # Partitions share a cohort's alert, which is resolved only when all have resolved it.
        withheld_alerts = {
            key: due_alerts.pop(key)
            for key in _get_firing_cohort_keys(self._transport) & due_alerts.keys()
            if due_alerts[key]["state"] == "resolved"
        }
        missed_alerts = self._missed_alerts.values() if include_missed else ()
        try:
            await self._post_alerts(session, [*missed_alerts, *due_alerts.values()])
        except (aiohttp.ClientError, OSError) as error:
            if not self._is_failing:
                cause = str(error) or "the request timed out"
                log.warning("%s is not taking alerts; trying again: %s", self._description, cause)
            self._is_failing = True
            self._next_resend_time = 0.0
            return
        if self._is_failing:
            log.info("%s is taking alerts again.", self._description)
        self._is_failing = False
        self._unsent_alerts = withheld_alerts
        self._missed_alerts = {}
        self._reader.acknowledged_offset = self._read_offset

    async def _post_alerts(self, session: aiohttp.ClientSession, alerts: Iterable[Alert]) -> None:
        for request_alerts in batched(alerts, MAX_REQUEST_ALERTS, strict=False):
            body = orjson.dumps(list(map(self._format_alert, request_alerts)))
            headers = {"Content-Type": "application/json"}
            request = session.post(self._url, data=body, headers=headers, allow_redirects=False)
            async with request as response:
                if response.status >= 300:
                    raise OSError(f"the response was {response.status} {response.reason}")

    def _format_alert(self, alert: Alert) -> dict[str, Any]:
        """Use wall-clock times, because by its event time a replayed alert has already ended."""
        kind, series, cohort = _get_alert_key(alert)
        labels = {
            "alertname": kind.title().replace("_", ""),
            "kind": kind,
            "service": self._service_name,
            "severity": "info" if kind == "coverage_high" else "warning",
            "cohort": cohort,
        }
        if series:
            labels["series"] = series
        summary = alert["message"]
        start_time = datetime.now(UTC)
        if "resolved_at" in alert:
            labels["delayed"] = "true"
            summary = f"Resolved at {alert['resolved_at']}, before it could be sent: {summary}"
            end_time = start_time + timedelta(seconds=DELAYED_ALERT_DURATION_S)
        elif alert["state"] == "firing":
            end_time = start_time + timedelta(seconds=LEASE_S)
        else:
            start_time = end_time = start_time - timedelta(seconds=MAX_CLOCK_SKEW_S)
        evidence = {name: str(alert[name]) for name in _ANNOTATION_FIELDS if name in alert}
        return {
            "labels": labels,
            "annotations": {"summary": summary} | evidence,
            "startsAt": start_time,
            "endsAt": end_time,
        }


def _get_alert_key(alert: Alert) -> AlertKey:
    return alert["kind"], alert.get("series"), alert.get("cohort") or alert["member_of"]


def _encode_local_cohort_keys(transport: Transport) -> dict[str, bytes]:
    """Return the shared-store entry of each local partition: its firing cohort alerts' keys."""
    return {
        f"{_STORE_KEY_PREFIX}{partition}": orjson.dumps(
            list(map(_get_alert_key, engine.monitor.groups.get_cohort_alerts()))
        )
        for partition, engine in transport.engines.items()
    }


def _get_firing_cohort_keys(transport: Transport) -> set[AlertKey]:
    """Return the keys of the cohort alerts that are firing in any partition of any worker."""
    store = transport.shared_store | _encode_local_cohort_keys(transport)
    values = (value for key, value in store.items() if key.startswith(_STORE_KEY_PREFIX))
    return {tuple(alert_key) for value in values for alert_key in orjson.loads(value)}


async def _share_cohort_alerts(transport: Transport) -> None:
    while True:
        await asyncio.sleep(SEND_INTERVAL_S)
        with suppress(OSError):  # The next iteration tries again.
            for key, value in _encode_local_cohort_keys(transport).items():
                if transport.shared_store.get(key, b"[]") != value:
                    await transport.put_value(key, value)
