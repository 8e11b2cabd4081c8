"""Describes the stored state's schema. As a script, it rewrites `tests/fixtures/schema.json`."""

import json
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

from record_fixtures import CASES

from driftband.streams.checkpoint.migrations import SCHEMA_VERSIONS
from driftband.streams.checkpoint.migrations.arrays import list_fields
from driftband.streams.engine import Engine
from driftband.streams.engine.settings import EngineSettings

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "tests" / "fixtures"
SCHEMA_PATH = FIXTURE_DIRECTORY / "schema.json"


def describe_schema() -> dict[str, Any]:
    """Return, by component, its version and every `key:field:type` that a fixture case stores."""
    fields: dict[str, set[str]] = {}
    with chdir(FIXTURE_DIRECTORY / "format_1"):
        for _, settings in CASES.values():
            for key, part in Engine(EngineSettings(**settings)).get_state().items():
                fields.setdefault(key.partition(".")[0], set()).update(
                    f"{key}:{path}:{kind}" for path, kind in list_fields(part.array).items()
                )
    return {
        component: {"version": SCHEMA_VERSIONS[component], "fields": sorted(descriptions)}
        for component, descriptions in sorted(fields.items())
    }


def find_unmigrated(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the components whose fields changed while their version did not."""
    return [
        component
        for component in recorded.keys() & current.keys()
        if recorded[component]["version"] == current[component]["version"]
        and recorded[component]["fields"] != current[component]["fields"]
    ]


def main() -> None:
    schema = describe_schema()
    recorded = json.loads(SCHEMA_PATH.read_text()) if SCHEMA_PATH.exists() else {}
    if unmigrated := find_unmigrated(recorded, schema):
        sys.exit(f"The state of {', '.join(unmigrated)} changed: add a migration first.")
    SCHEMA_PATH.write_text(json.dumps(schema, indent=1) + "\n")


if __name__ == "__main__":
    main()
