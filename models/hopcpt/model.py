"""A trained HopCPT network as plain arrays, and its file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...conformal.intervals.windowed import MAX_WINDOW
from ...conformal.limits import MAX_FEATURES
from ..model_file import ModelFile, pack_model, read_model_bytes, unpack_model

MODEL_KIND, MODEL_FORMAT_VERSION = "hopcpt", 1
MAX_LAGS = 32
MIN_MEMORY = 50
MAX_FILE_BYTES = 500_000
"""The largest valid model is about a third of this size."""


class EncoderWeights(NamedTuple):
    """The network in the form that kernels evaluate. Model files store these field names.

    A step's key is `layer_norm(weight @ ((inputs - mean) / scale) + bias)`. The logit of a past
    step is the dot product of its key with `query_weight @ key + query_bias` of the current step.
    That pair absorbs the paper's two affine layer norms, its two projections and its beta.
    """

    mean: NDArray[np.float64]
    scale: NDArray[np.float64]
    weight: NDArray[np.float64]
    bias: NDArray[np.float64]
    query_weight: NDArray[np.float64]
    query_bias: NDArray[np.float64]


class HopCPTShape(NamedTuple):
    """The sizes of a model. Model files store these field names."""

    lags: int
    """The number of latest values among the inputs."""
    features: tuple[int, ...]
    """The hash of each feature's name."""
    memory: int
    """The number of past steps that a calibrator stores."""

    @property
    def inputs(self) -> int:
        """The number of inputs: the forecast, the lags and the features."""
        return 1 + self.lags + len(self.features)


class HopCPTModel(NamedTuple):
    """A trained model."""

    shape: HopCPTShape
    encoder: EncoderWeights

    def to_bytes(self) -> bytes:
        """Return the contents of a model file."""
        file = ModelFile(self.shape._asdict(), self.encoder._asdict())
        return pack_model(MODEL_KIND, MODEL_FORMAT_VERSION, file)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the model") -> HopCPTModel:
        """Parse and validate a model file. A `ValueError` refers to the file as `name`."""
        metadata, arrays = unpack_model(MODEL_KIND, MODEL_FORMAT_VERSION, data, name)
        try:
            features = tuple(np.array(metadata["features"], np.uint32).tolist())
            shape = HopCPTShape(int(metadata["lags"]), features, int(metadata["memory"]))
            encoder = EncoderWeights(
                **{field: array.astype(np.float64) for field, array in arrays.items()}
            )
        except KeyError, OverflowError, TypeError, ValueError:
            raise ValueError(
                f"{name} is damaged: a part of the network is missing or invalid"
            ) from None
        if not _has_valid_sizes(shape, encoder):  # Kernels do not check bounds.
            raise ValueError(f"{name} is damaged: its sizes do not agree")
        return cls(shape, encoder)


def read_hopcpt_file(path: Path) -> bytes:
    """Return the bytes of the model file at `path`, after validating them."""
    data = read_model_bytes(path, MAX_FILE_BYTES)
    HopCPTModel.from_bytes(data, str(path))
    return data


def validate_replacement(old: HopCPTModel, new: HopCPTModel) -> None:
    """Raise `ValueError` unless `new` has the shape of `old`, and so can use its memories."""
    pairs = zip(HopCPTShape._fields, old.shape, new.shape, strict=True)
    if changed_fields := [name for name, old_value, new_value in pairs if old_value != new_value]:
        raise ValueError(
            f"the new model differs from the old in its {' and '.join(changed_fields)}"
        )


def _has_valid_sizes(shape: HopCPTShape, encoder: EncoderWeights) -> bool:
    vector = (shape.inputs,)
    matrix = (shape.inputs, shape.inputs)
    return (
        1 <= shape.lags <= MAX_LAGS
        and len(shape.features) <= MAX_FEATURES
        and MIN_MEMORY <= shape.memory <= MAX_WINDOW
        and [array.shape for array in encoder] == [vector, vector, matrix, vector, matrix, vector]
        and bool((encoder.scale > 0).all())
    )
