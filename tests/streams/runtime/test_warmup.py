"""No kernel is compiled on the event loop of a running service."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.servers


def find_blocking_kernels(data_directory, **options):
    settings = json.dumps({"data": str(data_directory)} | options)
    command = [sys.executable, Path(__file__).with_name("compile_probe.py"), settings]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "tqa-b", "horizon": 3, "joint": "copula", "alpha": [0.1, 0.2]},
        {"method": "ncp", "score": "aps", "forecaster": "river:linear_model.LinearRegression()"},
        {"method": "aci", "forecaster": "last", "zone": "Europe/Paris"},
    ],
    ids=lambda options: options.get("method", "auto"),
)
def test_no_record_kind_or_format_compiles_on_the_event_loop(tmp_path, options):
    assert find_blocking_kernels(tmp_path, **options) == []
    if not options:  # The second run restores the first one's tail, as after a rebalance.
        assert find_blocking_kernels(tmp_path) == []


@pytest.mark.torch
def test_new_hopcpt_model_does_not_compile_on_the_event_loop(tmp_path):
    from hopcpt_support import save_random_model

    model_path = save_random_model(tmp_path / "model", seed=0)
    save_random_model(tmp_path / "model.next", seed=1)
    assert find_blocking_kernels(tmp_path, method="hopcpt", model=str(model_path)) == []
