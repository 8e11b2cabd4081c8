"""Trains PDTrans. An epoch depends only on the seed and the checkpoint before it."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ..model_file import ModelFile, pack_model, read_model_bytes, unpack_model, write_model_bytes
from .network import (
    MODEL_FORMAT_VERSION,
    NETWORK_SIZES,
    PDTransNetwork,
    PDTransShape,
    compute_loss,
    encode_calendar,
    serialize_network,
)
from .windows import WindowScale, compute_moving_average

BATCH_SIZE = 128
MAX_BATCHES_PER_EPOCH, MAX_PASSES_PER_EPOCH = 200, 4
"""An epoch ends at either limit. A pass is as many samples as there are training windows."""
MAX_VALIDATION_WINDOWS = 4096
LEARNING_RATE_DECAY, MAX_DECAY_EPOCHS = 0.8, 12
"""Tuned. The factor per epoch, and the number of epochs after which the rate stays constant."""
OUTAGE_PROBABILITY = 0.3
"""Tuned. The fraction of windows that get a simulated outage."""
_CHECKPOINT_KIND = "pdtrans checkpoint"


class TrainingProgress(NamedTuple):
    """The latest and the best epoch. Training checkpoints store the fields in this order."""

    epoch: int = 0
    error: float = math.inf
    """Mean absolute error on the held-out windows, in deviations of their histories."""
    best_epoch: int = 0
    best_error: float = math.inf


class WindowDataset:
    """Windows over all series, each identified by the index of its first future reading.

    The last tenth of each series' windows is held out, and no training target overlaps theirs.

    Parameters
    ----------
    times, series : sequence of ndarray
        The times and the values of each series. Series that are too short are ignored.
    shape : PDTransShape
        Determines the length of a window.
    """

    def __init__(
        self,
        times: Sequence[NDArray[np.int64]],
        series: Sequence[NDArray[np.float64]],
        shape: PDTransShape,
    ) -> None:
        self.shape = shape
        min_length = shape.context + 2 * shape.horizon
        series_indices = [i for i, values in enumerate(series) if len(values) >= min_length]
        if not series_indices:
            raise ValueError(
                f"PDTrans needs a series of {min_length} readings or more to train on, "
                f"and the longest has {max(map(len, series))}"
            )
        self.times = np.concatenate([times[i] for i in series_indices])
        self.values = np.concatenate([series[i] for i in series_indices])
        self.averages = np.concatenate(
            [compute_moving_average(series[i], shape.period) for i in series_indices]
        )
        training, held_out = [], []
        end = 0
        for i in series_indices:
            start, end = end, end + len(series[i])
            indices = np.arange(start + shape.context, end - shape.horizon + 1)
            split = len(indices) - max((len(indices) - shape.horizon) // 10, 1)
            training.append(indices[: split - shape.horizon + 1])
            held_out.append(indices[split:])
        change_counts = np.cumsum(np.diff(self.values, prepend=0) != 0)
        self.training, self.held_out = (
            indices[change_counts[indices - 1] > change_counts[indices - shape.context]]
            for indices in map(np.concatenate, (training, held_out))
        )
        if not (len(self.training) and len(self.held_out)):
            raise ValueError("PDTrans cannot train on series whose values are constant")
        self.held_out = self.held_out[:: len(self.held_out) // MAX_VALIDATION_WINDOWS + 1]

    def create_batch(
        self, indices: NDArray[np.int64], device: torch.device, rng: Generator
    ) -> list[Tensor]:
        """Return the augmented history, the calendar, the future and its moving average.

        Parameters
        ----------
        indices : ndarray
            For each window, the index in `values` of its first future reading.
        device : torch.device
            The device of the returned tensors.
        rng : Generator
            Draws the augmentation.
        """
        context = self.shape.context
        reading_indices = indices[:, None] + np.arange(-context, self.shape.horizon)
        windows = _augment_windows(self.values[reading_indices], context, rng)
        scale = WindowScale.from_histories(windows[:, :context])
        scaled = np.nan_to_num(scale.standardize_values(windows))
        arrays = (
            scaled[:, :context],
            encode_calendar(self.times[indices - 1]),
            scaled[:, context:],
            scale.standardize_values(self.averages[reading_indices[:, context:]]),
        )
        return [torch.from_numpy(array).to(device) for array in arrays]


class Trainer:
    """Trains a network, with a checkpoint after every epoch.

    Parameters
    ----------
    examples : WindowDataset
        The training and validation windows.
    output : Path
        Receives the best network so far. The checkpoint is this path plus `.checkpoint`.
    seed : int
        Seeds the weights, the batches and the augmentation.
    device : torch.device
        The device to train on.
    """

    def __init__(
        self, examples: WindowDataset, output: Path, seed: int, device: torch.device
    ) -> None:
        self.examples = examples
        self.output = output
        self.seed = seed
        self.device = device
        self.checkpoint = output.with_name(f"{output.name}.checkpoint")
        torch.manual_seed(seed)
        self.network = PDTransNetwork(examples.shape).to(device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), foreach=True)
        self.progress = TrainingProgress()
        digest = hashlib.sha256(examples.values.tobytes()).hexdigest()
        self._run_identity = dict(examples.shape) | {"seed": seed, "file": digest}

    def run_epochs(self, max_epochs: int, patience: int) -> Iterator[TrainingProgress]:
        """Train until `max_epochs`, or until `patience` consecutive epochs bring no gain."""
        while self.progress.epoch < min(max_epochs, self.progress.best_epoch + patience):
            epoch = self.progress.epoch + 1
            self._train_epoch(epoch)
            error = self._compute_validation_error()
            if not math.isfinite(error):
                raise ValueError(f"training diverged in epoch {epoch}: try another --seed")
            self.progress = self.progress._replace(epoch=epoch, error=error)
            if error < self.progress.best_error:
                self.progress = TrainingProgress(epoch, error, epoch, error)
                write_model_bytes(self.output, serialize_network(self.network))
            self._save_checkpoint()
            yield self.progress

    def load_checkpoint(self) -> None:
        """Restore the last epoch, or raise `ValueError` if its data, shape or seed differ."""
        if not (self.checkpoint.is_file() and self.output.is_file()):
            raise ValueError(f"to resume, both {self.output} and {self.checkpoint} are needed")
        data = read_model_bytes(self.checkpoint)
        metadata, arrays = unpack_model(
            _CHECKPOINT_KIND, MODEL_FORMAT_VERSION, data, str(self.checkpoint)
        )
        changed_keys = [
            name for name, value in self._run_identity.items() if metadata.get(name) != value
        ]
        if changed_keys:
            raise ValueError(
                f"{self.checkpoint} was made with another {' and '.join(changed_keys)}"
            )
        saved = {name: torch.tensor(array) for name, array in arrays.items()}
        self.network.load_state_dict({name: saved[name] for name in self.network.state_dict()})
        state = {
            i: {key: saved[f"{name}/{key}"] for key in ("step", "exp_avg", "exp_avg_sq")}
            for i, (name, _) in enumerate(self.network.named_parameters())
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.progress = TrainingProgress(*metadata["progress"])

    def _save_checkpoint(self) -> None:
        tensors = self.network.state_dict()
        for name, weight in self.network.named_parameters():
            tensors |= {
                f"{name}/{key}": value for key, value in self.optimizer.state[weight].items()
            }
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        saved = ModelFile(self._run_identity | {"progress": list(self.progress)}, arrays)
        write_model_bytes(
            self.checkpoint, pack_model(_CHECKPOINT_KIND, MODEL_FORMAT_VERSION, saved)
        )

    def _train_epoch(self, epoch: int) -> None:
        rng = np.random.default_rng([self.seed, epoch])
        indices = self.examples.training
        torch.manual_seed(rng.integers(2**63))
        learning_rate = NETWORK_SIZES[self.network.shape.size].learning_rate
        decay = LEARNING_RATE_DECAY ** min(epoch - 1, MAX_DECAY_EPOCHS)
        self.optimizer.param_groups[0]["lr"] = learning_rate * decay
        self.network.train()
        for _ in range(
            min(MAX_BATCHES_PER_EPOCH, math.ceil(MAX_PASSES_PER_EPOCH * len(indices) / BATCH_SIZE))
        ):
            batch = self.examples.create_batch(rng.choice(indices, BATCH_SIZE), self.device, rng)
            self.optimizer.zero_grad()
            compute_loss(self.network(*batch[:2]), *batch[2:]).backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
            self.optimizer.step()

    @torch.no_grad()
    def _compute_validation_error(self) -> float:
        self.network.eval()
        indices = self.examples.held_out
        rng = np.random.default_rng(self.seed)
        total_error = 0.0
        for start in range(0, len(indices), BATCH_SIZE):
            history, calendar, future, _ = self.examples.create_batch(
                indices[start : start + BATCH_SIZE], self.device, rng
            )
            output = self.network(history, calendar)
            total_error += (output.trend + output.season - future).abs().mean(1).sum().item()
        return total_error / len(indices)


def _augment_windows(
    windows: NDArray[np.float64], context: int, rng: Generator
) -> NDArray[np.float64]:
    """Simulate outages: in some windows, move a segment that starts in the history to a level.

    Streams have outages and closed days, but a training file has too few to learn from. Half of
    the levels are the history's minimum. Most segments are recent, as those bias forecasts most.
    """
    history = windows[:, :context]
    steps = np.arange(windows.shape[1])
    selection_draw, age, length, level_draw, depth = rng.random((5, len(windows), 1))
    start = context - 1 - context * age**2
    end = start + length * context / 5
    outage_mask = (selection_draw < OUTAGE_PROBABILITY) & (start <= steps) & (steps < end)
    random_level = rng.normal(history.mean(1), 2 * history.std(1))[:, None]
    level = np.where(level_draw < 0.5, history.min(1, keepdims=True), random_level)
    return windows + outage_mask * (1 + depth) / 2 * (level - windows)
