"""Fine product rules, without the nodes at which one cluster's posterior is negligible.

With large variances a posterior is a plateau between cliffs, and most nodes lie beyond them. Its
log is concave, so the tangent plane at a cell's centre bounds it over the whole cell.
"""

from functools import cache

import numpy as np

from probitmarg.engines.quadrature.integrand import Integrand
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.hermite import Rule, rule

_NEGLIGIBLE = 17.0  # in the log density, below its highest: a share of 4e-8
_CELL_NODES = {2: 5, 3: 3}  # along each edge; this affects only the time


def pruned_rule(level: int, integrand: Integrand, placement: Array) -> Rule:
    """For a block of one cluster."""
    full, linear = rule(level, len(placement)), placement[:, 1:, 0]
    centres, cell_of_node, width = _cells(level, len(placement))
    value, gradient, _ = integrand.log_density(placement[:, :1, 0] + linear @ centres)
    bound = value + np.abs(linear.T @ gradient).sum(0) * width / 2
    kept = np.flatnonzero((bound > value.max() - _NEGLIGIBLE)[cell_of_node])
    return Rule(full.nodes.take(kept, 1), full.log_weights[kept])


@cache
def _cells(level: int, dimension: int) -> tuple[Array, Array, float]:
    """The centres (q, cells) of cubes that cover a rule, each node's cube, and their width."""
    width = _CELL_NODES[dimension] * np.diff(rule(level).nodes[0]).min()
    nodes = rule(level, dimension).nodes
    steps = np.round(nodes / width).astype(np.intp)
    keys = np.ravel_multi_index(tuple(steps - steps.min()), [np.ptp(steps) + 1] * dimension)
    _, examples, cells = np.unique(keys, True, True)
    return steps[:, examples] * width, cells, width
