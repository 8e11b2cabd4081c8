"""Naive reference implementations of the kernels, with lists, `sorted` and exact fractions."""

import math
from fractions import Fraction


def compute_weighted_quantile(scores, weights, alpha):
    """Return the smallest score with 1 - alpha of the mass at or below it; infinity has mass 1."""
    required_mass = (1 - alpha) * (sum(weights) + 1)
    mass = 0
    for score, weight in sorted(zip(scores, weights, strict=True)):
        mass += weight
        if mass >= required_mass:
            return score
    return math.inf


def compute_split_offsets(residuals, alpha, window):
    scores = [abs(r) for r in residuals[-window:]]
    radius = compute_weighted_quantile(scores, [1] * len(scores), Fraction(str(alpha)))
    return -radius, radius


def compute_nexcp_offsets(residuals, alpha, window):
    scores = [abs(r) for r in residuals[-window:]]
    radius = compute_weighted_quantile(
        scores, [0.99**age for age in range(len(scores), 0, -1)], alpha
    )
    return -radius, radius


def compute_enbpi_offsets(residuals, alpha, window):
    scores = sorted(residuals[-window:])
    rank_span = math.ceil((1 - Fraction(str(alpha))) * (len(scores) + 1))
    pairs = list(zip(scores, scores[rank_span:], strict=False))
    return min(pairs, key=lambda pair: pair[1] - pair[0], default=(-math.inf, math.inf))


def compute_aci_radii(residuals, alpha, window):
    """Yield the radius before each residual."""
    level = target = Fraction(str(alpha))
    for i, residual in enumerate(residuals):
        scores = [abs(r) for r in residuals[:i][-window:]]
        radius = compute_weighted_quantile(scores, [1] * len(scores), level)
        yield radius
        if (len(scores) + 1) * target >= 1:
            level += Fraction(5, 1000) * (target - (abs(residual) > radius))
