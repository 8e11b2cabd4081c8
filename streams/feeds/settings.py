"""Settings of the mapping from messages to readings."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from ..codecs.missing_values import MissingValueSettings
from ..codecs.timestamps import TimeSettings
from ..settings import Settings
from .formats import BINARY_FORMATS, FORMAT_PRESETS, TIME_FIELDS
from .paths import compile_path


def _validate_path(path: str) -> str:
    compile_path(path)
    return path


_Path = Annotated[str, AfterValidator(_validate_path)]
FormatName = Annotated[str | None, Field(description=f"One of {', '.join(FORMAT_PRESETS)}.")]


def apply_format_preset(model: type[Settings], values: dict[str, Any]) -> dict[str, Any]:
    """Return `values`, with the fields of `model` that `values["format"]` presets as defaults."""
    preset = FORMAT_PRESETS.get(str(values.get("format")), {})
    return {name: value for name, value in preset.items() if name in model.model_fields} | values


class MappingSettings(MissingValueSettings, TimeSettings):
    """How messages become readings. A format presets some of these, and any can be overridden."""

    format: FormatName = None
    name_path: tuple[_Path, ...] = ()
    """The sensor name's path, like device.id or $topic.1. Default: series, the key or the topic."""
    time_path: tuple[_Path, ...] = TIME_FIELDS
    """The path of the timestamp. The first path that is present is used."""
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    """The unit of epoch numbers: s, ms, us or ns. Default: inferred from their magnitude."""
    values_path: _Path = ""
    """The number, or the object of numbers, to read. Default: the whole message."""
    field_path: tuple[_Path, ...] = ()
    """Read only these fields as series."""
    skip_field: tuple[_Path, ...] = ()
    """Skip this field and the fields under it."""
    feature_path: tuple[_Path, ...] = ()
    """The path of numbers to attach to each of the message's readings as features."""
    cohort_path: _Path | None = None
    """The path of the sensor's group. Each field of a group is a cohort."""
    batch_path: _Path | None = None
    """The path of an optional list of messages within the message."""
    skip_topic: tuple[str, ...] = ()
    """Skip topics that match this pattern; * and ? are wildcards."""
    skip_when: tuple[Annotated[str, Field(pattern="=")], ...] = ()
    """Skip messages where PATH=PATTERN."""
    changes_only: bool = False
    """Skip a value equal to its series' last, for senders that repeat cached values."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, provided: dict[str, Any]) -> dict[str, Any]:
        if not provided.get("format") and _list_mapping_options(provided):
            provided = provided | {"format": "json"}
        return apply_format_preset(cls, provided)

    @field_validator("format")
    @classmethod
    def _validate_format(cls, name: str | None) -> str | None:
        if name is None or name in FORMAT_PRESETS:
            return name
        binary_names = [
            title for prefix, title in BINARY_FORMATS.items() if name.lower().startswith(prefix)
        ]
        problem = (
            f"{binary_names[0]} is binary and is not supported"
            if binary_names
            else f"{name} is unknown"
        )
        raise ValueError(f"{problem}; the formats are {', '.join(FORMAT_PRESETS)}")

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.format == "debezium" and not self.name_path:
            raise ValueError(
                "debezium requires the sensor's column, as in --name-path after.sensor"
            )
        if self.format == "native" and (options := _list_mapping_options(dict(self))):
            raise ValueError(f"{options[0]} does not apply to native records")
        return self


def _list_mapping_options(provided: dict[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}"
        for name, field in MappingSettings.model_fields.items()
        if name not in ("format", "zone", "time_unit", "missing")
        and provided.get(name, field.default) != field.default
    ]
