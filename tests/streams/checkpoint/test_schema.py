"""Stored state cannot change without a migration."""

import json

import pytest
from record_schema import SCHEMA_PATH, describe_schema, find_unmigrated


@pytest.mark.torch
def test_schema_equals_the_recorded_snapshot():
    recorded, current = json.loads(SCHEMA_PATH.read_text()), describe_schema()
    assert find_unmigrated(recorded, current) == [], "stored state changed without a migration"
    assert current == recorded, "run tools/record_schema.py"


@pytest.mark.parametrize(("version", "expected"), [(1, ["method"]), (2, [])])
def test_changed_field_needs_a_new_version(version, expected):
    recorded = {"method": {"version": 1, "fields": ["method.levels:coverage:float64"]}}
    current = {"method": {"version": version, "fields": ["method.levels:share:float64"]}}
    assert find_unmigrated(recorded, current) == expected
