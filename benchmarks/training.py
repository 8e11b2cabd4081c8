"""Trains a model through the command line."""

import resource
import subprocess
import sys

from .common import DRIFTBAND_COMMAND


def train_model(kind, table, directory, *flags):
    """Run `driftband train KIND` on `table`. Return the model's path and the CPU seconds used."""
    input_path = directory / "training.parquet"
    model_path = directory / "model.safetensors"
    table.write_parquet(input_path)
    command = [*DRIFTBAND_COMMAND, "train", kind, input_path, "-o", model_path, *flags]
    start_s = get_child_cpu_seconds()
    subprocess.run(command, stdout=sys.stderr, check=True)
    return model_path, get_child_cpu_seconds() - start_s


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
