"""Model files: safetensors, with the model's kind and format version in the header."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray

from .atomic_file import open_atomic_file

MAX_MODEL_BYTES = 1 << 30
_METADATA_KEY = "driftband"  # One key, because safetensors writes several in a random order.


class ModelFile(NamedTuple):
    """The contents of a model file."""

    metadata: dict[str, Any]
    """Sizes and settings, which must be JSON-serializable."""
    arrays: dict[str, NDArray[Any]]


def pack_model(kind: str, version: int, model: ModelFile) -> bytes:
    """Serialize `model` deterministically, labeled with its `kind` and format `version`."""
    label = orjson.dumps({"kind": kind, "format": version, "about": model.metadata}).decode()
    arrays = {name: np.array(array, order="C") for name, array in model.arrays.items()}
    return safetensors.numpy.save(arrays, {_METADATA_KEY: label})


def unpack_model(kind: str, version: int, data: bytes, name: str = "the model") -> ModelFile:
    """Parse the output of `pack_model`.

    Raises
    ------
    ValueError
        If `data` is malformed, has another `kind` or `version`, or holds NaN or infinity. The
        message starts with `name`.
    """
    try:
        arrays = safetensors.numpy.load(data)
        header = orjson.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        label = orjson.loads(header["__metadata__"][_METADATA_KEY])
        stored_kind, stored_version = label["kind"], label["format"]
        metadata = dict(label["about"])
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise ValueError(
            f"{name} is damaged, or was not written by `driftband train {kind}`"
        ) from None
    if stored_kind != kind:
        raise ValueError(f"{name} is a {stored_kind} model, and a {kind} model is needed")
    if stored_version != version:
        raise ValueError(
            f"{name} has format {stored_version}, but this release reads {version}: train it again"
        )
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError(f"{name} holds numbers that are not finite")
    return ModelFile(metadata, arrays)


def read_model_bytes(path: Path, max_bytes: int = MAX_MODEL_BYTES) -> bytes:
    """Read `path`, or raise `ValueError` if it has more than `max_bytes`."""
    if path.stat().st_size > max_bytes:
        raise ValueError(
            f"{path} is too large for such a model, which has at most {max_bytes:,} bytes"
        )
    return path.read_bytes()


def write_model_bytes(path: Path, data: bytes) -> None:
    """Replace `path` atomically, so that a service that watches it never reads a partial file."""
    with open_atomic_file(path) as file:
        file.write(data)
