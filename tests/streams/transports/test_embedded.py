"""Checkpoints and restoring, through the embedded service."""

import asyncio
import json
import urllib.request

import pytest
from broker import find_free_port
from service_support import encode_records, generate_random_walks, run_service
from support import (
    create_engine,
    create_ticks,
    process_records,
    run_driftband,
    start_server,
    table_to_rows,
)

from driftband.streams.app.serve import ServeSettings, create_transport
from driftband.streams.checkpoint.format import encode_chunks, write_chunks
from driftband.streams.checkpoint.restore import create_snapshot
from driftband.streams.transports.embedded import transport as transport_module

DAY_NS = 86_400 * 10**9
RECORDS = generate_random_walks(4, 120)


def compute_uninterrupted_intervals(start, **settings):
    """Return the intervals of `RECORDS[start:]` from one uninterrupted engine."""
    engine = create_engine(**settings)
    process_records(engine, RECORDS[:start])
    return table_to_rows(process_records(engine, RECORDS[start:]).intervals)


@pytest.fixture
def data_directory(tmp_path):
    return str(tmp_path / "data")


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "tqa-b"}, {"method": "pid", "horizon": 3, "alpha": (0.05, 0.2)}],
    ids=str,
)
def test_restarts_preserve_output(data_directory, settings, crash):
    for records in (RECORDS[:7], RECORDS[7:301]):
        run_service(records, crash, data=data_directory, **settings)
    assert run_service(RECORDS[301:], data=data_directory, **settings)[
        "intervals"
    ] == compute_uninterrupted_intervals(301, **settings)


def test_events_are_replayed_at_their_offsets(data_directory):
    options = {"data": data_directory, "expire_days": 0.01}
    run_service(RECORDS[:100], crash=True, **options)
    run_service(events=create_ticks(900), crash=True, **options)
    outputs = run_service(RECORDS[100:104], crash=True, **options)
    assert not outputs["adjustments"], "the series had expired"
    process_records(engine := create_engine(), RECORDS[100:104])
    expected = table_to_rows(process_records(engine, RECORDS[104:]).intervals)
    assert run_service(RECORDS[104:], **options)["intervals"] == expected


def test_reconfigurable_setting_applies_after_replay(data_directory):
    run_service(RECORDS[:200], data=data_directory, max_series=3, crash=True)
    outputs = run_service(RECORDS[200:], data=data_directory, expire_days=5, false_alert_every=1e5)
    old, new = ([r for r in outputs["intervals"] if (r["series"] == "s3") == n] for n in (0, 1))
    assert old == [row for row in compute_uninterrupted_intervals(200) if row["series"] != "s3"]
    assert (old[0]["status"], new[0]["status"]) == ("calibrated", "warming")


@pytest.mark.parametrize(
    "change", [{"alpha": (0.2,)}, {"horizon": 2}, {"method": "aci"}, {"forecaster": "last"}]
)
def test_restore_rejects_changed_setting_and_preserves_state(data_directory, change):
    run_service(RECORDS[:200], data=data_directory)
    with pytest.raises(ValueError, match=f"cannot go on with --{next(iter(change))} "):
        run_service(data=data_directory, **change)
    assert run_service(RECORDS[200:], data=data_directory)[
        "intervals"
    ] == compute_uninterrupted_intervals(200)


@pytest.mark.torch
def test_forecaster_file_may_move_but_not_change(data_directory, tmp_path):
    from driftband.models.pdtrans.network import PDTransNetwork, PDTransShape, serialize_network

    first, moved, shape = (
        tmp_path / "a",
        tmp_path / "b",
        PDTransShape(size="small", horizon=1, period=24),
    )
    first.write_bytes(serialize_network(PDTransNetwork(shape)))
    run_service(RECORDS[:4], data=data_directory, forecaster=f"pdtrans:{first}", crash=True)
    first.rename(moved)
    assert run_service(RECORDS[4:8], data=data_directory, forecaster=f"pdtrans:{moved}")[
        "adjustments"
    ]
    moved.write_bytes(serialize_network(PDTransNetwork(shape)))
    with pytest.raises(ValueError, match="cannot go on with --forecaster pdtrans"):
        run_service(data=data_directory, forecaster=f"pdtrans:{moved}")


@pytest.mark.parametrize("fraction", [0.0, 0.001, 0.3, 0.9, 0.99999])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_damaged_checkpoint_is_rejected(tmp_path, fraction, is_truncated):
    process_records(engine := create_engine(), RECORDS)
    chunks = encode_chunks(create_snapshot(engine))
    write_chunks(path := tmp_path / "s", chunks)
    raw = bytearray(path.read_bytes())
    raw[offset := int(fraction * len(raw))] ^= 1
    path.write_bytes(raw[:offset] if is_truncated else raw)
    with pytest.raises(ValueError, match=r"--load-state .*(damaged|Upgrade Driftband)"):
        run_service(data="temporary", load_state=path)


def test_load_state_applies_only_to_first_start(tmp_path, data_directory):
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(encode_records(RECORDS[:400]).values))
    run_driftband("replay", tmp_path / "in.jsonl", "--save-state", state := tmp_path / "state")
    first = run_service(RECORDS[400:440], data=data_directory, load_state=state)["intervals"]
    second = run_service(RECORDS[440:], data=data_directory, load_state=state)["intervals"]
    assert first + second == compute_uninterrupted_intervals(400)


def test_data_directory_is_locked(data_directory):
    async def open_twice():
        async with (
            create_transport(settings := ServeSettings.from_flat(data=data_directory)),
            create_transport(settings),
        ):
            pass

    with pytest.raises(OSError, match="in use by another process"):
        asyncio.run(open_twice())


def test_submit_blocks_while_backlog_is_full(monkeypatch):
    async def fill_backlog():
        async with create_transport(ServeSettings.from_flat(data="temporary")) as transport:
            await transport.submit_readings(encode_records(RECORDS))
            submission = asyncio.create_task(transport.submit_readings(encode_records(RECORDS[:1])))
            assert not (await asyncio.wait([submission], timeout=0.2))[0]
            await transport.poll_batches(len(RECORDS))
            await submission

    monkeypatch.setattr(transport_module, "MAX_BACKLOG_MESSAGES", 100)
    asyncio.run(fill_backlog())


@pytest.mark.servers
def test_acknowledged_readings_survive_sigkill(tmp_path, data_directory):
    port = find_free_port()
    with start_server(tmp_path, "--port", port, "--data", data_directory) as process:
        for records in (RECORDS[:200], RECORDS[200:400]):
            url = f"http://127.0.0.1:{port}/readings"
            headers = {"Content-Type": "application/json"}
            urllib.request.urlopen(
                urllib.request.Request(url, json.dumps(records).encode(), headers)
            )
        process.kill()
        process.wait()
    assert run_service(RECORDS[400:], data=data_directory)["intervals"][
        -80:
    ] == compute_uninterrupted_intervals(400)


def test_full_disk_is_reported_until_space_is_freed():
    async def fill_and_free():
        async with create_transport(ServeSettings.from_flat(data="temporary")) as transport:
            await transport._partition.database.execute("PRAGMA max_page_count = 1")
            with pytest.raises(OSError, match="disk is full"):
                await transport.submit_readings(encode_records(RECORDS))
            await transport.poll_batches(1)
            assert "disk is full" in transport.failures["storage"]
            await transport._partition.database.execute("PRAGMA max_page_count = 1000000")
            await transport.poll_batches(1)
            assert not transport.failures

    asyncio.run(fill_and_free())
