"""Runs the `driftband` command."""

from . import main

main(prog_name="driftband")
