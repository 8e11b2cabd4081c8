"""The settings that a checkpoint stores, and which of them may change between runs."""

from typing import Annotated, Any

from pydantic import Field

from ..engine.settings import EngineSettings
from ..feeds.settings import MappingSettings
from ..schema.errors import CheckpointError
from ..settings import Settings
from .format import Snapshot
from .migrations.format_1 import DEFAULT_SETTINGS

RECONFIGURABLE_SETTINGS = {"model", "false_alert_every", "max_series", "expire_days", "zone"}
"""Engine settings that may change between runs. So may those that only decode messages."""


TopicName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")]


class ProcessingSettings(Settings):
    """All that turns messages into results, and that a partition's checkpoint therefore stores."""

    engine: EngineSettings
    mapping: MappingSettings
    topic: TopicName | None = None
    """The input topic, if it is not Driftband's own."""

    def serialize_values(self) -> dict[str, Any]:
        """Return the engine's settings, and the decoding settings that were set, as flat JSON."""
        values = self.mapping.model_dump(mode="json", exclude_unset=True)
        if self.topic:
            values["topic"] = self.topic
        return serialize_settings(self.engine) | values


def serialize_settings(settings: EngineSettings) -> dict[str, Any]:
    """Return the fields of `settings` as JSON values."""
    return settings.model_dump(mode="json")


def get_stored_settings(snapshot: Snapshot, requested: EngineSettings) -> ProcessingSettings:
    """Return the settings under which `snapshot` was computed.

    Parameters
    ----------
    snapshot : Snapshot
        A setting that it lacks has its default, never the requested value.
    requested : EngineSettings
        The settings of this run. They supply the paths of model files, which may have moved.

    Raises
    ------
    CheckpointError
        If `requested` differs in a setting that cannot change between runs.
    """
    defaults = serialize_settings(EngineSettings())
    if snapshot.format_version == 1:
        defaults |= DEFAULT_SETTINGS
    stored_values = defaults | snapshot.settings
    requested_values = serialize_settings(requested)
    # The forecaster is compared by identity, in `restore_engine`.
    for name in EngineSettings.model_fields:
        is_fixed = name not in RECONFIGURABLE_SETTINGS and name != "forecaster"
        if is_fixed and stored_values[name] != requested_values[name]:
            raise create_changed_setting_error(name, stored_values[name], requested_values[name])
    known_values = {
        name: value
        for name, value in stored_values.items()
        if name in ProcessingSettings.get_flat_fields()
    }
    file_paths = {"model": requested.model, "forecaster": requested.forecaster}
    return ProcessingSettings.from_flat(**known_values | file_paths)


def create_changed_setting_error(name: str, stored: object, requested: object) -> CheckpointError:
    """Describe a setting `name` whose `requested` value differs from the `stored` one."""
    return CheckpointError(
        f"the state was learned with {_format_flag(name, stored)}, "
        f"and cannot go on with {_format_flag(name, requested)}"
    )


def _format_flag(name: str, value: object) -> str:
    values = value if isinstance(value, list) and value else (value,)
    return " ".join(f"--{name.replace('_', '-')} {item}" for item in values)
