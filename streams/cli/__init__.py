"""The `driftband` command. Each subcommand is the `command` of a module, imported on demand."""

import gc
import importlib
import logging
from collections import Counter
from typing import Any

import click

COMMANDS = ("serve", "replay", "compare", "train", "demo")

log = logging.getLogger("driftband")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f".{cmd_name}", __name__).command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _reject_repeated_options(click.Context(command, ctx, name), arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand, and report a `ValueError` or `OSError` as one line.

        The library and its dependencies raise plain `ValueError` for invalid input, so it cannot
        be told from a bug by its type. `--debug` shows the traceback.
        """
        # Imports and batches make many objects and few cycles, so collect garbage less often.
        gc.set_threshold(200_000, 20, 100)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click exits without a message.
        except (ValueError, OSError) as error:
            log.debug("The command failed:", exc_info=True)
            message = " ".join([str(error), *getattr(error, "__notes__", ())])
            raise click.ClickException(message) from error


def _reject_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Raise `UsageError` if `arguments` repeat a single-valued option; Click keeps the last."""
    command = context.command
    _, remaining, parameters = command.make_parser(context).parse_args(list(arguments))
    for parameter, count in Counter(parameters).items():
        if count > 1 and not parameter.multiple:
            flags = "/".join(parameter.opts + parameter.secondary_opts)
            raise click.UsageError(f"{flags} may be given only once, not {count} times", context)
    if isinstance(command, click.Group) and remaining:
        name, *subcommand_arguments = remaining
        if subcommand := command.get_command(context, name):
            _reject_repeated_options(click.Context(subcommand, context, name), subcommand_arguments)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="driftband")
@click.option(
    "--debug",
    is_flag=True,
    envvar="DRIFTBAND_DEBUG",
    help="Log debug messages, and the traceback of an error.",
)
def main(debug: bool) -> None:
    """Calibrated prediction intervals and coverage-drift alerts for streams of readings."""
    from ...conformal.jit import log_first_compilation

    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    log_first_compilation(log)
