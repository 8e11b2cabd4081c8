"""The service on the sample feed, with its latest intervals and its alerts in the terminal."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from typing import Annotated, Any

import orjson
from pydantic import Field
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..runtime.background_task import run_background_task
from ..runtime.service import Service
from ..runtime.transport import BatchResult, Transport
from ..schema.messages import MessageBatch
from ..transports.embedded.transport import TEMPORARY_DATA, EmbeddedSettings
from ..web.server import DASHBOARD_ADDRESS
from .sample_feed import HISTORY_STEPS, generate_sample_feed
from .serve import ServeSettings, run_until_signal

STEP_INTERVAL_S = 0.1
LOG_INTERVAL_S = 10
"""How often the table is printed when the output is not a terminal."""
_STEP_COUNT_KEY = "demo/steps"


class _TemporaryStorageSettings(EmbeddedSettings):
    data: str = Field(TEMPORARY_DATA, description=EmbeddedSettings.model_fields["data"].description)


class DemoSettings(ServeSettings):
    """The settings of `driftband demo`, which by default keeps no state."""

    embedded: _TemporaryStorageSettings  # pyright: ignore[reportIncompatibleVariableOverride]
    seconds: Annotated[float, Field(gt=0)] | None = None
    """Stop after this many seconds."""


async def run_demo(settings: DemoSettings) -> None:
    """Run the service with the sample feed and the terminal display."""
    await run_until_signal(
        settings,
        partial(_run_sample_feed, duration_s=settings.seconds),
        partial(_run_display, alpha=settings.engine.alpha[0]),
    )


@asynccontextmanager
async def _run_sample_feed(service: Service, duration_s: float | None) -> AsyncIterator[None]:
    if duration_s:
        asyncio.get_running_loop().call_later(duration_s, service.stopping.set)
    async with run_background_task(_submit_sample_feed(service.transport)):
        yield


async def _submit_sample_feed(transport: Transport) -> None:
    """Submit `HISTORY_STEPS` steps at once, then one step every `STEP_INTERVAL_S`."""
    while not transport.is_ready:
        await asyncio.sleep(STEP_INTERVAL_S)
    # A broker keeps the state of earlier runs, which would reject their readings as duplicates.
    sent_count = int(transport.shared_store.get(_STEP_COUNT_KEY, 0))
    feed = islice(generate_sample_feed(), sent_count, None)
    while True:
        step_count = 1 if sent_count else HISTORY_STEPS
        records = [record for step in islice(feed, step_count) for record in step]
        keys = [record["series"].encode() for record in records]
        sent_count += step_count
        with suppress(OSError):  # Steps are dropped while the broker is unreachable.
            await transport.put_value(_STEP_COUNT_KEY, b"%d" % sent_count)
            await transport.submit_readings(MessageBatch(keys, list(map(orjson.dumps, records))))
        await asyncio.sleep(STEP_INTERVAL_S)


@asynccontextmanager
async def _run_display(service: Service, alpha: float) -> AsyncIterator[None]:
    """Show each series' latest scored interval at `alpha`, and print alerts above the table."""
    latest_rows: dict[str, dict[str, Any]] = {}
    next_log_time = 0.0
    footer = Text(f"Dashboard: {DASHBOARD_ADDRESS.get()}", "bold")

    def update_display(batch_result: BatchResult) -> None:
        nonlocal next_log_time
        for row in map(orjson.loads, batch_result.outputs["adjustments"].values):
            is_current_interval = "lower" in row and not row.get("late")
            if is_current_interval and row["horizon"] == 1 and row["alpha"] == alpha:
                latest_rows[row["series"]] = row
        for alert in batch_result.results.alerts:
            style = "bold red" if alert["state"] == "firing" else "bold green"
            heading = f"{alert['kind']} {alert['state']}: "
            live.console.print(Text.assemble((heading, style), alert["message"]))
        live.update(Group(_build_table(latest_rows, alpha), footer))
        if latest_rows and not live.console.is_terminal and time.monotonic() > next_log_time:
            live.console.print(live.renderable)
            next_log_time = time.monotonic() + LOG_INTERVAL_S

    with Live(refresh_per_second=10) as live:
        service.listeners.append(update_display)
        yield


def _build_table(latest_rows: dict[str, dict[str, Any]], alpha: float) -> Table:
    table = Table(
        "series",
        title=f"{1 - alpha:.1%} intervals, each issued before its value",
        caption="Water flow: Tecnojest s.r.l., via river. Ctrl-C stops.",
        box=None,
    )
    for heading in ("lower", "value", "upper", "coverage", ""):
        table.add_column(heading, justify="right", min_width=7 if heading else 4)
    for series, row in sorted(latest_rows.items()):
        numbers = ("-" if row[k] is None else f"{row[k]:.2f}" for k in ("lower", "value", "upper"))
        coverage = "-" if row["coverage"] is None else f"{row['coverage']:.1%}"
        table.add_row(
            Text(series), *numbers, coverage, Text("" if row["covered"] else "miss", "red")
        )
    return table
