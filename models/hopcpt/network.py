"""The network of Auer et al., in torch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .attention import LAYER_NORM_EPSILON
from .model import EncoderWeights

PROJECTION_INIT_SD = 0.02
_MASKED_LOGIT = -1e9


class HopCPTNetwork(nn.Module):
    """A linear encoder and one modern Hopfield update, which retrieves an absolute residual.

    Parameters
    ----------
    input_count : int
        The number of inputs per step, which is also the width of every layer.
    dropout : float
        The probability of zeroing an encoded input in training.
    """

    def __init__(self, input_count: int, dropout: float) -> None:
        super().__init__()
        self.beta = input_count**-0.5
        self.encoder = nn.Linear(input_count, input_count)
        self.dropout = nn.Dropout(dropout)
        self.query_norm, self.key_norm = (
            nn.LayerNorm(input_count, LAYER_NORM_EPSILON) for _ in range(2)
        )
        self.query, self.key = (nn.Linear(input_count, input_count) for _ in range(2))
        self.output = nn.Linear(1, 1)
        for projection in (self.query, self.key):
            nn.init.normal_(projection.weight, std=PROJECTION_INIT_SD)
            nn.init.zeros_(projection.bias)
        nn.init.ones_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def compute_attention(self, inputs: Tensor, query_count: int) -> Tensor:
        """Return attention by [window, query, step], from `inputs` by [window, step, input].

        The first `query_count` steps are the queries. No step attends to itself.
        """
        encoded = self.dropout(self.encoder(inputs))
        queries = self.beta * self.query(self.query_norm(encoded[:, :query_count]))
        keys = self.key(self.key_norm(encoded))
        self_mask = torch.eye(query_count, inputs.shape[1], device=inputs.device)
        return torch.baddbmm(_MASKED_LOGIT * self_mask, queries, keys.mT).softmax(-1)

    def forward(self, inputs: Tensor, absolute_residuals: Tensor, query_count: int) -> Tensor:
        """Return the mean squared error of the residuals that the queries retrieve.

        Parameters
        ----------
        inputs, query_count
            As for `compute_attention`.
        absolute_residuals : Tensor
            Indexed by [window, step, 1].
        """
        retrieved = self.output(self.compute_attention(inputs, query_count) @ absolute_residuals)
        return nn.functional.mse_loss(retrieved, absolute_residuals[:, :query_count])

    def export_encoder(
        self, mean: NDArray[np.float64], scale: NDArray[np.float64]
    ) -> EncoderWeights:
        """Return the weights for serving, given the `mean` and `scale` of each input.

        The keys' biases are omitted, because they add a constant to all logits of a query.
        """
        weights = {
            name: parameter.detach().cpu().double().numpy()
            for name, parameter in self.named_parameters()
        }
        key_projection = self.beta * (weights["key.weight"] * weights["key_norm.weight"]).T
        return EncoderWeights(
            mean,
            scale,
            weights["encoder.weight"],
            weights["encoder.bias"],
            key_projection @ (weights["query.weight"] * weights["query_norm.weight"]),
            key_projection
            @ (weights["query.weight"] @ weights["query_norm.bias"] + weights["query.bias"]),
        )
