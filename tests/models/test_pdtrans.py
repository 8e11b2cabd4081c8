"""PDTrans: training, its decomposition, and serving."""

import itertools
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from support import (
    START_TIME_S,
    build_readings,
    create_engine,
    process_records,
    run_driftband,
    table_to_rows,
)

from driftband.models.pdtrans.network import (
    PDTransNetwork,
    PDTransShape,
    compute_loss,
    encode_calendar,
)
from driftband.models.pdtrans.training import Trainer, WindowDataset
from driftband.models.pdtrans.windows import MIN_CONTEXT_LENGTH, detect_period

pytestmark = pytest.mark.torch

HOUR_S = 3600
SHAPE = PDTransShape(size="small", horizon=12, period=24)


def generate_components(length, seed):
    """Return a trend, a season and noise, each with random parameters."""
    rng, hours = np.random.default_rng(seed), np.arange(length)

    def generate_sinusoid(period):
        return rng.uniform(0.5, 1.5) * np.sin(2 * np.pi * (hours / period + rng.random()))

    trend = 10 + 2 * generate_sinusoid(rng.uniform(300, 600)) + hours * rng.normal(0, 0.002)
    return trend, generate_sinusoid(24) + generate_sinusoid(12) / 2, rng.normal(0, 0.15, length)


def build_hourly_readings(values, series="s"):
    return build_readings(values, series, HOUR_S)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pdtrans")
    table = {f"s{seed}": sum(generate_components(700, seed)) for seed in range(30)}
    pl.DataFrame({"time": START_TIME_S + HOUR_S * np.arange(700), **table}).write_csv(
        directory / "in.csv"
    )
    path = directory / "model.safetensors"
    result = run_driftband(
        "train", "pdtrans", directory / "in.csv", "-o", path, "--epochs", 2, "--horizon", 12
    )
    assert "a season of 24 readings" in result.stderr
    assert f"--forecaster pdtrans:{path}" in result.stdout
    return path


def create_pdtrans_engine(model, **settings):
    return create_engine(forecaster=f"pdtrans:{model}", **settings)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_decomposition_matches_components_of_unseen_series(model, scale):
    trend, season, noise = generate_components(1200, seed=99)
    results = process_records(
        create_pdtrans_engine(model, horizon=12),
        build_hourly_readings(scale * (trend + season + noise)),
    )
    issued = {name: column.reshape(1200, 12) for name, column in results.intervals.items()}
    for step in (1, 12):
        for name, expected in (("trend", trend), ("season", season)):
            reported = issued[name][MIN_CONTEXT_LENGTH:-step, step - 1]
            assert np.corrcoef(reported, expected[MIN_CONTEXT_LENGTH + step :])[0, 1] > 0.9
    component_sum = (issued["trend"] + issued["season"])[MIN_CONTEXT_LENGTH:]
    np.testing.assert_allclose(component_sum, issued["forecast"][MIN_CONTEXT_LENGTH:])
    assert results.scored["covered"][400 * 12 :].mean() == pytest.approx(0.9, abs=0.04)


def test_fallback_forecasts_short_or_constant_series(model):
    values = np.r_[sum(generate_components(200, 1)), np.full(200, 3.0)]
    issued = table_to_rows(
        process_records(create_pdtrans_engine(model), build_hourly_readings(values)).intervals
    )
    sources = [row["forecaster"] for row in issued]
    assert sources == ["builtin"] * 191 + ["pdtrans"] * 200 + ["builtin"] * 9
    assert [row["trend"] is None for row in issued] == [name == "builtin" for name in sources]
    builtin_rows = table_to_rows(
        process_records(create_engine(), build_hourly_readings(values)).intervals
    )
    assert [row["forecast"] for row in issued[:191]] == [
        row["forecast"] for row in builtin_rows[:191]
    ]


def test_sigma_scales_score(model):
    trend, season, noise = generate_components(1000, seed=5)
    values = trend + season + noise * np.where(np.arange(1000) < 750, 1, 8)
    issued = process_records(
        create_pdtrans_engine(model, method="split"), build_hourly_readings(values)
    ).intervals
    width = issued["upper"] - issued["lower"]
    assert width[790:810].mean() > 1.3 * width[700:750].mean()


def test_forecasts_are_independent_of_batching_other_series_and_restarts(model):
    series = [
        build_hourly_readings(sum(generate_components(230, seed)), f"s{seed}") for seed in range(3)
    ]
    records = [record for step_records in zip(*series, strict=True) for record in step_records]
    expected = table_to_rows(
        process_records(create_pdtrans_engine(model, horizon=2), records).intervals
    )
    assert table_to_rows(
        process_records(create_pdtrans_engine(model, horizon=2), series[1]).intervals
    ) == [row for row in expected if row["series"] == "s1"]
    engine, actual, batch_boundaries = (
        create_pdtrans_engine(model, horizon=2),
        [],
        [0, 400, 590, 591, 593, 610, 650, 690],
    )
    for start, end in itertools.pairwise(batch_boundaries):
        saved, engine = engine.get_state(), create_pdtrans_engine(model, horizon=2)
        for name, component in engine.get_state().items():
            component.load(saved[name].array.copy())
        actual += table_to_rows(process_records(engine, records[start:end]).intervals)
    assert actual == expected


def create_trainer(path, seed=0):
    times = [np.arange(250) * HOUR_S * 10**9] * 4
    examples = WindowDataset(times, [sum(generate_components(250, s)) for s in range(4)], SHAPE)
    return Trainer(examples, path, seed, torch.device("cpu"))


def test_resumed_training_equals_uninterrupted_training(tmp_path):
    uninterrupted = list(create_trainer(tmp_path / "whole").run_epochs(4, patience=9))
    first = list(create_trainer(tmp_path / "cut").run_epochs(2, patience=9))
    resumed = create_trainer(tmp_path / "cut")
    resumed.load_checkpoint()
    assert first + list(resumed.run_epochs(4, patience=9)) == uninterrupted
    assert (tmp_path / "cut").read_bytes() == (tmp_path / "whole").read_bytes()
    with pytest.raises(ValueError, match="another seed"):
        create_trainer(tmp_path / "cut", seed=1).load_checkpoint()


def test_early_stopping_keeps_best_model(tmp_path, monkeypatch):
    run, errors, saved_models = create_trainer(tmp_path / "model"), iter([3, 1, 2, 2, 0]), []
    monkeypatch.setattr(run, "_compute_validation_error", lambda: next(errors))
    for _ in run.run_epochs(30, patience=2):
        saved_models.append((tmp_path / "model").read_bytes())
    assert (run.progress.epoch, run.progress.best_epoch) == (4, 2)
    assert saved_models[0] != saved_models[1] == saved_models[3]


def test_training_targets_do_not_overlap_held_out_targets(tmp_path):
    examples = create_trainer(tmp_path / "model").examples
    training_targets, held_out = (
        set((indices[:, None] + np.arange(SHAPE.horizon)).flat)
        for indices in (examples.training, examples.held_out)
    )
    assert held_out
    assert not training_targets & held_out


def test_loss_gradient_reaches_every_weight_at_paper_size():
    network = PDTransNetwork(PDTransShape(size="paper", horizon=24, period=24))
    output = network(
        torch.randn(2, MIN_CONTEXT_LENGTH), torch.from_numpy(encode_calendar(np.arange(2)))
    )
    compute_loss(output, torch.randn(2, 24), torch.randn(2, 24)).backward()
    assert all(weight.grad.abs().sum() > 0 for weight in network.parameters())


@pytest.mark.parametrize("period", [1, 7, 24, 288])
def test_period_is_detected_with_linear_trend(period):
    steps, noise = np.arange(3000), np.random.default_rng(0).normal(0, 0.05, 3000)
    assert detect_period([np.sin(2 * np.pi * steps / period) + steps / 100 + noise], 1e9) == period


def test_random_walk_does_not_change_detected_period():
    walks = np.random.default_rng(0).normal(size=(20, 1200)).cumsum(1)
    day = 5 * np.sin(np.arange(1200) * np.pi / 12)
    assert {detect_period([walk + day], HOUR_S * 1e9) for walk in walks} == {24}
    assert {detect_period([walk], 1e9) for walk in walks} == {1}


def test_invalid_model_or_training_data_error_names_cause(model, tmp_path):
    with pytest.raises(ValueError, match="train it with --horizon 13"):
        create_pdtrans_engine(model, horizon=13)
    (tmp_path / "cut").write_bytes(model.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut"):
        create_pdtrans_engine(tmp_path / "cut")
    for values, cause in ((np.arange(100.0), "216 readings"), (np.ones(300), "are constant")):
        with pytest.raises(ValueError, match=cause):
            WindowDataset([np.arange(len(values))], [values], SHAPE)


def test_missing_torch_error_gives_install_command(model):
    block_torch = "import sys; sys.modules['torch'] = None; import runpy; "
    program = [sys.executable, "-c", block_torch + "runpy.run_module('driftband.streams.cli')"]
    file = model.with_name("in.csv")
    results = (
        subprocess.run([*program, *arguments], capture_output=True, text=True)
        for arguments in (
            ["replay", file, "--forecaster", f"pdtrans:{model}"],
            ["train", "pdtrans", file, "-o", model.with_name("other")],
        )
    )
    for result in results:
        assert result.returncode != 0
        assert "pip install" in result.stderr
        assert "Traceback" not in result.stderr
