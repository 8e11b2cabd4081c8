"""The network of Tong, Xie and Zhang, *Probabilistic Decomposition Transformer* (2023).

A Transformer makes a first Gaussian forecast. A conditional VAE encodes it with the history, and
two decoders turn the latent into a trend and a season, whose sum is the final mean.

Where it departs from the paper:

- Each window is scaled by its own mean and deviation and there is no series embedding, so the
  network serves series that it was not trained on.
- The causal decoder reads the values of earlier seasons, not its own outputs. One pass then gives
  every step, and sigma is learned for each step ahead rather than for one.
- All parts read departures from the history's median season, which is robust to an outlier day,
  and correct a learned mix of that season and the latest ones.
- The likelihoods have heavier tails, or a rare outage would shift every forecast and sigma.
- The trend is a parabola over the horizon, and the loss ties it to the moving average over one
  period. Without that, the decomposition is not identifiable.
- The latent is its mean when serving, so forecasts are deterministic.

Model files store the names of all submodules, and the fields of `PDTransShape`.
"""

import functools
import math
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor, nn
from torch.nn.functional import huber_loss, leaky_relu, smooth_l1_loss, softplus

from ...conformal.numerics.time_bins import DAY_NS, WEEK_NS
from ..model_file import ModelFile, pack_model, unpack_model
from .windows import MAX_PERIOD, MIN_CONTEXT_LENGTH

MODEL_FORMAT_VERSION = 1
CALENDAR_FEATURE_COUNT = 4
KL_WEIGHT, RECONSTRUCTION_WEIGHT, TREND_WEIGHT = 0.002, 8, 2
"""Tuned. The weights of the loss terms, relative to the Transformer's likelihood."""
LIKELIHOOD_HUBER_DELTA, TREND_HUBER_DELTA = 2.0, 0.05
"""Tuned. The errors at which those two terms become linear."""
MIN_SIGMA, MIN_ANOMALY_SCALE, MIN_SEASON_DISTANCE = 0.01, 0.03, 0.05
"""Tuned. Offsets that keep a divisor or the argument of a logarithm away from zero."""
MAX_MIXED_SEASONS = 8
"""Tuned. With eight daily seasons, yesterday can be compared with the same day a week earlier."""


class NetworkSize(NamedTuple):
    """The hyperparameters for one value of `--size`."""

    tokens: int
    """The history is split into at most this many patches."""
    width: int
    heads: int
    layers: int
    feed_forward: int
    dropout: float
    units: int
    latent: int
    learning_rate: float


NETWORK_SIZES = {
    "small": NetworkSize(14, 48, 4, 1, 96, 0.0, 64, 20, 3e-3),
    "paper": NetworkSize(MIN_CONTEXT_LENGTH, 160, 8, 3, 2048, 0.3, 500, 20, 2e-4),
}


class PDTransShape(BaseModel, frozen=True):
    """The parameters that determine a network's architecture."""

    size: Literal["small", "paper"]
    horizon: Annotated[int, Field(ge=1, le=1000)]
    period: Annotated[int, Field(ge=1, le=MAX_PERIOD)]

    @property
    def context(self) -> int:
        """The number of readings in the network's input."""
        return max(MIN_CONTEXT_LENGTH, self.period)


class NetworkOutput(NamedTuple):
    """Standardized outputs by [window, step]. The KL `divergence` has one value per window."""

    first: Tensor
    """The Transformer's mean, which the decoders refine."""
    sigma: Tensor
    trend: Tensor
    season: Tensor
    divergence: Tensor


class PDTransNetwork(nn.Module):
    """The season mixer, the Transformer and the conditional VAE."""

    def __init__(self, shape: PDTransShape) -> None:
        super().__init__()
        self.shape = shape
        size = NETWORK_SIZES[shape.size]
        units = size.units
        condition_size = shape.context + shape.horizon + CALENDAR_FEATURE_COUNT
        self.mixer = _SeasonMixer(1 + min(shape.context // shape.period, MAX_MIXED_SEASONS), units)
        self.transformer = _Transformer(shape, size)
        self.encoder = nn.Sequential(
            _PairProjection(condition_size, shape.horizon, units),
            *(_ResidualBlock(nn.Linear(2 * units, 2 * units)) for _ in range(3)),
            nn.Linear(2 * units, 2 * size.latent),
        )
        self.season = nn.Sequential(
            _PairProjection(condition_size, size.latent, units),
            *(_ResidualBlock(nn.Linear(2 * units, 2 * units)) for _ in range(2)),
            nn.Linear(2 * units, shape.horizon),
        )
        self.trend = nn.Sequential(
            _PairProjection(condition_size, size.latent, units),
            nn.Unflatten(1, (1, 2 * units)),
            nn.Conv1d(1, 1, 5, padding=2),
            *(_ResidualBlock(nn.Conv1d(1, 1, 5, padding=2)) for _ in range(2)),
            nn.Flatten(),
            nn.Linear(2 * units, 3),
        )
        steps = torch.linspace(-1, 1, shape.horizon)
        self.parabolas = nn.Buffer(steps ** torch.arange(3)[:, None], persistent=False)

    def forward(self, history: Tensor, calendar: Tensor) -> NetworkOutput:
        """Forecast from the standardized `history` and the `calendar` of its last reading."""
        context, period = self.shape.context, self.shape.period
        seasons = history[:, context % period :].unflatten(1, (-1, period))[:, -MAX_MIXED_SEASONS:]
        median = seasons[:, 1 - MAX_MIXED_SEASONS :].median(1, keepdim=True).values
        phases = torch.arange(-context, self.shape.horizon, device=history.device) % period
        departure = history - median[:, 0, phases[:context]]
        anomaly_scale = (
            departure.abs().kthvalue(context * 2 // 3, 1, keepdim=True).values + MIN_ANOMALY_SCALE
        )
        anomaly = (departure / anomaly_scale).asinh()
        baseline = median[:, 0, phases]
        profile = self.mixer(torch.cat((median, seasons), 1), anomaly_scale, calendar)
        level = profile.mean(1, keepdim=True)
        expected = profile[:, phases[context:]]
        first, sigma = self.transformer(anomaly, baseline, calendar)
        condition = torch.cat((anomaly, expected, calendar), 1)
        mean, log_variance = self.encoder((condition, first)).chunk(2, 1)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean) if self.training else mean
        return NetworkOutput(
            expected + anomaly_scale * first,
            anomaly_scale * sigma,
            level + anomaly_scale * (self.trend((condition, latent)) @ self.parabolas),
            expected - level + anomaly_scale * self.season((condition, latent)),
            (mean**2 + log_variance.exp() - log_variance - 1).sum(1) / 2,
        )


def compute_loss(output: NetworkOutput, future: Tensor, average: Tensor) -> Tensor:
    """Return the paper's three loss terms, plus the trend's distance from a moving average.

    Parameters
    ----------
    output : NetworkOutput
        The network's output for a batch of windows.
    future, average : Tensor
        The standardized targets and their moving average, by [window, step]. A NaN in `average`
        adds no loss.
    """
    z_score = (future - output.first) / output.sigma
    trend_target = torch.where(average.isnan(), output.trend.detach(), average)
    return (
        huber_loss(z_score, torch.zeros_like(z_score), delta=LIKELIHOOD_HUBER_DELTA)
        + output.sigma.log().mean()
        + KL_WEIGHT * output.divergence.mean()
        + RECONSTRUCTION_WEIGHT * (future - output.trend - output.season).abs().mean()
        + TREND_WEIGHT * smooth_l1_loss(output.trend, trend_target, beta=TREND_HUBER_DELTA)
    )


def encode_calendar(times: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return the sine and cosine of the time of day and of week, in one row per time."""
    periods = np.array([DAY_NS, WEEK_NS])
    angles = math.tau * (times[:, None] % periods) / periods
    return np.hstack((np.sin(angles), np.cos(angles))).astype(np.float32)


def serialize_network(network: PDTransNetwork) -> bytes:
    """Return the contents of a model file."""
    weights = {name: weight.cpu().numpy() for name, weight in network.state_dict().items()}
    return pack_model("pdtrans", MODEL_FORMAT_VERSION, ModelFile(dict(network.shape), weights))


def deserialize_network(data: bytes, name: str) -> PDTransNetwork:
    """Return the network in `data`, in evaluation mode. Errors refer to the file as `name`."""
    metadata, weights = unpack_model("pdtrans", MODEL_FORMAT_VERSION, data, name)
    try:
        network = PDTransNetwork(PDTransShape.model_validate(metadata))
        network.load_state_dict({key: torch.tensor(weight) for key, weight in weights.items()})
    except ValidationError, RuntimeError:
        raise ValueError(f"{name} is damaged: its weights do not fit its header") from None
    return network.eval()


class _SeasonMixer(nn.Module):
    """Averages seasons [window, season, phase], weighted by their pairwise distances."""

    def __init__(self, count: int, units: int) -> None:
        super().__init__()
        self.logits = nn.Sequential(
            _PairProjection(count * count, CALENDAR_FEATURE_COUNT, units),
            nn.Linear(2 * units, count),
        )

    def forward(self, seasons: Tensor, anomaly_scale: Tensor, calendar: Tensor) -> Tensor:
        distances = (seasons[:, None] - seasons[:, :, None]).abs().mean(3).flatten(1)
        weights = self.logits(
            ((distances / anomaly_scale + MIN_SEASON_DISTANCE).log(), calendar)
        ).softmax(1)
        return (weights[..., None] * seasons).sum(1)


class _Transformer(nn.Module):
    """Maps patches of the history to a mean and a sigma for each future step."""

    def __init__(self, shape: PDTransShape, size: NetworkSize) -> None:
        super().__init__()
        context, period = shape.context, shape.period
        self.horizon = shape.horizon
        self.patch = math.ceil(context / size.tokens)
        past_count = math.ceil(context / self.patch)
        future_count = math.ceil(shape.horizon / self.patch)
        layer_sizes = (size.width, size.heads, size.feed_forward, size.dropout)
        self.encoder = nn.ModuleList(
            nn.TransformerEncoderLayer(*layer_sizes, batch_first=True, norm_first=True)
            for _ in range(size.layers)
        )
        self.decoder = nn.ModuleList(
            nn.TransformerDecoderLayer(*layer_sizes, batch_first=True, norm_first=True)
            for _ in range(size.layers)
        )
        self.embed_past = nn.Linear(2 * self.patch, size.width)
        self.embed_future = nn.Linear(3 * self.patch, size.width)
        self.embed_calendar = nn.Linear(CALENDAR_FEATURE_COUNT, size.width)
        self.norm = nn.LayerNorm(size.width)
        self.mean, self.sigma = (
            nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, self.patch))
            for _ in range(2)
        )
        # The reading indices of each token. A future step gets the readings at its own phase one
        # and seven seasons earlier, or from the oldest season in the history.
        history_indices = torch.arange(context - past_count * self.patch, context).clamp(min=0)
        future = context + torch.arange(future_count * self.patch).view(future_count, -1)
        latest = context - period + (future - context) % period
        oldest = latest - period * (min(context // period, MAX_MIXED_SEASONS - 1) - 1)
        wavelengths = 100 ** torch.linspace(0, 1, size.width // 2)
        angles = torch.arange(past_count + future_count)[:, None] / wavelengths
        create_buffer = functools.partial(nn.Buffer, persistent=False)
        self.past_indices = create_buffer(history_indices.view(past_count, -1))
        self.future_indices = create_buffer(future.clamp(max=context + shape.horizon - 1))
        self.seasonal_indices = create_buffer(torch.cat((latest, oldest), 1))
        self.position_encoding = create_buffer(torch.cat((angles.sin(), angles.cos()), 1))
        self.causal_mask = create_buffer(
            nn.Transformer.generate_square_subsequent_mask(future_count)
        )

    def forward(self, anomaly: Tensor, baseline: Tensor, calendar: Tensor) -> tuple[Tensor, Tensor]:
        encoding = self.position_encoding + self.embed_calendar(calendar)[:, None]
        past_tokens = self.embed_past(
            torch.cat((anomaly[:, self.past_indices], baseline[:, self.past_indices]), 2)
        )
        future_tokens = self.embed_future(
            torch.cat((anomaly[:, self.seasonal_indices], baseline[:, self.future_indices]), 2)
        )
        past_tokens = past_tokens + encoding[:, : len(self.past_indices)]
        future_tokens = future_tokens + encoding[:, len(self.past_indices) :]
        for layer in self.encoder:
            past_tokens = layer(past_tokens)
        past_tokens = self.norm(past_tokens)
        for layer in self.decoder:
            future_tokens = layer(future_tokens, past_tokens, self.causal_mask, tgt_is_causal=True)
        sigma = softplus(self.sigma(future_tokens)) + MIN_SIGMA
        mean = self.mean(future_tokens)
        return mean.flatten(1)[:, : self.horizon], sigma.flatten(1)[:, : self.horizon]


class _PairProjection(nn.Module):
    """Projects each of two inputs to `units` features, and concatenates them."""

    def __init__(self, left: int, right: int, units: int) -> None:
        super().__init__()
        self.left, self.right = nn.Linear(left, units), nn.Linear(right, units)

    def forward(self, pair: tuple[Tensor, Tensor]) -> Tensor:
        return leaky_relu(torch.cat((self.left(pair[0]), self.right(pair[1])), 1))


class _ResidualBlock(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + leaky_relu(self.layer(hidden))
