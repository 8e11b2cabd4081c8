"""The `driftband demo` command."""

import asyncio

import click

from ..app.demo import DemoSettings, run_demo
from .options import add_settings_options


@click.command("demo")
@add_settings_options(DemoSettings)
def command(settings: DemoSettings) -> None:
    """Run the service on a sample feed, with a fault that raises an alert."""
    asyncio.run(run_demo(settings))
