"""The correlation between two outcomes in one cluster that a mixed model implies."""

import numpy as np

from probitmarg.estimands.predictions import as_observed
from probitmarg.estimands.record import Record
from probitmarg.model.mean import rough_rule
from probitmarg.numerics.arrays import Array

_MOST_PAIRS = 4000  # their mean is then good to about 0.002


def pairs_of(order: Array, clusters: Array, trials: Array, adjacent: bool) -> tuple[Array, Array]:
    """The rows of pairs of trials in one cluster: all of them, or a fixed sample of many.

    `order` lists the rows by cluster and time.
    """
    sizes = np.bincount(clusters, trials)
    counts = sizes - 1 if adjacent else sizes * (sizes - 1) / 2
    ends = np.cumsum(counts)
    chosen = _chosen(ends[-1])
    cluster = np.searchsorted(ends, chosen, side="right")
    number = chosen - (ends - counts)[cluster]
    # Trial j and an earlier trial i are pair j(j − 1)/2 + i of their cluster.
    later = number + 1 if adjacent else np.floor((1 + np.sqrt(1 + 8 * number)) / 2)
    earlier = number if adjacent else number - later * (later - 1) / 2
    places = (np.cumsum(sizes) - sizes)[cluster] + np.clip([earlier, later], 0, sizes[cluster] - 1)
    first, second = order[np.searchsorted(np.cumsum(trials[order]), places, side="right")]
    return first, second


def some_of(first: Array, second: Array) -> tuple[Array, Array]:
    """All these pairs, or a fixed sample if there are many."""
    chosen = _chosen(len(first)).astype(int)
    return first[chosen], second[chosen]


def _chosen(n_pairs: float) -> Array:
    if n_pairs <= 2 * _MOST_PAIRS:
        return np.arange(round(n_pairs))
    return np.floor(np.sort(np.random.default_rng(0).random(_MOST_PAIRS)) * n_pairs)


def implied_correlation(record: Record, first: Array, second: Array) -> float:
    """The mean correlation of the outcomes over these pairs of rows.

    Two rows' random parts are a shared normal, scaled for each, plus a part of the second's own.
    """
    random, rows = record.problem.random, record.sample.rows
    surface = as_observed(record).at(record.params)
    one, two = (random.loadings(record.factor, rows, each) for each in (first, second))
    together = [each.codes[first] == each.codes[second] for each in random.grouping_of_each_effect]
    products = np.where(together, one * two, 0)
    spread = np.linalg.norm(one, axis=0)
    shared = products.sum(0) / np.maximum(spread, 1e-300)
    own = ((two**2).sum(0) - shared**2).clip(0)
    eta = np.broadcast_to(surface.eta, rows.size)
    nodes, weights = rough_rule(record.link.trapezoid_step, max(spread.max(), np.abs(shared).max()))
    given_one = record.link.cdf(eta[first, None] + spread[:, None] * nodes)
    given_two = _mean(record, eta[second, None] + shared[:, None] * nodes, own)
    p, q = given_one @ weights, given_two @ weights
    covariance = (given_one * given_two) @ weights - p * q
    return float(np.mean(covariance / np.sqrt(np.maximum(p * (1 - p) * q * (1 - q), 1e-300))))


def _mean(record: Record, eta: Array, variance: Array) -> Array:
    """m for rows (pairs, nodes). Pairs with nearly the same variance share one table."""
    levels = (
        np.expm1(np.log1p(variance).round(2))
        if len(np.unique(variance.round(9))) > 2
        else variance.round(9)
    )
    result = np.empty_like(eta)
    for level in np.unique(levels):
        part = eta[levels == level]
        result[levels == level] = record.link.mean(part.ravel(), np.array([level]), 0).reshape(
            part.shape
        )
    return result
