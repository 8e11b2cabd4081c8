"""The web server that runs beside a service: its socket, routes and health checks."""

import errno
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from aiohttp import web
from pydantic import SecretStr

from ..connectors.ingestion import Ingestor
from ..dashboard.report import STATIC_DIRECTORY
from ..dashboard.views import DashboardViews
from ..engine.settings import EngineSettings
from ..feeds.settings import MappingSettings
from ..runtime.background_task import run_background_task
from ..runtime.service import Service
from .access_control import add_security_headers, create_access_middleware, is_authorized
from .dashboard_api import DashboardApi
from .event_stream import EventStream
from .metrics import MetricsCollector
from .readings_endpoint import MAX_BODY_BYTES, ReadingsEndpoint
from .settings import DEFAULT_PORT, WebSettings

log = logging.getLogger(__name__)

DASHBOARD_ADDRESS: ContextVar[str] = ContextVar("address")
"""The dashboard's URL, for the components that start after the web server."""
SHUTDOWN_TIMEOUT_S = 0.5


@asynccontextmanager
async def run_web_server(
    service: Service,
    settings: WebSettings,
    engine_settings: EngineSettings,
    mapping: MappingSettings,
) -> AsyncIterator[None]:
    """Serve HTTP while the context is open.

    Parameters
    ----------
    service : Service
        The service to report on, and to submit posted readings to.
    settings : WebSettings
        The address and the token.
    engine_settings : EngineSettings
        They determine which bands the dashboard and the metrics show.
    mapping : MappingSettings
        How the body of `POST /readings` is decoded.

    Raises
    ------
    OSError
        If the address cannot be bound.
    """
    transport = service.transport
    views = DashboardViews(transport.engines, engine_settings)
    dashboard_api = DashboardApi(transport, views)
    metrics = MetricsCollector(service, views, engine_settings.alpha)
    service.listeners += [dashboard_api.add_batch, metrics.add_batch]
    ingestor = Ingestor(transport, mapping, max_horizon=engine_settings.horizon)
    public_routes = [*_create_health_routes(service, settings.token), *_create_static_routes()]
    protected_routes = [
        web.get("/metrics", metrics.get_metrics),
        web.get("/api/overview", dashboard_api.get_overview),
        web.get("/api/series", dashboard_api.get_series),
        web.get("/api/events", EventStream(transport).stream_events, allow_head=False),
        web.post("/readings", ReadingsEndpoint(ingestor).post_readings),
    ]
    middleware = create_access_middleware(settings.token, {route.path for route in public_routes})
    app = web.Application(middlewares=[middleware], client_max_size=MAX_BODY_BYTES)
    app.on_response_prepare.append(add_security_headers)
    app.add_routes([*public_routes, *protected_routes])
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_TIMEOUT_S
    )
    with _create_server_socket(settings.host, settings.port) as server_socket:
        await runner.setup()
        async with (
            run_background_task(dashboard_api.rpc.run_query_loop()),
            run_background_task(dashboard_api.rpc.run_reply_loop()),
        ):
            try:
                await web.SockSite(runner, server_socket).start()
                DASHBOARD_ADDRESS.set(_format_url(server_socket))
                log.info("Dashboard: %s", DASHBOARD_ADDRESS.get())
                yield
            finally:
                await runner.cleanup()


def _create_health_routes(service: Service, token: SecretStr | None) -> list[web.RouteDef]:
    async def get_liveness(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def get_readiness(request: web.Request) -> web.Response:
        if failures := service.get_failures():
            # This path needs no token, and a cause may name internal hosts and directories.
            show_causes = is_authorized(request, token)
            lines = [
                f"{component}: {cause}" if show_causes else component
                for component, cause in failures.items()
            ]
            raise web.HTTPServiceUnavailable(text="\n".join(["not ready", *lines, ""]))
        return web.Response(text="ready\n")

    return [web.get("/healthz", get_liveness), web.get("/readyz", get_readiness)]


def _create_static_routes() -> list[web.RouteDef]:
    files = {f"/{path.name}": path for path in STATIC_DIRECTORY.iterdir()}
    files["/"] = files.pop("/index.html")

    async def get_file(request: web.Request) -> web.FileResponse:
        return web.FileResponse(files[request.path])

    return [web.get(url_path, get_file) for url_path in files]


def _create_server_socket(host: str, port: int | None) -> socket.socket:
    """Bind `port`. If it is None, bind `DEFAULT_PORT`, or any free port if that is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _create_server_socket(host, 0)
        raise OSError(
            f"the web server cannot listen (see --host and --port): {error.strerror}"
        ) from error


def _format_url(server_socket: socket.socket) -> str:
    """Return the URL of `server_socket`, with loopback in place of a wildcard address."""
    host, port = server_socket.getsockname()[:2]
    host = str({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host))
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
