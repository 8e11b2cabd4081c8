"""The memory budget and expiry in the service, across crashes and upgrades."""

import asyncio
import json
import logging
from collections import Counter
from contextlib import suppress
from itertools import batched

import pytest
from service_support import CrashError, encode_records, run_service
from support import build_readings, create_ticks

from driftband.streams.app.serve import ServeSettings, create_transport
from driftband.streams.runtime import recovery
from driftband.streams.runtime.series_limits import run_series_limiter
from driftband.streams.runtime.service import Service

ESTABLISHED = build_readings(range(60), "established")
SENSOR = build_readings(range(30), "sensor")
JUNK = [{"series": f"junk-{index}", "value": 1} for index in range(3000)]


def run_limited_service(*submissions, events=(), crash=False, **options):
    """Serve each submission in turn. Return the engine, and interval counts by series."""
    settings = ServeSettings.from_flat(**options)
    interval_counts = Counter()

    def count_intervals(result):
        interval_counts.update(json.loads(m)["series"] for m in result.outputs["intervals"].values)

    async def serve_input():
        async with create_transport(settings) as transport:
            service = Service(transport)
            service.listeners.append(count_intervals)
            engines.append(transport.engines[0])
            for event in events:
                transport.enqueue_event(event)
            async with run_series_limiter(service, settings.memory, settings.engine):
                for records in ([], *submissions):
                    if records:
                        await transport.submit_readings(encode_records(records))
                    await service.process_cycle()
                    while not await transport.is_drained():
                        await service.process_cycle()
            if crash:
                raise CrashError

    engines = []
    with suppress(CrashError):
        asyncio.run(serve_input())
    return engines[0], interval_counts


def test_flood_stays_in_budget_and_replays_equally_with_more_memory(tmp_path, caplog):
    data = str(tmp_path)
    submissions = ESTABLISHED[:30], *batched(JUNK, 200, strict=True), ESTABLISHED[30:] + SENSOR
    engine, counts = run_limited_service(*submissions, data=data, memory_mb=80, crash=True)
    assert (counts["established"], counts["sensor"]) == (60, 30)
    assert engine.get_state_size_bytes() < 12 << 20
    assert "Evicted" in caplog.text
    restored_engine, _ = run_limited_service(data=data, memory_mb=8000)
    assert set(restored_engine.get_series_names()) == set(engine.get_series_names())


@pytest.mark.parametrize("lowered", [{"max_series": 100}, {"memory_mb": 80}], ids=str)
def test_restart_with_a_lower_limit_evicts_junk_for_a_new_sensor(tmp_path, lowered):
    run_service(ESTABLISHED[:30] + JUNK, data=str(tmp_path))
    submissions = SENSOR[:1], SENSOR[1:] + ESTABLISHED[30:]
    engine, counts = run_limited_service(*submissions, data=str(tmp_path), **lowered)
    assert counts["sensor"] >= 29 and counts["established"] == 30
    assert len(engine.get_series_names()) < 600


def test_tail_of_an_earlier_version_is_replayed_within_the_budget(tmp_path, monkeypatch):
    run_service(ESTABLISHED + JUNK, data=str(tmp_path), crash=True)
    monkeypatch.setattr(recovery, "ALGORITHM_VERSION", recovery.ALGORITHM_VERSION + 1)
    monkeypatch.setattr(recovery, "read_memory_limit_bytes", lambda: 80 << 20)
    engine, _ = run_limited_service(data=str(tmp_path))
    assert "established" in engine.get_series_names()
    assert engine.get_state_size_bytes() < 12 << 20


def test_expiry_is_logged_once_and_not_on_replay(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    options = {"data": str(tmp_path), "expire_days": 0.01}
    run_limited_service(ESTABLISHED, **options)
    run_limited_service(events=create_ticks(900), crash=True, **options)
    engine, _ = run_limited_service(**options)
    assert not engine.get_series_names()
    assert [message for message in caplog.messages if "expired" in message] == [
        "Series expired on partition 0 (--expire-days): 'established'."
    ]
