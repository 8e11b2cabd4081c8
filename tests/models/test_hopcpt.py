"""HopCPT: training, serving without torch, and model replacement."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from hopcpt_support import MODEL_SHAPE, create_random_network, save_random_model
from numpy.testing import assert_array_equal
from service_support import run_service
from support import (
    build_readings,
    create_engine,
    process_records,
    run_driftband,
    table_to_rows,
    wait_until,
)
from web_support import start_web_worker

from driftband.models.hopcpt.attention import create_memory_dtype, run_backtest
from driftband.models.hopcpt.inputs import ResidualExamples
from driftband.models.hopcpt.model import HopCPTModel
from driftband.models.hopcpt.training import TrainingConfig, train_network
from driftband.models.model_file import ModelFile, pack_model
from driftband.streams.schema.events import ControlEvent

pytestmark = pytest.mark.torch


def generate_records(length, seed=0, series="s"):
    """Return records whose errors are ten times as large when the feature `wind` is 1."""
    noise, useless, draw = np.random.default_rng(seed).normal(size=(3, length))
    return [
        record | {"forecast": 0.0, "features": {"wind": float(wind), "useless": other}}
        for record, wind, other in zip(
            build_readings(noise * np.where(draw > 0, 10, 1), series),
            draw > 0,
            useless,
            strict=True,
        )
    ]


def build_network_inputs(records):
    values = np.array([record["value"] for record in records])
    features = [list(record["features"].values()) for record in records]
    return np.c_[0 * values, np.r_[np.nan, values[:-1]], features].astype(np.float32), values


def create_hopcpt_engine(model, **settings):
    return create_engine(method="hopcpt", model=model, **settings)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hopcpt")
    records = [record for seed in range(4) for record in generate_records(400, seed, f"s{seed}")]
    pl.DataFrame(records).unnest("features").write_csv(directory / "in.csv")
    result = run_driftband(
        "train", "hopcpt", directory / "in.csv", "-o", directory / "model", "--steps", 200
    )
    assert "step 200: validation" in result.stderr
    assert "with 2 features" in result.stdout
    return directory / "model"


def test_trained_model_adapts_to_new_series_at_any_alpha(model):
    records = generate_records(3000, seed=99)
    table = process_records(create_hopcpt_engine(model, alpha=(0.02, 0.3)), records).scored
    windy = np.array([record["features"]["wind"] for record in records[1000:]]) > 0
    covered, lower, upper = (table[n].reshape(-1, 2)[1000:] for n in ("covered", "lower", "upper"))
    for mask, deviation in ((windy, 10), (~windy, 1)):
        assert covered[mask].mean(0) == pytest.approx([0.98, 0.7], abs=0.06)
        assert np.median((upper - lower)[mask, 1]) == pytest.approx(2.07 * deviation, rel=0.25)
    assert (np.diff(upper) <= 0).all()
    assert (np.diff(lower) >= 0).all()


def test_kernel_bounds_match_network_attention_quantiles(tmp_path):
    records, network = generate_records(200), create_random_network(0)
    issued = process_records(
        create_hopcpt_engine(save_random_model(tmp_path / "m", 0), alpha=(0.2,)), records
    ).intervals
    inputs, values = build_network_inputs(records)
    for index in range(10, 200):
        past_indices = list(range(max(index - MODEL_SHAPE.memory, 0), index))
        window = torch.from_numpy(inputs[[index, *past_indices]]).nan_to_num()
        weights = network.compute_attention(window[None], 1)[0, 0, 1:].tolist()
        pairs, test_weight = (
            sorted(zip(values[past_indices], weights, strict=True)),
            1 / len(past_indices),
        )
        for side, ordered_pairs in (("lower", pairs), ("upper", pairs[::-1])):
            masses = np.cumsum([weight for _, weight in ordered_pairs]) + test_weight
            first, last = np.searchsorted(masses / (1 + test_weight), [0.1 - 1e-4, 0.1 + 1e-4])
            assert issued[side][index] in [value for value, _ in ordered_pairs[first : last + 1]]


def test_validation_matches_serving_and_ignores_later_steps(tmp_path):
    records, path = generate_records(300), save_random_model(tmp_path / "m", 0)
    issued = process_records(create_hopcpt_engine(path), records).intervals
    memory, (inputs, values) = (
        np.zeros(1, create_memory_dtype(MODEL_SHAPE))[0],
        build_network_inputs(records),
    )
    values[250:] += 1000
    encoder = HopCPTModel.from_bytes(path.read_bytes()).encoder
    offsets = run_backtest(encoder, memory, inputs, values, np.ones(300, bool), np.r_[0.1])
    assert_array_equal(offsets[:251, 0], np.c_[issued["lower"], issued["upper"]][:251])


def test_training_is_deterministic_for_seed():
    def train_model(seed):
        series, config = (
            [ResidualExamples(*build_network_inputs(generate_records(200)))],
            TrainingConfig(60, 0.03, 0.1, seed, "cpu"),
        )
        return train_network(series, MODEL_SHAPE, config, lambda *_: None).model.to_bytes()

    assert train_model(1) == train_model(1) != train_model(2)


def test_feedback_maintains_coverage_with_growing_errors(model):
    values = np.random.default_rng(0).normal(size=6000) * 1.002 ** np.arange(6000)
    records = [record | {"forecast": 0.0} for record in build_readings(values)]
    without_feedback, with_feedback = (
        process_records(create_hopcpt_engine(model, feedback=f), records).scored
        for f in (False, True)
    )
    assert without_feedback["covered"].mean() < 0.85
    assert with_feedback["covered"].mean() == pytest.approx(0.9, abs=0.012)


def test_forecast_sd_scales_band(model):
    records = [record | {"forecast_sd": 1} for record in generate_records(100)]
    unscaled, doubled = (
        process_records(
            create_hopcpt_engine(model), [*records[:-1], records[-1] | {"forecast_sd": sd}]
        ).intervals
        for sd in (1, 2)
    )
    assert doubled["upper"][-1] == 2 * unscaled["upper"][-1] > 0


def test_serving_does_not_import_torch(model):
    block_torch = "import sys; sys.modules['torch'] = None; import runpy; "
    program = [sys.executable, "-c", block_torch + "runpy.run_module('driftband.streams.cli')"]
    arguments = ["replay", model.with_name("in.csv"), "--method", "hopcpt", "--model", model]
    assert "1,600 readings accepted" in subprocess.check_output([*program, *arguments], text=True)


def test_replacement_model_reuses_stored_steps(tmp_path):
    old, new, records = (
        save_random_model(tmp_path / "old", 0),
        save_random_model(tmp_path / "new", 1),
        generate_records(300),
    )
    always_old, always_new = (
        table_to_rows(process_records(create_hopcpt_engine(m), records).intervals)
        for m in (old, new)
    )
    engine = create_hopcpt_engine(old)
    process_records(engine, records[:200])
    engine.apply_event(ControlEvent("model", new.read_bytes()))
    assert (
        table_to_rows(process_records(engine, records[200:]).intervals)
        == always_new[200:]
        != always_old[200:]
    )


@pytest.mark.parametrize("crash", [False, True])
def test_restart_replays_each_batch_with_its_original_model(tmp_path, crash):
    first, second, records = (
        save_random_model(tmp_path / "1", 0),
        save_random_model(tmp_path / "2", 1),
        generate_records(180),
    )
    settings = {"method": "hopcpt", "feedback": True, "data": str(tmp_path / "data")}
    engine, expected, actual = create_hopcpt_engine(first, feedback=True), [], []
    for start, model, successor in ((0, first, second), (60, second, first), (120, first, first)):
        batch, event = records[start : start + 60], ControlEvent("model", successor.read_bytes())
        actual += run_service(batch, crash, [event], model=model, **settings)["intervals"]
        expected += table_to_rows(process_records(engine, batch).intervals)
        engine.apply_event(event)
    assert actual == expected


@pytest.mark.servers
def test_service_reloads_model_file_and_ignores_invalid_one(tmp_path):
    path, log, records = (
        save_random_model(tmp_path / "m", 0),
        tmp_path / "serve.log",
        generate_records(300),
    )
    settings = {"method": "hopcpt", "model": path, "data": str(tmp_path / "data")}
    with start_web_worker(
        tmp_path, "--port", 0, *(f"--{k}={v}" for k, v in settings.items())
    ) as worker:
        worker.post(records[:100])
        for write_invalid_model, message in (
            (lambda: path.write_bytes(b"half a file"), "is damaged"),
            (
                lambda: save_random_model(path, 1, MODEL_SHAPE._replace(memory=99)),
                "differs from the old in its memo",
            ),
        ):
            write_invalid_model()
            wait_until(lambda message=message: message in log.read_text())
        save_random_model(path, 1)
        wait_until(lambda: "Loading the new model" in log.read_text())
        worker.post(records[100:200])
    # This run does not reload the file, so it uses the model in the saved state.
    actual = run_service(records[200:], **settings)["intervals"]
    assert (
        actual[-100:]
        == table_to_rows(process_records(create_hopcpt_engine(path), records).intervals)[200:]
    )


def test_invalid_model_error_names_cause(tmp_path):
    valid_bytes = save_random_model(tmp_path / "m", 0).read_bytes()
    shape, encoder = HopCPTModel.from_bytes(valid_bytes)
    for data, cause in (
        (valid_bytes[:-9], "damaged"),
        (bytes(600_000), "too large"),
        (valid_bytes.replace(b'format\\":1', b'format\\":7'), "has format 7"),
        (pack_model("pdtrans", 1, ModelFile({}, {})), "is a pdtrans model"),
        (HopCPTModel(shape._replace(lags=2), encoder).to_bytes(), "sizes do not agree"),
        (HopCPTModel(shape, encoder._replace(bias=encoder.bias * np.nan)).to_bytes(), "not finite"),
    ):
        (tmp_path / "m").write_bytes(data)
        with pytest.raises(ValueError, match=cause):
            create_hopcpt_engine(tmp_path / "m")


@pytest.mark.parametrize(
    ("length", "device", "cause"), [(99, "cpu", "100 or more"), (200, "abacus", "device 'abacus'")]
)
def test_invalid_training_input_error_names_cause(length, device, cause):
    series = [ResidualExamples(*build_network_inputs(generate_records(length)))]
    with pytest.raises(ValueError, match=cause):
        train_network(series, MODEL_SHAPE, TrainingConfig(1, 0.01, 0.0, 0, device), print)
