"""The `driftband train` command."""

import click

from . import train_hopcpt, train_pdtrans


@click.group("train", commands=[train_hopcpt.command, train_pdtrans.command])
def command() -> None:
    """Train a model on a file of readings."""
