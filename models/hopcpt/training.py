"""Trains one network on the first half of every series, and validates it on the second half.

The paper attends over whole windows, at quadratic cost. This samples each window instead, so the
cost of a training step does not depend on the size of the file or of the memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...conformal.metrics import compute_winkler_score
from ..torch_device import resolve_device
from .attention import create_memory_dtype, run_backtest
from .inputs import ResidualExamples
from .model import EncoderWeights, HopCPTModel, HopCPTShape
from .network import HopCPTNetwork

WINDOWS_PER_BATCH = 8
SAMPLES_PER_WINDOW = 512
QUERY_COUNT = 128
WEIGHT_DECAY = 0.01
WINSORIZED_QUANTILES = 0.001, 0.999
MAX_STANDARDIZED_INPUT = 1e6
MIN_EXAMPLE_COUNT = 100
"""Series with fewer scored readings are not used."""

VALIDATION_INTERVAL = 100
"""In training steps."""
MAX_VALIDATIONS_WITHOUT_GAIN = 8
VALIDATION_ALPHAS = np.array([0.05, 0.1, 0.15])
MAX_VALIDATION_SERIES = 32
MAX_VALIDATION_QUERIES = 4000
"""Over all series."""
MAX_VALIDATION_LENGTH = 5000
"""Queries come from at most this many final steps of a series."""


class TrainingConfig(NamedTuple):
    """The options of `driftband train hopcpt` that control the optimization."""

    steps: int
    learning_rate: float
    dropout: float
    seed: int
    device: str


class TrainingResult(NamedTuple):
    """The best model, and the training step that produced it."""

    model: HopCPTModel
    step: int
    score: float
    """The validation Winkler score, relative to that of uniform attention."""


def train_network(
    series: Sequence[ResidualExamples],
    shape: HopCPTShape,
    config: TrainingConfig,
    report_progress: Callable[[float, str], None],
) -> TrainingResult:
    """Train with early stopping. The result has uniform attention if no step improves on that.

    Parameters
    ----------
    series : sequence of ResidualExamples
        The examples of each calibrator.
    shape : HopCPTShape
        The sizes of the model.
    config : TrainingConfig
        The options of the optimization.
    report_progress : callable
        Called after each validation, with the completed fraction and a status message.
    """
    series = [
        examples
        for examples in series
        if len(examples.residuals) >= MIN_EXAMPLE_COUNT and examples.residuals.any()
    ]
    if not series:
        raise ValueError(
            f"training needs a series with {MIN_EXAMPLE_COUNT} or more forecasts and their values, "
            "not all of them exact"
        )
    device = resolve_device(config.device)
    rng = np.random.default_rng(config.seed)
    mean, scale = _compute_moments(np.concatenate([examples.inputs for examples in series]))
    sampler = _WindowSampler(series, mean, scale, shape.memory, rng)
    torch.manual_seed(config.seed)
    network = HopCPTNetwork(shape.inputs, config.dropout).to(device)
    optimizer = torch.optim.AdamW(
        network.parameters(), config.learning_rate, weight_decay=WEIGHT_DECAY
    )

    untrained = network.export_encoder(mean, scale)
    uniform_encoder = untrained._replace(query_weight=0 * untrained.query_weight)
    validator = _Validator(series, shape, uniform_encoder, rng)
    best = TrainingResult(HopCPTModel(shape, uniform_encoder), 0, 1.0)
    for step in range(1, config.steps + 1):
        inputs, targets = (torch.from_numpy(array).to(device) for array in sampler.sample_batch())
        optimizer.zero_grad()
        network(inputs, targets, min(QUERY_COUNT, inputs.shape[1])).backward()
        optimizer.step()
        if step % VALIDATION_INTERVAL and step < config.steps:
            continue
        encoder = network.export_encoder(mean, scale)
        score = validator.compute_relative_score(encoder)
        if score < best.score:
            best = TrainingResult(HopCPTModel(shape, encoder), step, score)
        report_progress(
            step / config.steps, f"step {step:,}: validation {score:.3f}, best {best.score:.3f}"
        )
        if step - best.step >= MAX_VALIDATIONS_WITHOUT_GAIN * VALIDATION_INTERVAL:
            break
    return best


def _compute_moments(
    inputs: NDArray[np.float32],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the winsorized mean and standard deviation of each column, ignoring NaN."""
    present = (column[~np.isnan(column)].astype(np.float64) for column in inputs.T)
    columns = [_winsorize_values(column) if len(column) else np.zeros(1) for column in present]
    return np.array([c.mean() for c in columns]), np.array([c.std() or 1.0 for c in columns])


def _winsorize_values(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Clip `values` to `WINSORIZED_QUANTILES`, so that an outlier cannot set the scale."""
    lower = np.quantile(values, WINSORIZED_QUANTILES[0], method="higher")
    upper = np.quantile(values, WINSORIZED_QUANTILES[1], method="lower")
    return values.clip(lower, upper) if lower < upper else values


class _WindowSampler:
    """Samples the first halves. Residuals are divided by their series' mean absolute residual."""

    def __init__(
        self,
        series: Sequence[ResidualExamples],
        mean: NDArray[np.float64],
        scale: NDArray[np.float64],
        window_length: int,
        rng: np.random.Generator,
    ) -> None:
        self._tables = []
        for inputs, residuals, _ in series:
            length = len(residuals) // 2
            magnitudes = _winsorize_values(abs(residuals))
            standardized = np.nan_to_num((inputs[:length] - mean) / scale)
            standardized = standardized.clip(-MAX_STANDARDIZED_INPUT, MAX_STANDARDIZED_INPUT)
            table = np.c_[standardized, magnitudes[:length] / magnitudes.mean()]
            self._tables.append(table.astype(np.float32))
        self._lengths = np.array([len(table) for table in self._tables])
        self._probabilities = self._lengths / self._lengths.sum()
        self._window_length = window_length
        self._rng = rng

    def sample_batch(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return inputs and absolute residuals by [window, step, column], with shuffled steps."""
        rng = self._rng
        series_indices = rng.choice(len(self._tables), WINDOWS_PER_BATCH, p=self._probabilities)
        count = min(SAMPLES_PER_WINDOW, self._window_length, self._lengths[series_indices].min())
        windows = []
        for index in series_indices:
            table = self._tables[index]
            length = min(len(table), self._window_length)
            start = rng.integers(len(table) - length + 1)
            windows.append(table[start + rng.choice(length, count, replace=False)])
        batch = np.stack(windows)
        return batch[..., :-1], batch[..., -1:]


class _Validator:
    """Scores steps of the second halves with the serving kernels, which use only earlier steps."""

    def __init__(
        self,
        series: Sequence[ResidualExamples],
        shape: HopCPTShape,
        uniform_encoder: EncoderWeights,
        rng: np.random.Generator,
    ) -> None:
        series_indices = rng.permutation(len(series))[:MAX_VALIDATION_SERIES]
        query_count = MAX_VALIDATION_QUERIES // len(series_indices)
        self._memory_dtype = create_memory_dtype(shape)
        self._segments = []
        for index in series_indices:
            inputs, residuals, horizon = series[index]
            start = max(len(residuals) // 2, len(residuals) - MAX_VALIDATION_LENGTH)
            query_mask = np.zeros(len(residuals), bool)
            query_mask[start + rng.permutation(len(residuals) - start)[:query_count]] = True
            rows = slice(max(start - shape.memory, 0), None)
            self._segments.append(
                (inputs[rows], _winsorize_values(residuals)[rows], query_mask[rows], horizon)
            )
        self._baseline_scores = self._compute_winkler_scores(uniform_encoder)

    def compute_relative_score(self, encoder: EncoderWeights) -> float:
        """Return the mean over series of the Winkler score relative to uniform attention."""
        is_usable = self._baseline_scores > 0
        scores = self._compute_winkler_scores(encoder)
        return float(np.mean(scores[is_usable] / self._baseline_scores[is_usable]))

    def _compute_winkler_scores(self, encoder: EncoderWeights) -> NDArray[np.float64]:
        scores = []
        for inputs, residuals, query_mask, horizon in self._segments:
            memory = np.zeros(1, self._memory_dtype)[0]
            lower, upper = run_backtest(
                encoder, memory, inputs, residuals, query_mask, VALIDATION_ALPHAS, horizon
            ).T
            alphas = VALIDATION_ALPHAS[:, None]
            scores.append(compute_winkler_score(lower, upper, residuals[query_mask], alphas).mean())
        return np.array(scores)
