"""The `driftband serve` command."""

import asyncio

import click

from ..app.serve import ServeSettings, run_until_signal
from .options import add_settings_options


@click.command("serve")
@add_settings_options(ServeSettings)
def command(settings: ServeSettings) -> None:
    """Run the service, on Kafka or embedded."""
    asyncio.run(run_until_signal(settings))
