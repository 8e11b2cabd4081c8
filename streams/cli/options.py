"""Generates flags, `DRIFTBAND_*` variables and `--config` keys from a settings model."""

import difflib
import functools
import importlib
import re
import tomllib
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ..settings import Settings
from . import COMMANDS

_Command = Callable[..., None]
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.*")
"""What Kubernetes and Docker put in `NAME_PORT` for each service called `NAME`."""
_MIN_QUOTED_LENGTH = 4
"""A shorter value would occur in unrelated error messages."""


class _Input(NamedTuple):
    """A setting's value before validation."""

    value: Any
    source: str
    """The flag, variable or file key that held it."""


class _SettingOption(click.Option):
    """An option that a `DRIFTBAND_*` variable can also set."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """Return the variable's value, unless a container runtime set it as a service link."""
        value = super().resolve_envvar_value(ctx)
        is_service_link = str(self.envvar).endswith("_PORT") and _SERVICE_LINK.match(value or "")
        return None if is_service_link else value

    def get_error_hint(self, ctx: click.Context) -> str:
        """Name the variable if the value came from it, and otherwise the flag."""
        if ctx.get_parameter_source(self.name or "") is ParameterSource.ENVIRONMENT:
            return str(self.envvar)
        return self.opts[0]


def get_command_models() -> dict[str, type[Settings]]:
    """Import every command, and return its settings model by its name, such as `train hopcpt`."""
    commands = [
        (name, importlib.import_module(f".{name}", __package__).command) for name in COMMANDS
    ]
    models = {}
    for name, command in commands:
        if isinstance(command, click.Group):
            commands += [(f"{name} {key}", value) for key, value in command.commands.items()]
        else:
            models[name] = typing.get_type_hints(command.callback)["settings"]
    return models


def add_settings_options(model: type[Settings]) -> Callable[[_Command], _Command]:
    """Return a decorator that adds `--config` and an option for each flat field of `model`.

    The decorated command receives a validated `model` as its `settings` argument. A flag
    overrides a variable, which overrides the configuration file.
    """

    def add_options(command: _Command) -> _Command:
        @functools.wraps(command)
        def run_command(config: Path | None, **arguments: Any) -> None:
            context = click.get_current_context()
            options = {option.name: option for option in context.command.params}
            inputs = _read_config(config, model) if config else {}
            for name in model.get_flat_fields():
                if (value := arguments.pop(name)) not in (None, ()):
                    inputs[name] = _Input(value, options[name].get_error_hint(context))
            try:
                settings = model.from_flat(**{name: inputs[name].value for name in inputs})
            except ValidationError as error:
                raise click.UsageError(_format_errors(error.errors(), model, inputs)) from None
            try:
                command(settings=settings, **arguments)
            except (ValueError, OSError) as error:
                for source_description in _describe_sources(str(error), inputs):
                    error.add_note(source_description)
                raise

        result = click.option(
            "--config",
            cls=_SettingOption,
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            envvar="DRIFTBAND_CONFIG",
            help="A TOML file whose keys are these options' names.",
        )(run_command)
        for name, field in reversed(model.get_flat_fields().items()):
            result = _create_option(name, field)(result)
        return result

    return add_options


def _create_option(name: str, field: FieldInfo) -> Callable[[_Command], _Command]:
    flag = format_flag(name)
    default = format_default(field)
    return click.option(
        f"{flag}/--no-{flag[2:]}" if field.annotation is bool else flag,
        name,
        cls=_SettingOption,
        default=None,
        multiple=is_repeatable(field),
        envvar=f"DRIFTBAND_{name.upper()}",
        metavar=name.rpartition("_")[2].upper(),
        help=f"{field.description}  [default: {default}]" if default else field.description,
    )


def format_default(field: FieldInfo) -> str:
    """Return the default of `field` as it is shown to users, or "" if it is unset or off."""
    if field.is_required() or field.default in (None, ()) or field.default is False:
        return ""
    return " ".join(map(str, field.default)) if is_repeatable(field) else str(field.default)


def format_flag(name: str) -> str:
    """Return the flag of the setting `name`."""
    return f"--{name.replace('_', '-')}"


def is_repeatable(field: FieldInfo) -> bool:
    """Return whether the setting takes several values."""
    return typing.get_origin(field.annotation) is tuple


def _read_config(path: Path, model: type[Settings]) -> dict[str, _Input]:
    """Return the entries of `model`. Commands share a file, so their keys are ignored."""
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise click.UsageError(f"{path}: {error}") from None
    inputs: dict[str, _Input] = {}
    for key, value in entries.items():
        name = key.replace("-", "_")
        if name in inputs:
            raise click.UsageError(f"{inputs[name].source} is given again as {key}")
        if field := model.get_flat_fields().get(name):
            is_scalar = is_repeatable(field) and not isinstance(value, list)
            inputs[name] = _Input([value] if is_scalar else value, f"{key} in {path}")
        elif name not in (known_names := _get_all_setting_names()):
            matches = difflib.get_close_matches(name, known_names, n=1)
            hint = f"; try {matches[0]}" if matches else ""
            raise click.UsageError(f"{path}: there is no setting called {key}{hint}")
    return inputs


def _get_all_setting_names() -> set[str]:
    return {name for model in get_command_models().values() for name in model.get_flat_fields()}


def _format_errors(
    errors: list[ErrorDetails], model: type[Settings], inputs: dict[str, _Input]
) -> str:
    """Describe every invalid value and its source, or else the first invalid combination."""
    value_errors: list[str] = []
    combination_errors: list[str] = []
    for details in errors:
        message = details["msg"].removeprefix("Value error, ")
        if name := _get_flat_name(model, details["loc"]):
            source = inputs[name].source if name in inputs else format_flag(name)
            value_errors.append(f"{source}: {message}")
        else:
            combination_errors.append(" ".join([message, *_describe_sources(message, inputs)]))
    return "; ".join(dict.fromkeys(value_errors)) or combination_errors[0]


def _get_flat_name(model: type[Settings], location: tuple[int | str, ...]) -> str | None:
    """Return the setting at a Pydantic error `location`, or None if that is a whole model."""
    for name in map(str, location):
        if name not in model.get_sections():
            return name
        model = model.get_sections()[name]
    return None


def _describe_sources(message: str, inputs: dict[str, _Input]) -> list[str]:
    """Return a note for each setting that `message` names or quotes and that no flag set."""
    return [
        f"({format_flag(name)} was set by {source})"
        for name, (value, source) in inputs.items()
        if source != format_flag(name) and _mentions_setting(message, name, str(value))
    ]


def _mentions_setting(message: str, name: str, value: str) -> bool:
    is_named = re.search(rf"\b{name.replace('_', '[-_]')}\b", message) is not None
    return is_named or (len(value) >= _MIN_QUOTED_LENGTH and value in message)
