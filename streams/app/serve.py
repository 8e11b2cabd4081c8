"""Assembles the service from its settings, and runs it until a signal."""

import asyncio
import gc
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import Self

from pydantic import model_validator

from ..checkpoint.settings import ProcessingSettings
from ..connectors.alertmanager import AlertmanagerSettings, run_alertmanager_notifiers
from ..connectors.cohort_exchange import run_cohort_exchange
from ..connectors.model_watcher import run_model_watcher
from ..connectors.mqtt.subscriber import run_mqtt_connector
from ..connectors.settings import FeedSettings
from ..connectors.stdin import run_stdin_connector
from ..dashboard.views import DashboardViews
from ..engine import Engine
from ..engine.settings import EngineSettings
from ..feeds.settings import MappingSettings
from ..runtime.faust_app import run_faust_app
from ..runtime.partition import DurabilitySettings
from ..runtime.series_limits import MemorySettings, run_series_limiter
from ..runtime.service import Service
from ..runtime.transport import Transport
from ..runtime.warmup import compile_reading_kernels
from ..settings import Settings
from ..transports.embedded.transport import EmbeddedSettings, EmbeddedTransport
from ..transports.kafka.record_batch import build_record_batches
from ..transports.kafka.settings import KafkaSettings
from ..transports.kafka.transport import KafkaTransport
from ..web.server import run_web_server
from ..web.settings import WebSettings

type ServiceComponent = Callable[[Service], AbstractAsyncContextManager[object]]
"""Runs beside the service for as long as its context is open."""


class ServeSettings(Settings):
    """The settings of `driftband serve`. Create them with `from_flat`."""

    engine: EngineSettings
    mapping: MappingSettings
    durability: DurabilitySettings
    memory: MemorySettings
    embedded: EmbeddedSettings
    kafka: KafkaSettings
    feed: FeedSettings
    web: WebSettings
    alertmanager: AlertmanagerSettings

    @property
    def processing(self) -> ProcessingSettings:
        """The settings that a checkpoint stores."""
        return ProcessingSettings(engine=self.engine, mapping=self.mapping, topic=self.kafka.topic)

    @model_validator(mode="after")
    def _reject_writes_to_input_topic(self) -> Self:
        if self.kafka.topic and (self.feed.stdin or (self.feed.mqtt and self.feed.mqtt_topic)):
            raise ValueError("--topic is only read, so --stdin and --mqtt-topic cannot feed it")
        return self


def create_transport(settings: ServeSettings) -> Transport:
    """Create the Kafka transport if `settings` name a broker, and otherwise the embedded one."""
    if settings.kafka.broker:
        return KafkaTransport(settings.kafka, settings.processing, settings.durability)
    return EmbeddedTransport(settings.embedded, settings.processing, settings.durability)


async def run_until_signal(settings: ServeSettings, *extra_components: ServiceComponent) -> None:
    """Run the service until SIGINT, SIGTERM or the end of its input.

    Parameters
    ----------
    settings : ServeSettings
        They select the transport and the built-in components.
    *extra_components : ServiceComponent
        Started after the built-in components, and stopped before them.
    """
    _compile_kernels(settings.engine)
    service = Service(create_transport(settings))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, service.stopping.set)
    async with service.transport, AsyncExitStack() as stack:
        for component in _create_components(service, settings):
            await stack.enter_async_context(component)
        for create_component in extra_components:
            await stack.enter_async_context(create_component(service))
        gc.freeze()
        await run_faust_app(service)


def _create_components(
    service: Service, settings: ServeSettings
) -> list[AbstractAsyncContextManager[object]]:
    """Return the built-in components, not yet started, in start order."""
    prefix = settings.kafka.prefix
    state_location = settings.kafka.broker or str(Path(settings.embedded.data).resolve())
    return [
        run_series_limiter(service, settings.memory, settings.engine),
        run_web_server(service, settings.web, settings.engine, settings.mapping),
        run_mqtt_connector(service, settings.feed, settings.mapping, prefix, state_location),
        run_stdin_connector(service, settings.feed, settings.mapping),
        run_alertmanager_notifiers(service, settings.alertmanager, prefix),
        run_model_watcher(service, settings.engine),
        run_cohort_exchange(service),
    ]


def _compile_kernels(settings: EngineSettings) -> None:
    """Compile every kernel before the worker listens on a port or joins a consumer group."""
    engine = Engine(settings)
    views = DashboardViews({0: engine}, settings)
    for results in compile_reading_kernels(engine):
        views.add_results(0, results)
    next(build_record_batches([None], [b""], transactional=False))
