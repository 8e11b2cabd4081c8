"""HopCPT (Auer, Gauch, Klotz and Hochreiter, 2023). Only `network` and `training` import torch."""
