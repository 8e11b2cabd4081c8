"""The programs in examples/, run as their docstrings say."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mosquitto
import psutil
import pytest
from broker import find_free_port
from support import REPOSITORY_ROOT, require_dependency, start_server, wait_until

pytestmark = pytest.mark.servers

EXAMPLES = REPOSITORY_ROOT / "examples"


def test_both_subscribers_print_intervals_of_own_forecasts(kafka, prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("DRIFTBAND_BROKER", kafka.address)
    monkeypatch.setenv("DRIFTBAND_PREFIX", prefix)
    with start_server(tmp_path, "--partitions", 2):
        command = [sys.executable, EXAMPLES / "own_forecasts.py"]
        output = subprocess.check_output(command, text=True, timeout=120)
    time, lower, upper = re.fullmatch(r"52.25 for (\S+): (\S+) to (\S+)\n", output).groups()
    assert 44 < float(lower) < 51 < float(upper) < 60

    for name in ("subscribe_aiokafka.py", "subscribe_faust.py"):
        command = [sys.executable, EXAMPLES / name]
        log = tmp_path / f"{name}.log"
        with log.open("w") as file, subprocess.Popen(command, stdout=file, cwd=tmp_path) as process:
            try:
                wait_until(lambda log=log: f"at {time}: " in log.read_text())
                sockets = psutil.Process(process.pid).net_connections()
                assert psutil.CONN_LISTEN not in [socket.status for socket in sockets]
            finally:
                process.kill()


def test_fault_sent_over_mqtt_reaches_alertmanager():
    require_dependency(mosquitto.EXECUTABLE, mosquitto.INSTALL_HINT)
    alertmanager_path = shutil.which("alertmanager") or shutil.which("prometheus-alertmanager")
    require_dependency(alertmanager_path, "needs Alertmanager")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "MQTT_PORT": str(find_free_port()),
        "ALERTMANAGER_PORT": str(find_free_port()),
    }
    script = EXAMPLES / "mqtt_to_alertmanager/run.sh"
    assert '"series":"fan7/vibration"' in subprocess.check_output(
        script, env=environment, text=True
    )
