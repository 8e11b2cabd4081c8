"""Records state as a released version stores it, for the tests that every later version opens it.

    python tools/record_fixtures.py PATH/TO/RELEASED/driftband tests/fixtures/format_N

It uses only the command line. Each case becomes `NAME.state` (or the data directory `NAME/`) and
`NAME.json.xz`, which holds the settings, the records that follow, and the release's own
adjustments for them.
"""

import json
import lzma
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

type Record = dict[str, Any]

START_S, STEP_S = 1_750_000_000, 3600
HISTORY_STEPS, TOTAL_STEPS = 300, 360
TAIL_STEPS = 20
METHODS = ("auto", "split", "enbpi", "nexcp", "aci", "pid", "cohort", "tqa-b", "tqa-e", "ncp")
USER_FORECASTER = """\
import numpy as np

from driftband.conformal.rows import Rows, record
from driftband.models.forecaster import Forecaster, Forecasts


class Smooth(Forecaster):
    def __init__(self):
        self.series = Rows(record(level="f8", count="i8"))

    def forecast_many(self, readings, horizon):
        series = self.series.reach(readings.slot.max(initial=-1) + 1)
        forecasts = np.empty((len(readings.slot), horizon))
        for index, (slot, value) in enumerate(zip(readings.slot, readings.value, strict=True)):
            state = series[slot]
            state["count"] += 1
            state["level"] += max(0.2, 1 / state["count"]) * (value - state["level"])
            forecasts[index] = state["level"]
        return Forecasts(forecasts)
"""


def compute_signal(step: int) -> float:
    return round(20 + 3 * float(np.sin(step * np.pi / 12)), 3)


def create_reading(step: int, series: str, noise: float) -> Record:
    value = round(compute_signal(step) + noise, 3)
    return {"series": series, "time": START_S + step * STEP_S, "value": value}


def create_plain_records(step: int, random: np.random.Generator) -> list[Record]:
    return [create_reading(step, series, random.normal(0, 0.5)) for series in "ab"]


def create_feature_records(step: int, random: np.random.Generator) -> list[Record]:
    load = round(random.normal(), 3)
    reading = create_reading(step, "a", load + random.normal(0, 0.2))
    return [reading | {"forecast": compute_signal(step), "features": {"load": load}}]


def create_forecast_records(step: int, random: np.random.Generator) -> list[Record]:
    """Return a value, then the user's forecasts for the next two steps."""
    forecasts = [
        {
            "series": "a",
            "time": START_S + (step + horizon) * STEP_S,
            "horizon": horizon,
            "forecast": compute_signal(step + horizon),
            "forecast_lower": compute_signal(step + horizon) - 1,
            "forecast_upper": compute_signal(step + horizon) + 2,
        }
        for horizon in (1, 2)
    ]
    return [create_reading(step, "a", random.normal(0, 0.5)), *forecasts]


def create_label_records(step: int, random: np.random.Generator) -> list[Record]:
    """Return a classifier's output, and the label for the output of two steps before."""
    embedding = np.eye(3)[step * step % 7 % 3] + random.normal(0, 0.6, 3)
    probabilities = np.exp(2 * embedding) / np.exp(2 * embedding).sum()
    output = {
        "series": "a",
        "time": START_S + step * STEP_S,
        "probabilities": dict(zip("xyz", probabilities.round(4).tolist(), strict=True)),
        "embedding": embedding.round(3).tolist(),
    }
    label = {"series": "a", "time": output["time"] - 2 * STEP_S}
    return [output, label | {"label": "xyz"[(step - 2) ** 2 % 7 % 3]}][: 1 if step < 2 else 2]


def create_faulty_records(step: int, random: np.random.Generator) -> list[Record]:
    """Return readings of a cohort of six and of one other series. Their noise rises twentyfold."""
    noise_sd = 10 if step > HISTORY_STEPS - 12 else 0.5
    return [
        {
            "series": f"s{index}",
            "cohort": "pumps" if index < 6 else "fan",
            "time": START_S + 5 * step + second,
            "value": round(random.normal(20, noise_sd), 3),
        }
        for second in range(5)
        for index in range(7)
    ]


type RecordFactory = Callable[[int, np.random.Generator], list[Record]]
HOPCPT = {"method": "hopcpt", "model": "hopcpt.safetensors"}
CASES: dict[str, tuple[RecordFactory, dict[str, Any]]] = {
    **{f"method_{method}": (create_plain_records, {"method": method}) for method in METHODS},
    "method_hopcpt": (create_plain_records, HOPCPT),
    "forecaster_last": (create_plain_records, {"forecaster": "last"}),
    "forecaster_river": (
        create_plain_records,
        {"forecaster": "river:linear_model.LinearRegression()"},
    ),
    "forecaster_pdtrans": (create_plain_records, {"forecaster": "pdtrans:pdtrans.safetensors"}),
    "forecaster_python": (create_plain_records, {"forecaster": "python:smooth.py:Smooth"}),
    "joint_bands": (create_plain_records, {"horizon": 3, "joint": "copula", "alpha": [0.1, 0.2]}),
    "features": (create_feature_records, {}),
    "pending_forecasts": (create_forecast_records, {"horizon": 2}),
    "label_sets": (create_label_records, {}),
    "firing_alerts": (create_faulty_records, {}),
    "killed_auto": (create_plain_records, {"horizon": 2}),
    "killed_hopcpt": (create_plain_records, HOPCPT),
}


class Recorder:
    """Runs the release at `executable` in `output_directory`, with files in `scratch_directory`."""

    def __init__(self, executable: Path, output_directory: Path, scratch_directory: Path) -> None:
        self.executable, self.output_directory = executable, output_directory
        self.input_path = scratch_directory / "input.jsonl"
        self.output_path = scratch_directory / "output.jsonl"

    def run_command(self, command: list[str], records: list[Record], *flags: object) -> None:
        self.input_path.write_text("".join(json.dumps(record) + "\n" for record in records))
        arguments = [self.executable, *command, self.input_path, *map(str, flags)]
        subprocess.run(arguments, cwd=self.output_directory, check=True, capture_output=True)

    def replay_records(self, records: list[Record], *flags: object) -> list[Record]:
        self.run_command(["replay"], records, "-o", self.output_path, *flags)
        return [json.loads(line) for line in self.output_path.read_text().splitlines()]

    def train_models(self) -> None:
        records = generate_records(create_plain_records, range(800))
        hopcpt_flags = "--memory 50 --steps 20 -o hopcpt.safetensors"
        self.run_command(["train", "hopcpt"], records, *hopcpt_flags.split())
        pdtrans_flags = "--horizon 1 --period 24 --epochs 1 -o pdtrans.safetensors"
        self.run_command(["train", "pdtrans"], records, *pdtrans_flags.split())
        (self.output_directory / "pdtrans.safetensors.checkpoint").unlink()
        (self.output_directory / "smooth.py").write_text(USER_FORECASTER)

    def record_case(self, name: str, factory: RecordFactory, settings: dict[str, Any]) -> None:
        flags = [
            f"--{key}={value}"
            for key, values in settings.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        history = generate_records(factory, range(HISTORY_STEPS))
        following = generate_records(factory, range(HISTORY_STEPS, TOTAL_STEPS))
        state_path = self.output_directory / f"{name}.state"
        scored_count = len(self.replay_records(history, *flags, "--save-state", state_path))
        if name.startswith("killed"):
            checkpointed = generate_records(factory, range(HISTORY_STEPS - TAIL_STEPS))
            self.replay_records(checkpointed, *flags, "--save-state", state_path)
            self.serve_and_kill(name, history[len(checkpointed) :], state_path, flags)
            state_path.unlink()
        adjustments = self.replay_records(history + following, *flags)[scored_count:]
        case = {"settings": settings, "records": following, "adjustments": adjustments}
        (self.output_directory / f"{name}.json.xz").write_bytes(
            lzma.compress(json.dumps(case).encode())
        )

    def serve_and_kill(
        self, name: str, tail: list[Record], state_path: Path, flags: list[str]
    ) -> None:
        """Leave a data directory whose journal holds `tail` and a clock tick."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        arguments = [f"--data={name}", f"--port={port}", f"--load-state={state_path}", *flags]
        with subprocess.Popen(
            [self.executable, "serve", *arguments],
            cwd=self.output_directory,
            stderr=subprocess.PIPE,
        ) as process:
            next(line for line in process.stderr or () if b"Ready" in line)
            url, headers = f"http://127.0.0.1:{port}/readings", {"Content-Type": "application/json"}
            urllib.request.urlopen(urllib.request.Request(url, json.dumps(tail).encode(), headers))
            time.sleep(8)
            process.kill()
        # Merge the write-ahead log into the database, so that the fixture is small.
        with closing(sqlite3.connect(self.output_directory / name / "journal.sqlite")) as journal:
            assert journal.execute("SELECT * FROM facts").fetchall(), "the tail has no event"


def generate_records(factory: RecordFactory, steps: range) -> list[Record]:
    return [record for step in steps for record in factory(step, np.random.default_rng(step))]


def main() -> None:
    executable, output_directory = (Path(argument).absolute() for argument in sys.argv[1:])
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch_directory:
        recorder = Recorder(executable, output_directory, Path(scratch_directory))
        recorder.train_models()
        for name, (factory, settings) in CASES.items():
            recorder.record_case(name, factory, settings)


if __name__ == "__main__":
    main()
