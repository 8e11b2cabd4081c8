"""From an engine to a snapshot, and strictly back: every key and field must be accounted for."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..engine import Engine
from ..engine.settings import EngineSettings
from ..schema.errors import CheckpointSchemaError
from .format import Snapshot, describe_row_layout
from .migrations import ALGORITHM_VERSION, SCHEMA_VERSIONS, migrate_snapshot
from .migrations.arrays import copy_fields, list_fields
from .settings import create_changed_setting_error, serialize_settings

_USER_STATE_PREFIX = "forecaster.model."
_RECOVERY_ADVICE = (
    "The checkpoint was not modified. Run the Driftband version that wrote it, or start with a "
    "new --data directory or --prefix."
)

log = logging.getLogger(__name__)


def create_snapshot(engine: Engine) -> Snapshot:
    """Return the state of `engine`. The arrays share its memory."""
    arrays = {key: component.array for key, component in engine.get_state().items()}
    settings = serialize_settings(engine.settings)
    return Snapshot(
        settings, engine.forecaster.identity, arrays, SCHEMA_VERSIONS, ALGORITHM_VERSION
    )


def restore_engine(snapshot: Snapshot, settings: EngineSettings) -> Engine:
    """Create an engine that takes over the arrays of `snapshot`, migrating them first.

    Parameters
    ----------
    snapshot : Snapshot
        Consumed: its arrays are removed, so that a migration never holds all state twice.
    settings : EngineSettings
        The new engine's settings, already checked by `get_stored_settings`.

    Raises
    ------
    CheckpointError
        If the forecaster differs, or a key or field is missing, unknown or of another type.
    """
    engine = Engine(settings)
    if snapshot.forecaster_identity != engine.forecaster.identity:
        identities = snapshot.forecaster_identity, engine.forecaster.identity
        raise create_changed_setting_error("forecaster", *identities)
    arrays = migrate_snapshot(snapshot).arrays
    components = engine.get_state()
    _validate_keys(arrays, components, is_user_defined=settings.forecaster.startswith("python:"))
    for key, component in components.items():
        if key in arrays:
            component.load(_convert_layout(key, arrays.pop(key), component.array))
    return engine


def _validate_keys(
    stored: Mapping[str, object], expected: Mapping[str, object], is_user_defined: bool
) -> None:
    """Raise on a missing or unknown key. Only warn of one that a user's forecaster defines."""
    for key in sorted(stored.keys() ^ expected.keys()):
        problem = "is unknown" if key in stored else "is missing"
        if is_user_defined and key.startswith(_USER_STATE_PREFIX):
            log.warning("The forecaster's state key %r %s, and is not restored.", key, problem)
        else:
            raise CheckpointSchemaError(f"checkpoint key {key!r} {problem}. {_RECOVERY_ADVICE}")


def _convert_layout(key: str, stored: NDArray[Any], template: NDArray[Any]) -> NDArray[Any]:
    """Return `stored` with the dtype of `template`. Only field order and padding may differ."""
    if describe_row_layout(stored) == describe_row_layout(template):
        return np.ndarray(stored.shape, template.dtype, np.require(stored, requirements=["C", "W"]))
    stored_fields, expected_fields = list_fields(stored), list_fields(template)
    for path in sorted(stored_fields.keys() | expected_fields.keys()):
        stored_type, expected_type = stored_fields.get(path), expected_fields.get(path)
        if stored_type != expected_type:
            raise CheckpointSchemaError(
                f"checkpoint key {key!r}, field {path!r}, has type {stored_type or 'absent'}, "
                f"expected {expected_type or 'absent'}. {_RECOVERY_ADVICE}"
            )
    converted = np.zeros(stored.shape, template.dtype)
    copy_fields(stored, converted)
    return converted
