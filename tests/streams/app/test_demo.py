import json
from itertools import islice

import yaml
from support import REPOSITORY_ROOT, create_engine, process_records, run_driftband

from driftband.streams.app.demo import STEP_INTERVAL_S
from driftband.streams.app.sample_feed import HISTORY_STEPS, generate_sample_feed


def test_demo_prints_series_and_dashboard_url_and_writes_no_files(tmp_path):
    output = run_driftband("demo", "--seconds", 3, cwd=tmp_path).stdout
    assert "simulated/line-1/pump-pressure" in output
    assert "real/water-flow" in output
    assert "Dashboard: http://127.0.0.1:" in output
    assert not list(tmp_path.iterdir())


def test_sample_fault_fires_and_resolves_within_45_seconds():
    steps = islice(generate_sample_feed(), HISTORY_STEPS + round(45 / STEP_INTERVAL_S))
    records = [
        json.dumps(record, default=lambda time: time.isoformat())
        for step in steps
        for record in step
    ]
    alerts = process_records(create_engine(), list(map(str.encode, records))).alerts
    simulated = [alert for alert in alerts if alert["series"].startswith("simulated/")]
    assert {alert["series"] for alert in simulated} == {"simulated/line-2/fan-vibration"}
    assert [alert["state"] for alert in simulated if alert["kind"] == "error_shift"] == [
        "firing",
        "resolved",
    ]


def test_compose_publishes_ports_on_loopback_only():
    services = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)
