"""Starting values: rescaled pooled estimates, and for large data a fit to some of the clusters."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probitmarg.engines.quadrature.blocks import Block
from probitmarg.engines.quadrature.likelihood import Likelihood
from probitmarg.engines.rows import EVENT, PADDING, PooledLikelihood, RowModel, Rowset
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.newton import Evaluation, Objective, maximize

# These choices affect only the time: the fit goes on to its full tolerance from any start.
ROUGH_TOLERANCE = 0.1
PILOT_SLACK = 2000  # an error of about 1 in the log-likelihood
_PILOT_SHARE = 8
_PILOT_ROWS, _PILOT_CLUSTERS = 12_000, 800  # the least data that are worth a pilot fit
_PULL = 0.1  # the information of a fraction of one row


def pilot_clusters(problem: Problem, blocks: list[Block]) -> Array | None:
    """A fixed draw, because every eighth cluster could follow a pattern in the design."""
    outer = problem.random.outermost
    n_packed = min(sum(block.rows.outcome.size for block in blocks), problem.rows.size)
    if n_packed < _PILOT_ROWS or outer.size < _PILOT_CLUSTERS:
        return None
    chosen = np.random.default_rng(0).random(outer.size) < 1 / _PILOT_SHARE
    for grade in range(len(problem.outcome.levels)):  # without a row, its thresholds would meet
        chosen[outer.codes[(problem.outcome.grades == grade).argmax()]] = True
    return chosen


def moment_start(likelihood: Likelihood, origin: Array, chosen: Array | None) -> tuple[Array, int]:
    """Parameters from the chosen innermost clusters, and the least level of rule that they need."""
    model, sigma, blocks = likelihood.model, likelihood.sigma, likelihood.blocks
    link, layout = model.link, model.layout
    counts = likelihood.counted(chosen)
    positions = ((block, np.flatnonzero(counts[block.clusters])) for block in blocks)
    blocks = [block.select(some) for block, some in positions if len(some)]
    rows = [x.rows.times(counts[x.clusters]) if likelihood.copies else x.rows for x in blocks]
    pooled = Anchored(PooledLikelihood(model, rows), origin)
    beta = maximize(pooled, origin, None, tolerance=ROUGH_TOLERANCE).params
    correlation = _latent_correlation(model, blocks, counts, beta)
    deviation = np.sqrt(link.latent_variance * correlation / (1 - correlation) / sigma.dimension)
    # Wide random effects make lopsided posteriors, on which the coarsest rule misleads Newton.
    level = int(np.interp(correlation, [0.5, 0.8], [1, 5])) if sigma.size == 1 else 0
    return layout.join(beta / np.sqrt(1 - correlation), deviation * ~sigma.crossing), level


@dataclass(frozen=True)
class Anchored:
    """An objective with a weak pull to one point, so that a subsample always has a maximum."""

    objective: Objective
    anchor: Array

    def evaluate(self, params: Array, state: Any) -> Evaluation:
        free, away = self.objective.evaluate(params, state), params - self.anchor
        return replace(
            free,
            value=free.value - _PULL * (away @ away) / 2,
            gradient=free.gradient - _PULL * away,
            hessian=free.hessian - _PULL * np.eye(len(params)),
        )

    def refined(self, params: Array, state: Any, distance: float) -> Any:
        return self.objective.refined(params, state, distance)


def _latent_correlation(model: RowModel, blocks: list[Block], counts: Array, beta: Array) -> float:
    """A moment estimate, from the products of residuals within clusters."""
    products = expected = 0.0
    for rows, times in ((block.rows, counts[block.clusters]) for block in blocks):
        residual, slope = _residuals(model, rows, beta)
        weight = (rows.outcome != PADDING) * (1.0 if rows.weight is None else rows.weight)
        sums = [
            ((weight * x).sum(0) ** 2 - (weight * x**2).sum(0)) / weight.sum(0)
            for x in (residual, slope)
        ]
        products, expected = products + sums[0] @ times, expected + sums[1] @ times
    ratio = products / max(expected * model.link.latent_variance, 1e-300)
    return float(np.clip(ratio / (1 + max(ratio, 0) / 4), 0.03, 0.85))


def _residuals(model: RowModel, rows: Rowset, beta: Array) -> tuple[Array, Array]:
    """Each row's residual, and how fast its mean grows with a random intercept."""
    eta = rows.predictor(beta)
    if model.layout.n_thresholds:
        _, slope, bend, *_ = model.terms(beta, eta.ravel(), rows.outcome.ravel())
        return slope.reshape(eta.shape), -bend.reshape(eta.shape)
    mean, density = model.link.derivatives(eta, 1)
    return (rows.outcome == EVENT) - mean, density
