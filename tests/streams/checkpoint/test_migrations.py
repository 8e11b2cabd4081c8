"""State that released versions stored opens whole, and state that does not fit is refused."""

import ast
import json
import lzma
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from record_fixtures import CASES
from service_support import generate_random_walks, run_service
from support import REPOSITORY_ROOT, create_engine, process_records

from driftband.conformal.presets import METHODS
from driftband.conformal.rows import StateComponent, Stateful
from driftband.streams.checkpoint import migrations
from driftband.streams.checkpoint.format import decode_chunks, encode_chunks
from driftband.streams.checkpoint.migrations.arrays import (
    change_fields,
    get_field,
    list_fields,
    rename_fields,
)
from driftband.streams.checkpoint.restore import create_snapshot, restore_engine
from driftband.streams.checkpoint.settings import get_stored_settings
from driftband.streams.checkpoint.state_file import load_state_file
from driftband.streams.engine.settings import EngineSettings
from driftband.streams.schema.errors import CheckpointError, CheckpointSchemaError

FORMAT_1 = REPOSITORY_ROOT / "tests" / "fixtures" / "format_1"
NEEDS_TORCH = {"forecaster_pdtrans"}


def load_case(name):
    return json.loads(lzma.decompress((FORMAT_1 / f"{name}.json.xz").read_bytes()))


def serve_fixture(name, data_directory, records, **options):
    if (FORMAT_1 / name).is_dir():
        shutil.copytree(FORMAT_1 / name, data_directory)
    else:
        options["load_state"] = FORMAT_1 / f"{name}.state"
    return run_service(records, data=str(data_directory), **load_case(name)["settings"], **options)


def compute_mean_size(adjustments):
    return np.mean(
        [
            len(row["labels"]) if "labels" in row else row["upper"] - row["lower"]
            for row in adjustments
        ]
    )


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.torch] * (name in NEEDS_TORCH)) for name in CASES],
)
def test_format_1_state_continues_calibrated(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1)
    case = load_case(name)
    outputs = serve_fixture(name, tmp_path / "data", case["records"])
    adjustments, expected = outputs["adjustments"], case["adjustments"]
    assert not outputs["rejects"]
    assert len(adjustments) == len(expected)
    assert {row["status"] for row in outputs["intervals"] + adjustments} == {"calibrated"}
    assert compute_mean_size(adjustments) == pytest.approx(compute_mean_size(expected), rel=0.15)
    if not name.startswith("killed"):  # The first value meets the bounds that the release issued.
        for field in adjustments[0].keys() & {"series", "lower", "upper", "labels", "covered"}:
            assert adjustments[0][field] == expected[0][field]


def test_format_1_alerts_stay_firing_without_firing_again():
    engine = load_state_file(FORMAT_1 / "firing_alerts.state", EngineSettings())
    subjects = {
        alert.get("cohort") or alert["series"] for alert in engine.monitor.get_firing_alerts()
    }
    assert subjects == {"pumps", "s6"}
    alerts = process_records(engine, load_case("firing_alerts")["records"][:35]).alerts
    assert not [alert for alert in alerts if alert["state"] == "firing"]


def test_migration_keeps_the_previous_data_directory(tmp_path):
    serve_fixture("killed_auto", data_directory := tmp_path / "data", [])
    [backup_directory] = data_directory.glob("before-upgrade-*")
    [original_checkpoint] = (FORMAT_1 / "killed_auto").glob("checkpoint-*")
    assert (backup_directory / original_checkpoint.name).read_bytes() == (
        original_checkpoint.read_bytes()
    )
    records = load_case("killed_auto")["records"]
    from_backup = run_service(records, data=str(backup_directory), horizon=2)["adjustments"]
    assert from_backup == run_service(records, data=str(data_directory), horizon=2)["adjustments"]
    assert list(data_directory.glob("before-upgrade-*")) == [backup_directory]


def test_migrations_import_nothing_that_changes_with_the_engine():
    for path in Path(migrations.__file__).parent.glob("[!_]*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= 1 and not (node.module or "").startswith("driftband"), path


def find_parts(component):
    for attribute in vars(component).values():
        if isinstance(attribute, StateComponent):
            yield attribute
        elif isinstance(attribute, Stateful):
            yield from find_parts(attribute)


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method} for method in METHODS),
        {"method": "hopcpt", "model": next(FORMAT_1.glob("hopcpt*"))},
        {"horizon": 2, "joint": "copula"},
        {"forecaster": "river:linear_model.LinearRegression()"},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_every_part_has_one_key_in_a_versioned_component(settings):
    engine = create_engine(**settings)
    state = engine.get_state()
    part_ids = {id(part) for part in find_parts(engine)} - {id(engine.planner.cached_run_ids)}
    assert sorted(map(id, state.values())) == sorted(part_ids)
    assert {key.partition(".")[0] for key in state} <= migrations.MIGRATIONS.keys()


def test_format_1_cohort_alerts_have_the_current_fields():
    engine = load_state_file(FORMAT_1 / "firing_alerts.state", EngineSettings())
    [entry] = engine.monitor.groups.cohort_alerts.values()
    assert entry.keys() == {"alert", "size", "peak", "time", "timeout_ns", "unchanged_ns"}


def test_format_1_defaults_cover_every_engine_setting():
    assert migrations.format_1.DEFAULT_SETTINGS.keys() >= EngineSettings.model_fields.keys()


@pytest.fixture
def snapshot():
    process_records(engine := create_engine(), generate_random_walks(2, 40))
    return decode_chunks(encode_chunks(create_snapshot(engine)))


@pytest.mark.parametrize("new_key", [None, "registry.renamed"])
def test_restore_rejects_a_missing_or_unknown_key(snapshot, new_key):
    array = snapshot.arrays.pop("registry.series_names")
    if new_key:
        snapshot.arrays[new_key] = array
    problem = "'registry.renamed' is unknown" if new_key else "'registry.series_names' is missing"
    with pytest.raises(CheckpointSchemaError, match=problem):
        restore_engine(snapshot, EngineSettings())


def test_restore_rejects_a_renamed_field(snapshot):
    snapshot.arrays["method.levels"] = rename_fields(
        snapshot.arrays["method.levels"], {"coverage": "share"}
    )
    with pytest.raises(CheckpointSchemaError, match="field 'coverage', has type absent"):
        restore_engine(snapshot, EngineSettings())


def test_restore_matches_fields_by_name_and_not_by_position(snapshot):
    levels = snapshot.arrays["method.levels"]
    reordered = change_fields(change_fields(levels, {"coverage": None}), {"coverage": "f8"})
    reordered["coverage"] = levels["coverage"]
    snapshot.arrays["method.levels"] = reordered
    engine = restore_engine(snapshot, EngineSettings())
    assert engine.method.levels.array.tobytes() == levels.tobytes()


@pytest.mark.parametrize(
    "newer", [{"algorithm_version": 99}, {"schema_versions": {"method": 99}}], ids=str
)
def test_restore_rejects_state_from_a_newer_version(snapshot, newer):
    with pytest.raises(CheckpointError, match="a newer version of Driftband"):
        restore_engine(snapshot._replace(**newer), EngineSettings())


def test_a_setting_that_is_not_stored_has_its_default(snapshot):
    del snapshot.settings["alpha"]
    with pytest.raises(CheckpointError, match=r"learned with --alpha 0\.1"):
        get_stored_settings(snapshot, EngineSettings(alpha=(0.3,)))


def test_field_edits_reach_nested_fields_and_keep_the_others():
    inner = np.dtype([("count", "i4"), ("values", "f8", 3)], align=True)
    array = np.zeros((4, 2), np.dtype([("flag", "?"), ("inner", inner, 5)], align=True))
    get_field(array, "inner.values")[...] = values = np.arange(120).reshape(4, 2, 5, 3)
    changed = change_fields(array, {"inner.count": None, "inner.total": ("f4", 2)})
    renamed = rename_fields(changed, {"inner": "window", "inner.values": "scores"})
    assert list_fields(renamed) == {
        "flag": "bool[2]",
        "window.scores": "float64[2, 5, 3]",
        "window.total": "float32[2, 5, 2]",
    }
    assert (get_field(renamed, "window.scores") == values).all()


def delete_head(path):
    with closing(sqlite3.connect(path)) as journal, journal:
        journal.execute("DELETE FROM head")


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("journal.sqlite", Path.unlink, "journal.sqlite is missing or empty"),
        (
            "journal.sqlite",
            lambda path: path.write_bytes(b""),
            "journal.sqlite is missing or empty",
        ),
        ("journal.sqlite", delete_head, "journal.sqlite is missing or empty"),
        ("checkpoint-*", Path.unlink, "checkpoint-1, which is missing"),
        (
            "checkpoint-*",
            lambda path: shutil.copy(FORMAT_1 / "method_auto.state", path),
            "were not written together",
        ),
    ],
)
def test_a_damaged_data_directory_stops_the_service_unchanged(tmp_path, pattern, damage, message):
    run_service(generate_random_walks(2, 40), data=str(tmp_path))
    damage(next(tmp_path.glob(pattern)))
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(CheckpointError, match=message):
        run_service(data=str(tmp_path))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents
