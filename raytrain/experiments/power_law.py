"""Fitting L = E + A / N^alpha + B / D^beta: a Huber loss on log L (Hoffmann et al., 2022), and a bootstrap.

A law is a row (E, A, alpha, B, beta). Many are fitted at once, since a call of scipy's least_squares
for each resample takes 20 times as long. N, D and L should be scaled to lie around 1.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating[Any]]

UNKNOWNS = 5
RESAMPLES = 600
MAX_EXPONENT = 3.0
_LOWEST = np.array([0, 1e-9, 0.01, 1e-9, 0.01])
_HIGHEST = np.array([np.inf, np.inf, MAX_EXPONENT, np.inf, MAX_EXPONENT])
_LEAST_SCATTER = 1e-5
_SHARP_BEND = 1e-3  # the paper's; nearly a fit of absolute errors, which one bad run cannot drag


@dataclass(frozen=True)
class Solution:
    law: Array
    resampled: Array  # one law in each row
    scatter: float  # the standard deviation of log L around the law
    scatters: Array  # what it might really be, for each resample


def losses(laws: Array, sizes: Array | float, tokens: Array | float) -> Array:
    """A row for each law, and a column for each point."""
    floor, a, alpha, b, beta = np.atleast_2d(laws).T[..., None]
    result: Array = floor + a * sizes**-alpha + b * tokens**-beta
    return result


def best_sizes(laws: Array, size_times_tokens: float) -> Array:
    """For each law, the N with the lowest loss at that N D."""
    _, a, alpha, b, beta = np.atleast_2d(laws).T
    logs = (np.log(alpha * a / (beta * b)) + beta * np.log(size_times_tokens)) / (alpha + beta)
    result: Array = np.exp(logs.clip(-50, 50))
    return result


def solve(sizes: Array, tokens: Array, observed: Array, rng: np.random.Generator) -> Solution:
    logs = np.log(observed)
    freedom = len(observed) - UNKNOWNS

    def best_of(starts: Array, bend: float) -> tuple[Array, Array]:
        laws, costs = _descend(starts, sizes, tokens, logs, bend, steps=120)
        law = laws[costs.argmin()]
        return law, logs - np.log(losses(law, sizes, tokens)[0])

    grid = product((0.2, 0.8), (0.1, 0.4, 1.2), (0.1, 0.4, 1.2))
    starts = np.array([(e, (1 - e) / 2, alpha, (1 - e) / 2, beta) for e, alpha, beta in grid])
    rough, errors = best_of(starts, _SHARP_BEND)
    # Such a fit passes through as many points as it has unknowns, so only the others show the noise.
    typical = max(_LEAST_SCATTER, 1.48 * float(np.median(np.sort(abs(errors))[UNKNOWNS:])))
    law, errors = best_of(np.vstack([rough, starts]), 1.5 * typical)
    capped = errors.clip(-4 * typical, 4 * typical)
    scatter = max(_LEAST_SCATTER, float(np.sqrt(capped @ capped / freedom)))

    # Resampling a dozen points would lose whole sizes, so noise is drawn instead. Its level is drawn
    # too, because few points pin it down poorly: that widens the intervals as Student's t does.
    scatters = scatter * np.sqrt(freedom / rng.chisquare(freedom, RESAMPLES))
    drawn = logs - errors + scatters[:, None] * rng.standard_normal((RESAMPLES, len(logs)))
    resampled, _ = _descend(np.tile(law, (RESAMPLES, 1)), sizes, tokens, drawn, 1.5 * typical, steps=50)
    return Solution(law, resampled, scatter, scatters)


def _descend(
    laws: Array, sizes: Array, tokens: Array, logs: Array, bend: float, steps: int
) -> tuple[Array, Array]:
    """Levenberg-Marquardt within bounds, with the weights that make least squares a Huber loss."""

    def cost_of(candidates: Array) -> Array:
        errors = abs(logs - np.log(losses(candidates, sizes, tokens)))
        total: Array = np.where(errors < bend, errors**2 / 2, bend * (errors - bend / 2)).sum(axis=1)
        return total

    costs = cost_of(laws)
    damping = np.full(len(laws), 1e-3)
    for _ in range(steps):
        floor, a, alpha, b, beta = laws.T[..., None]
        by_size = sizes**-alpha
        by_tokens = tokens**-beta
        fitted = floor + a * by_size + b * by_tokens
        by_alpha = -a * by_size * np.log(sizes)
        by_beta = -b * by_tokens * np.log(tokens)
        slopes = np.stack([np.ones_like(fitted), by_size, by_alpha, by_tokens, by_beta], 1) / fitted[:, None]
        errors = logs - np.log(fitted)
        weights = bend / np.maximum(abs(errors), bend)
        pull = (slopes @ (weights * errors)[..., None])[..., 0]
        is_free = ~(((laws <= _LOWEST) & (pull < 0)) | ((laws >= _HIGHEST) & (pull > 0)))
        slopes *= is_free[..., None]
        curvature = (slopes * weights[:, None]) @ slopes.transpose(0, 2, 1)
        curvature += damping[:, None, None] * np.eye(UNKNOWNS)
        moves = np.linalg.solve(curvature, (pull * is_free)[..., None])[..., 0]
        tried = (laws + moves).clip(_LOWEST, _HIGHEST)
        new_costs = cost_of(tried)
        is_lower = new_costs < costs
        laws = np.where(is_lower[:, None], tried, laws)
        costs = np.minimum(costs, new_costs)
        damping = (damping * np.where(is_lower, 0.3, 4)).clip(1e-10, 1e6)
    return laws, costs
