"""After a crash and an upgrade, no value is scored against bounds that were not published."""

import asyncio
import json
import lzma
import shutil

import numpy as np
import pytest
from service_support import generate_random_walks, run_service
from support import REPOSITORY_ROOT, START_TIME_S, build_readings
from workers import read_topic

from driftband.streams.app.serve import ServeSettings, create_transport
from driftband.streams.checkpoint import restore
from driftband.streams.runtime.outputs import OLDEST_POSITION, OutputChunk
from driftband.streams.transports.embedded.partition import EmbeddedPartition

FORMAT_1 = REPOSITORY_ROOT / "tests" / "fixtures" / "format_1"


def run_previous_version(records, **options):
    """Serve `records`, with checkpoints that are marked with the previous algorithm version."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(restore, "ALGORITHM_VERSION", restore.ALGORITHM_VERSION - 1)
        return run_service(records, **options)


def get_reissued(messages):
    return [message for message in messages if message.get("reissued")]


def get_bounds(message):
    return tuple(message[name] for name in ("series", "horizon", "alpha", "lower", "upper"))


def restore_and_read_log(**options):
    """Open the data directory, process nothing, and return the intervals in its output log."""

    async def read_log():
        async with create_transport(ServeSettings.from_flat(**options)) as transport:
            stream = transport.stream_outputs(["intervals"], OLDEST_POSITION)
            messages = []
            while True:
                try:
                    item = await asyncio.wait_for(anext(stream), 1)
                except TimeoutError:
                    return messages
                if isinstance(item, OutputChunk):
                    messages += map(json.loads, item.messages.values)

    return asyncio.run(read_log())


@pytest.mark.parametrize("name", ["killed_auto", "killed_hopcpt"])
def test_values_meet_only_published_bounds_after_upgrade(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1)
    case = json.loads(lzma.decompress((FORMAT_1 / f"{name}.json.xz").read_bytes()))
    options = case["settings"] | {"data": str(shutil.copytree(FORMAT_1 / name, tmp_path / "data"))}
    outputs = run_service(case["records"], crash=True, **options)
    reissued = get_reissued(outputs["intervals"])
    horizon = options.get("horizon", 1)
    series_count = len({record["series"] for record in case["records"]})
    assert len(reissued) == series_count * horizon * (horizon + 1) // 2
    assert outputs["intervals"][: len(reissued)] == reissued
    published_bounds = set(map(get_bounds, outputs["intervals"]))
    assert set(map(get_bounds, outputs["adjustments"])) <= published_bounds
    assert not run_service(**options)["intervals"]


@pytest.mark.parametrize("is_first_commit_lost", [False, True])
def test_reissue_is_stored_once_despite_a_crash(tmp_path, monkeypatch, is_first_commit_lost):
    options = {"data": str(shutil.copytree(FORMAT_1 / "killed_auto", tmp_path / "d")), "horizon": 2}

    async def fail_commit(*_):
        raise OSError("injected")

    if is_first_commit_lost:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="injected"):
            patch.setattr(EmbeddedPartition, "_store_commit", fail_commit)
            run_service(**options)
    messages = restore_and_read_log(**options)
    assert messages and get_reissued(messages) == messages
    assert len({(m["series"], m["time"], m["horizon"]) for m in messages}) == len(messages)
    assert restore_and_read_log(**options) == messages


def test_only_pending_predictions_of_the_tail_are_reissued(tmp_path):
    def create_record(series, step, **fields):
        return {"series": series, "time": START_TIME_S + 60 * step} | fields

    options = {"data": str(tmp_path), "alpha": (0.1, 0.2)}
    run_previous_version([create_record("own", 9, forecast=0)], **options)
    tail = build_readings([1, 2, 3], "built-in")
    tail += [create_record("own", step, forecast=step) for step in range(3)]
    tail += [create_record("sets", step, probabilities={"a": 1}) for step in range(2)]
    tail += [create_record("own", 0, value=0), create_record("sets", 0, label="a")]
    published = run_previous_version(tail, crash=True, **options)["intervals"]
    # Two messages each, of which the last built-in, two own and one label set are pending.
    expected = [published[2 * index + level] for index in (2, 4, 5, 7) for level in (0, 1)]
    reissued = run_service(**options)["intervals"]
    assert reissued == [message | {"reissued": True} for message in expected]


def test_final_alert_states_are_reissued(tmp_path):
    spread = np.repeat([1, 6, 1], [1300, 60, 500])
    values = (np.random.default_rng(0).normal(size=len(spread)) * spread).cumsum()
    records = build_readings(values, "recovered") + build_readings(values[:1360], "faulty")
    published = run_previous_version(records, crash=True, data=str(tmp_path))["alerts"]
    expected = {(a["series"], a["kind"]): a | {"reissued": True} for a in published}
    assert expected["recovered", "error_shift"]["state"] == "resolved"
    assert expected["faulty", "error_shift"]["state"] == "firing"
    reissued = run_service(data=str(tmp_path))["alerts"]
    assert len(reissued) == len(expected)
    assert {(a["series"], a["kind"]): a for a in reissued} == expected


@pytest.mark.parametrize(
    ("run_first", "crash"), [(run_previous_version, False), (run_service, True)]
)
def test_empty_tail_or_same_version_reissues_nothing(tmp_path, run_first, crash):
    run_first(generate_random_walks(2, 20), crash=crash, data=str(tmp_path))
    assert not any(run_service(data=str(tmp_path)).values())


@pytest.mark.servers
def test_reissue_reaches_kafka_once_and_before_later_output(kafka, prefix):
    options = {"broker": kafka.address, "prefix": prefix, "partitions": 1}
    records = build_readings(range(12))
    run_previous_version(records[:10], crash=True, **options)
    run_service(crash=True, **options)
    run_service(records[10:], **options)
    messages = [json.loads(m.value()) for m in read_topic(kafka.address, f"{prefix}.intervals")]
    assert [index for index, message in enumerate(messages) if "reissued" in message] == [10]
    assert messages[10] == messages[9] | {"reissued": True}
    assert len(messages) == 13
