"""Input construction, timing and output that all benchmarks share."""

import os
import sys
import time
from pathlib import Path

import numpy as np

from driftband.streams.codecs.record_decoder import decode_records
from driftband.streams.schema.records import Records, SparseFeatures

REFERENCE_DIRECTORY = Path(os.environ.get("DRIFTBAND_SHARED", Path(__file__).parents[2] / "shared"))
DRIFTBAND_COMMAND = (sys.executable, "-m", "driftband.streams.cli")


def get_reference_path(name):
    """Return the path of the reference file `name`. If it is missing, skip the benchmark."""
    path = REFERENCE_DIRECTORY / name
    if not path.exists():
        print(f"Skipped: {path} does not exist. Set DRIFTBAND_SHARED to the reference data.")
        sys.exit()
    return path


def build_records(series_names, time_ns, value, forecast=np.nan, cohort=None):
    """Return one record per name, with horizon 1. Scalar arguments apply to every record."""
    count = len(series_names)
    return Records(
        message_index=np.arange(count),
        series=series_names,
        time=np.full(count, time_ns, np.int64),
        arrival=np.full(count, time_ns, np.int64),
        value=np.full(count, value, float),
        forecast=np.full(count, forecast, float),
        horizon=np.ones(count, np.int64),
        features=SparseFeatures.create_empty(count),
        cohort=[cohort] * count if cohort else None,
    )


def decode_payloads(payloads):
    """Return the arguments of `Engine.process_records` for native JSON `payloads`."""
    return decode_records(payloads, np.zeros(len(payloads), np.int64))


def measure_cpu_seconds(function, *arguments):
    """Return the CPU time of `function(*arguments)`, summed over all threads."""
    start_s = time.process_time()
    function(*arguments)
    return time.process_time() - start_s


def compute_geometric_mean(numbers):
    return float(np.exp(np.mean(np.log(list(numbers)))))


def print_table(title, header, rows):
    """Print `rows` as a Markdown table, with three significant digits for floats."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
