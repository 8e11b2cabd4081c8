"""The service's lifecycle, in process: supervision of background tasks, and readiness."""

import asyncio
import tempfile

import aiohttp
import pytest
from service_support import encode_records, generate_random_walks, run_service
from support import build_readings

from driftband.streams.app import serve as serve_module
from driftband.streams.app.serve import ServeSettings, create_transport, run_until_signal
from driftband.streams.connectors import alertmanager
from driftband.streams.connectors.model_watcher import _ModelWatcher, run_model_watcher
from driftband.streams.runtime import service as service_module
from driftband.streams.runtime.background_task import run_background_task
from driftband.streams.runtime.service import Service
from driftband.streams.skip_counters import DROPPED_OUTPUT, SKIPPED_INPUT
from driftband.streams.transports.embedded.transport import TEMPORARY_DATA
from driftband.streams.web.server import DASHBOARD_ADDRESS
from driftband.streams.web.worker_rpc import WorkerRpc

TOKEN = "a-token-of-enough-length"
TIMEOUT_S = 120


@pytest.fixture(autouse=True)
def keep_garbage_collector_unfrozen(monkeypatch):
    monkeypatch.setattr(serve_module.gc, "freeze", lambda: None)


async def raise_error(*_):
    await asyncio.sleep(0.05)
    raise KeyError("injected")


async def wait_until(condition):
    async with asyncio.timeout(TIMEOUT_S):
        while not condition():
            await asyncio.sleep(0.01)


def run_scenario(check_service, **options):
    """Run `check_service(service, get_page)` beside a whole embedded service, then stop it."""

    async def run_and_stop(service):
        async with aiohttp.ClientSession(DASHBOARD_ADDRESS.get()) as session:

            async def get_page(path, **headers):
                async with session.get(path, headers=headers) as response:
                    return response.status, await response.text()

            await check_service(service, get_page)
        service.stopping.set()

    def start_scenario(service):
        return run_background_task(run_and_stop(service))

    settings = ServeSettings.from_flat(**{"data": TEMPORARY_DATA, "port": 0} | options)
    asyncio.run(asyncio.wait_for(run_until_signal(settings, start_scenario), TIMEOUT_S))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (alertmanager.AlertmanagerNotifier, "run"),
        (alertmanager, "_share_cohort_alerts"),
        (WorkerRpc, "run_query_loop"),
        (WorkerRpc, "run_reply_loop"),
    ],
)
def test_exception_in_a_background_task_stops_the_service(monkeypatch, owner, name):
    monkeypatch.setattr(alertmanager.AlertmanagerNotifier, "run", lambda self: self.stopping.wait())
    monkeypatch.setattr(owner, name, raise_error)
    settings = ServeSettings.from_flat(
        data=TEMPORARY_DATA, port=0, alertmanager=("http://127.0.0.1:9093",)
    )

    async def serve_until_failure():
        task = asyncio.create_task(run_until_signal(settings))
        await asyncio.sleep(0)  # The kernels are loaded before the timeout starts.
        await asyncio.wait([task], timeout=30)
        assert task.done()
        await task

    with pytest.raises(KeyError, match="injected"):
        asyncio.run(serve_until_failure())


def test_exception_in_the_model_watcher_stops_the_service(monkeypatch, tmp_path):
    monkeypatch.setattr(_ModelWatcher, "watch_file", raise_error)
    settings = ServeSettings.from_flat(data=TEMPORARY_DATA)
    watched_settings = settings.engine.model_copy(
        update={"model": tmp_path / "model", "weights": b""}
    )

    async def run_watcher():
        async with run_model_watcher(Service(create_transport(settings)), watched_settings):
            await asyncio.sleep(5)

    with pytest.raises(KeyError, match="injected"):
        asyncio.run(run_watcher())


def test_exception_of_the_block_is_raised_unwrapped_after_the_task_has_finished():
    events = []

    async def run_block():
        stop_requested = asyncio.Event()

        async def flush_on_request():
            await stop_requested.wait()
            await asyncio.sleep(0.01)
            events.append("flushed")

        async with run_background_task(flush_on_request(), stop_requested.set):
            raise OSError("from the block")

    with pytest.raises(OSError, match="from the block"):
        asyncio.run(run_block())
    assert events == ["flushed"]


def test_task_that_awaits_a_cancelled_future_is_a_failure():
    async def await_cancelled_future():
        future = asyncio.Future()
        future.cancel()
        await future

    async def run_block():
        async with run_background_task(await_cancelled_future()):
            await asyncio.sleep(5)

    with pytest.raises(RuntimeError, match="await_cancelled_future was cancelled"):
        asyncio.run(run_block())


def test_failure_is_reported_with_its_cause_until_it_clears():
    async def check_service(service, get_page):
        authorization = {"Authorization": f"Bearer {TOKEN}"}
        service.transport.failures["mqtt"] = 'no "broker"'
        assert await get_page("/readyz", **authorization) == (503, 'not ready\nmqtt: no "broker"\n')
        assert await get_page("/readyz") == (503, "not ready\nmqtt\n")
        _, metrics = await get_page("/metrics", **authorization)
        assert "driftband_ready 0.0" in metrics
        assert r'driftband_failure{cause="no \"broker\"",component="mqtt"} 1.0' in metrics
        del service.transport.failures["mqtt"]
        assert await get_page("/readyz") == (200, "ready\n")
        _, metrics = await get_page("/metrics", **authorization)
        assert "driftband_ready 1.0" in metrics and "driftband_failure{" not in metrics

    run_scenario(check_service, token=TOKEN)


def test_skipped_input_and_dropped_output_are_exported(monkeypatch):
    monkeypatch.setitem(SKIPPED_INPUT.counts, "not_finite", 7)
    monkeypatch.setitem(DROPPED_OUTPUT.counts, "too_large", 3)

    async def check_service(_, get_page):
        _, metrics = await get_page("/metrics")
        assert 'driftband_skipped_total{reason="not_finite"} 7.0' in metrics
        assert 'driftband_mqtt_dropped_total{reason="too_large"} 3.0' in metrics

    run_scenario(check_service)


def test_service_writes_only_to_its_data_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.chdir(tmp_path)

    async def check_service(service, _):
        published = []
        service.listeners.append(published.append)
        await service.transport.submit_readings(encode_records(generate_random_walks(1, 3)))
        await wait_until(lambda: published)

    run_scenario(check_service, data="state")
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_stalled_cycle_is_not_ready(monkeypatch):
    async def check_service(service, get_page):
        publish, resume = service.transport.publish, asyncio.Event()

        async def publish_after_resume(results):
            await resume.wait()
            return await publish(results)

        service.transport.publish = publish_after_resume
        await service.transport.submit_readings(encode_records(generate_random_walks(1, 3)))
        with monkeypatch.context() as patch:
            patch.setattr(service_module, "STALL_TIMEOUT_S", 0.5)
            await asyncio.sleep(1)
            await wait_until(service.get_failures)
            status, text = await get_page("/readyz")
            assert status == 503 and "no processing cycle has completed" in text
            resume.set()
            await wait_until(lambda: not service.get_failures())

    run_scenario(check_service)


def test_end_of_input_publishes_held_readings_once(tmp_path):
    readings = build_readings(range(62))
    # The swap makes the series wait for missing readings, so the last one is held.
    records = [*readings[:50], readings[51], readings[50], *readings[52:60], readings[61]]
    outputs = run_service(records, crash=True, data=str(tmp_path))
    assert outputs["adjustments"][-1]["value"] == 61
    assert not run_service(data=str(tmp_path))["adjustments"]
