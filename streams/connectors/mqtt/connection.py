"""One connection to the MQTT broker. Paho's thread keeps it open and reconnects."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from ...runtime.background_task import run_background_task
from ...tls import create_tls_context
from ..ingestion import ReceivedMessage
from ..settings import FeedSettings
from .paho_internals import PahoClient

log = logging.getLogger(__name__)

SESSION_EXPIRY_S = 7 * 86_400
MAX_PACKET_BYTES = 16 * 2**20
KEEPALIVE_S = 30
"""A broker that stops answering is detected within twice this."""

_RECEIVE_MAXIMUM = 65_535
_CONNECT_TIMEOUT_S = 10
_UNREACHABLE = "the MQTT broker is unreachable"


class MqttConnection:
    """Connects, and keeps the cause of any outage in `failures[component]`.

    Parameters
    ----------
    settings : FeedSettings
        The broker's address, credentials and protocol version.
    client_id : str
        Empty to have one assigned.
    is_persistent : bool
        Whether the broker keeps the session between connections.
    failures : dict of str to str
        The transport's failures. It is changed only in the event loop.
    component : str
        This connection's key in `failures`.
    """

    def __init__(
        self,
        settings: FeedSettings,
        client_id: str,
        is_persistent: bool,
        failures: dict[str, str],
        component: str,
    ) -> None:
        self.disconnect_count = 0
        self._settings = settings
        self._is_persistent = is_persistent
        self._failures = failures
        self._component = component
        self._is_v5 = settings.mqtt_version == 5
        self._is_rejected = False
        self._loop = asyncio.get_running_loop()
        self._startup_error: Future[str | None] = Future()
        self._thread_errors: asyncio.Queue[Exception] = asyncio.Queue()
        self.client = client = PahoClient(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if self._is_v5 else not is_persistent,
            protocol=MQTTv5 if self._is_v5 else MQTTv311,
        )
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_connect_fail = lambda *_: self._set_failure(_UNREACHABLE)
        client.on_delivery = self._on_delivery
        client.on_thread_error = lambda error: self._loop.call_soon_threadsafe(
            self._thread_errors.put_nowait, error
        )
        client.reconnect_delay_set(1, 8)
        if settings.mqtt_username:
            password = settings.mqtt_password
            client.username_pw_set(
                settings.mqtt_username, password.get_secret_value() if password else None
            )

    @asynccontextmanager
    async def keep_connected(self) -> AsyncIterator[None]:
        """Stay connected for an `async with` block, retrying while the broker is unreachable.

        Raises `OSError` if the broker refuses the first attempt or is not trusted.
        """
        async with run_background_task(self._raise_thread_error()):
            try:
                await self._open_connection()
                yield
            finally:
                self._prepare_close()
                self.client.on_disconnect = None
                self.client.disconnect()
                await asyncio.to_thread(self.client.loop_stop)

    def _start_session(self, session_present: bool, properties: Properties) -> None:
        """Handle the fields of a successful CONNACK, in Paho's thread."""
        raise NotImplementedError

    def _on_delivery(self, messages: list[ReceivedMessage]) -> None:
        """Handle received `messages`, in Paho's thread."""

    def _prepare_close(self) -> None:
        """Unblock Paho's thread, which is about to be joined."""

    async def _raise_thread_error(self) -> None:
        raise await self._thread_errors.get()

    async def _open_connection(self) -> None:
        settings = self._settings
        url = urlsplit(settings.mqtt or "")
        uses_tls = url.scheme == "mqtts" or settings.mqtt_ca or settings.mqtt_cert
        host = url.hostname or ""
        port = url.port or (8883 if uses_tls else 1883)
        if uses_tls:
            paths = settings.mqtt_ca, settings.mqtt_cert, settings.mqtt_key
            self.client.tls_set_context(create_tls_context("--mqtt", *paths))
        options = {}
        self._failures[self._component] = "connecting to the MQTT broker"
        if self._is_v5:
            properties = Properties(PacketTypes.CONNECT)
            properties.SessionExpiryInterval = SESSION_EXPIRY_S if self._is_persistent else 0
            properties.ReceiveMaximum = _RECEIVE_MAXIMUM
            properties.MaximumPacketSize = MAX_PACKET_BYTES
            options = {"clean_start": not self._is_persistent, "properties": properties}
        try:
            self.client.connect_async(host, port, KEEPALIVE_S, **options)
            await asyncio.to_thread(self.client.reconnect)
        except (ssl.SSLError, ConnectionResetError) as error:
            raise OSError(f"TLS with {settings.mqtt} failed: {error}") from None
        except OSError as error:
            log.warning("Cannot reach %s (%s); trying until it answers.", settings.mqtt, error)
            self._set_failure(_UNREACHABLE)
            self.client.connect_async(host, port, KEEPALIVE_S, **options)
        self.client.loop_start()
        try:
            error_message = await asyncio.to_thread(self._startup_error.result, _CONNECT_TIMEOUT_S)
        except TimeoutError:
            error_message = f"{settings.mqtt} does not answer as an MQTT broker"
        if error_message:
            raise OSError(error_message)

    def _on_connect(
        self, client: Client, _: Any, flags: Any, code: ReasonCode, properties: Any
    ) -> None:
        self._is_rejected = code.is_failure
        if code.is_failure:
            hint = "; try --mqtt-version 3" if code == "Unsupported protocol version" else ""
            self._report_rejection(f"the connection: {code}{hint}")
        else:
            self._start_session(flags.session_present, properties)

    def _on_disconnect(
        self, client: Client, _: Any, flags: Any, code: ReasonCode, *__: Any
    ) -> None:
        self.disconnect_count += 1
        if not self._is_rejected:  # Otherwise the rejection remains the cause.
            hint = "check TLS, --mqtt-version, and that no other worker has this --mqtt-client-id"
            log.warning("Lost %s (%s). If it is up, %s.", self._settings.mqtt, code, hint)
            self._set_failure("the connection to the MQTT broker was lost")

    def _report_rejection(self, subject: str) -> None:
        """Fail the startup, or later record a failure until the broker accepts `subject`."""
        if self._startup_error.done():
            log.warning("%s refused %s.", self._settings.mqtt, subject)
        else:
            self._startup_error.set_result(f"{self._settings.mqtt} refused {subject}")
        self._set_failure(f"the MQTT broker refused {subject}")

    def _set_failure(self, cause: str | None) -> None:
        """Record `cause`, or clear it if None, from any thread. Either completes the startup."""
        if cause:
            self._loop.call_soon_threadsafe(self._failures.update, {self._component: cause})
        else:
            self._loop.call_soon_threadsafe(self._failures.pop, self._component, None)
        if not self._startup_error.done():
            self._startup_error.set_result(None)
