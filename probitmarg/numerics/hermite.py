"""A ladder of Gauss–Hermite rules, each finer and wider than the last."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import roots_hermitenorm

from probitmarg.numerics.arrays import Array

ORDERS = np.array(
    [3, 5, 7, 9, 11, 13, 15, 18, 22, 27, 34, 44, 58, 78, 108, 150, 220, 330, 500, 800, 1400, 2600]
    + [5_000 * 2**doublings for doublings in range(5)]
)
# A product rule grows as a power of the dimension, so the ladder ends sooner.
TOP_LEVEL = {1: len(ORDERS) - 1, 2: 20, 3: 15}


@dataclass(frozen=True)
class Rule:
    """Nodes z and log weights with ∫ f(z) dz / (2π)^(q/2) ≈ Σ exp(log_weights) f(z)."""

    nodes: Array  # (q, K)
    log_weights: Array  # (K,)

    @property
    def size(self) -> int:
        return len(self.log_weights)

    @cached_property
    def basis(self) -> Array:
        """(1, z) at each node: shape (1 + q, K)."""
        return np.vstack([np.ones(self.size), self.nodes])

    @cached_property
    def products(self) -> Array:
        """Every product of two entries of the basis: shape ((1 + q)², K)."""
        return (self.basis[:, None] * self.basis).reshape(-1, self.size)

    @cached_property
    def normal_weights(self) -> Array:
        """Weights for an expectation over the standard normal."""
        return np.exp(self.log_weights - (self.nodes**2).sum(0) / 2)

    def times(self, other: Rule) -> Rule:
        """The product rule, with the other's nodes varying fastest."""
        nodes = [np.repeat(self.nodes, other.size, axis=1), np.tile(other.nodes, self.size)]
        return Rule(np.vstack(nodes), np.add.outer(self.log_weights, other.log_weights).ravel())


@cache
def rule(level: int, dimension: int = 1) -> Rule:
    """The rule at one level of the ladder, without the far nodes that carry no weight."""
    reach = min(3.7 * ORDERS[level] ** 0.21, 18)
    if dimension > 1:
        full = rule(level, dimension - 1).times(rule(level))
        near = (full.nodes**2).sum(0) <= reach**2
        return Rule(full.nodes[:, near], full.log_weights[near])
    nodes, weights = roots_hermitenorm(int(ORDERS[level]))
    near = np.abs(nodes) <= reach
    log_weights = np.log(weights[near] / np.sqrt(2 * np.pi)) + nodes[near] ** 2 / 2
    return Rule(nodes[None, near], log_weights)


def level_with(n_nodes: int, dimension: int) -> int | None:
    """The first level with at least this many nodes on each axis, if there is one."""
    levels = range(TOP_LEVEL[dimension] + 1)
    return next((level for level in levels if rule(level).size >= n_nodes), None)


def level_for(level: Array, error: Array, tolerance: float | Array) -> Array:
    """Predict the level that brings each error within tolerance.

    The number of correct digits grows a little more slowly than the order of the rule.
    """
    digits = -np.log(np.clip(error, 1e-300, 0.1))
    growth = np.minimum((-np.log(tolerance) / digits) ** 1.3, 4)
    wanted = np.maximum(np.searchsorted(ORDERS, ORDERS[level] * growth), level + 1)
    return np.where(error > tolerance, wanted, level)
