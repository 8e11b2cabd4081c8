"""`replay`: CPU time per reading by file format, and elapsed time and memory by file length."""

import gzip
import io
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from driftband.streams.offline.replay import ReplaySettings, replay_file

from .common import measure_cpu_seconds, print_table

READING_COUNT = 200_000
FILE_SIZES = ((1, "csv"), (5000, "csv"), (20_000, "csv"), (20_000, "parquet"))
"""Pairs of the number of steps of 100 series, and the file format."""
RFC_3339 = "%Y-%m-%dT%H:%M:%SZ"
# VmHWM is the peak since `exec`. `getrusage` would include the parent's memory.
PEAK_MEMORY_SCRIPT = """import atexit, re, sys
from driftband.streams.cli import main
def print_peak_memory():
    if sys.platform == "linux":
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
atexit.register(print_peak_memory)
main()"""


def generate_random_walks(series_count, step_count):
    values = np.random.default_rng(0).normal(size=(step_count, series_count)).cumsum(0).round(3)
    time_s = pl.Series(1_750_000_000 + 600 * np.arange(step_count).repeat(series_count))
    names = pl.Series([f"sensor-{index}" for index in range(series_count)])
    return pl.DataFrame(
        {
            "series": names.gather(np.tile(np.arange(series_count), step_count)),
            "time": pl.from_epoch(time_s).dt.replace_time_zone("UTC"),
            "value": values.ravel(),
        }
    )


def encode_input_files(table):
    """Yield the name and contents of each input format, for the readings in `table`."""
    text_table = table.with_columns(pl.col("time").dt.strftime(RFC_3339))
    yield "JSON Lines", text_table.write_ndjson().encode()
    yield "JSON Lines, gzip", gzip.compress(text_table.write_ndjson().encode(), 1)
    yield "JSON Lines, newest first", text_table.reverse().write_ndjson().encode()
    yield "JSON array", text_table.write_json().encode()
    yield "CSV", text_table.write_csv().encode()
    yield "CSV, every cell quoted", text_table.write_csv(quote_style="always").encode()
    yield "CSV, newest first", text_table.reverse().write_csv().encode()
    yield "CSV, wide", text_table.pivot("series", index="time").write_csv().encode()
    european_text = table.select(
        "series",
        "value",
        date=pl.col("time").dt.strftime("%d.%m.%Y"),
        time=pl.col("time").dt.time(),
    ).write_csv(separator=";", decimal_comma=True, time_format="%T")
    yield "CSV, UTF-16, decimal commas, day first", european_text.encode("utf-16")
    buffer = io.BytesIO()
    table.write_parquet(buffer)
    yield "Parquet", buffer.getvalue()


def measure_formats(directory, table):
    """Return CPU µs per reading, by input format and output format."""
    input_path = directory / "in"
    settings = ReplaySettings.from_flat()

    def replay_input(output_path):
        assert replay_file(input_path, output_path, settings).reading_count == len(table)

    times_us = {}
    for input_format, contents in encode_input_files(table):
        input_path.write_bytes(contents)
        output_names = {"JSON Lines": "out.jsonl"}
        if input_format == "JSON Lines":
            output_names |= {"CSV": "out.csv", "Parquet": "out.parquet"}
        for output_format, output_name in output_names.items():
            cpu_s = measure_cpu_seconds(replay_input, directory / output_name)
            times_us[input_format, output_format] = cpu_s / len(table) * 1e6
    return times_us


def measure_script(script, *arguments):
    """Run `script` in a new process. Return elapsed seconds, and the peak MB if it prints one."""
    command = [sys.executable, "-c", script, *arguments]
    start_s = time.perf_counter()
    output = subprocess.run(command, capture_output=True, check=True).stdout
    elapsed_s = time.perf_counter() - start_s
    return elapsed_s, int(output.split()[-1]) // 1024 if output else ""


def compare_formats(directory):
    measure_formats(directory, generate_random_walks(2, 300))  # Loads the kernels.
    many_us = measure_formats(directory, generate_random_walks(200, READING_COUNT // 200))
    single_us = measure_formats(directory, generate_random_walks(1, READING_COUNT))
    print_table(
        f"CPU µs per reading, over {READING_COUNT:,} readings",
        ["Input", "Output", "200 series", "One series"],
        [(*formats, many_us[formats], single_us[formats]) for formats in many_us],
    )


def compare_lengths(directory):
    rows = [("Baseline: import Numba and Polars", *measure_script("import numba, polars"))]
    input_path = directory / "in"
    for step_count, suffix in FILE_SIZES:
        getattr(generate_random_walks(100, step_count), f"write_{suffix}")(input_path)
        arguments = ("replay", input_path, "-o", directory / f"out.{suffix}")
        name = f"{100 * step_count:,} readings, {suffix} in and out"
        rows.append((name, *measure_script(PEAK_MEMORY_SCRIPT, *arguments)))
    print_table("The whole command, on 100 series", ["Run", "Seconds", "Peak MB"], rows)


def main():
    logging.getLogger("driftband").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        compare_formats(Path(directory))
        compare_lengths(Path(directory))
