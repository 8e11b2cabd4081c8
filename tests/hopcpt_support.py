"""Untrained HopCPT models for tests."""

import numpy as np
import torch

from driftband.models.hopcpt.model import HopCPTModel, HopCPTShape
from driftband.models.hopcpt.network import HopCPTNetwork
from driftband.models.model_file import write_model_bytes
from driftband.streams.schema.records import hash_feature_name

MODEL_SHAPE = HopCPTShape(
    lags=1, features=(hash_feature_name("wind"), hash_feature_name("useless")), memory=80
)


def create_random_network(seed):
    torch.manual_seed(seed)
    network = HopCPTNetwork(MODEL_SHAPE.inputs, 0.0).eval()
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.7)
    return network


def save_random_model(path, seed, shape=MODEL_SHAPE):
    encoder = create_random_network(seed).export_encoder(
        np.zeros(MODEL_SHAPE.inputs), np.ones(MODEL_SHAPE.inputs)
    )
    write_model_bytes(path, HopCPTModel(shape, encoder).to_bytes())
    return path
