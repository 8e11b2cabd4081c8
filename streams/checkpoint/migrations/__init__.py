"""Brings a stored snapshot up to the current schema, before any engine exists.

A migration takes plain arrays and the stored settings, and edits the arrays in place. It imports
no dtype or constant from the rest of Driftband, because those keep changing and it must not.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ...schema.errors import CheckpointError
from ..format import FORMAT_VERSION, Snapshot
from . import (
    classifiers,
    forecaster,
    joint,
    local_time,
    method,
    monitor,
    pending,
    planner,
    registry,
)
from .arrays import Arrays
from .format_1 import DEFAULT_SETTINGS, translate_names

type Migration = Callable[[Arrays, Mapping[str, Any]], None]

ALGORITHM_VERSION = 2
"""Increment it in each release that can compute different output from the same state and input."""

MIGRATIONS: dict[str, list[Migration]] = {
    "registry": [registry.migrate_from_version_1],
    "planner": [planner.migrate_from_version_1],
    "local_time": [local_time.migrate_from_version_1],
    "forecaster": [forecaster.migrate_from_version_1],
    "method": [method.migrate_from_version_1],
    "monitor": [monitor.migrate_from_version_1],
    "cohorts": [],
    "classifiers": [classifiers.migrate_from_version_1],
    "uncertainty": [],
    "joint": [joint.migrate_from_version_1],
    "pending": [pending.migrate_from_version_1],
    "engine": [],
}
"""By component. The migration at index i takes schema version i + 1 to version i + 2."""

SCHEMA_VERSIONS = {component: len(steps) + 1 for component, steps in MIGRATIONS.items()}


def needs_migration(snapshot: Snapshot) -> bool:
    """Return whether an earlier release wrote `snapshot`, in a form that is no longer written."""
    stored = snapshot.format_version, snapshot.algorithm_version, snapshot.schema_versions
    return stored != (FORMAT_VERSION, ALGORITHM_VERSION, SCHEMA_VERSIONS)


def migrate_snapshot(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` at the current schema versions. Its `arrays` are edited in place.

    Raises
    ------
    CheckpointError
        If a newer release wrote it.
    """
    stored_versions = snapshot.schema_versions | {"algorithm": snapshot.algorithm_version}
    known_versions = SCHEMA_VERSIONS | {"algorithm": ALGORITHM_VERSION}
    for name, version in stored_versions.items():
        if version > known_versions.get(name, 0):
            raise CheckpointError(
                f"a newer version of Driftband wrote the checkpoint ({name} version {version}). "
                "It was not modified. Upgrade Driftband."
            )
    settings = snapshot.settings
    if snapshot.format_version == 1:
        settings = DEFAULT_SETTINGS | settings
        translate_names(snapshot.arrays, settings)
    for component, steps in MIGRATIONS.items():
        for migrate in steps[snapshot.schema_versions.get(component, 1) - 1 :]:
            migrate(snapshot.arrays, settings)
    return snapshot._replace(schema_versions=SCHEMA_VERSIONS, format_version=FORMAT_VERSION)
