"""The sets of rows whose likelihoods are integrated together.

Each grouping is one partition of the rows. Where two crossed groupings share many pairs of rows,
their intersection is one too. A pair must count once, in the finest partition that holds it, so
each partition subtracts its subsets, with the coefficients of inclusion and exclusion.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from probitmarg.data.groupings import intersection
from probitmarg.engines.propagation.graph import Graph
from probitmarg.numerics.arrays import Array, Members, sum_by
from probitmarg.numerics.stacks import cholesky, diagonal

_SHARED_PAIRS = 0.1  # of a grouping's pairs of rows, for an intersection to be worth its own pass
# Trials without the commonest outcome, per effect. Such a cluster's posterior is normal to 1e-4.
_AMPLE = 300

Subsets = Sequence[tuple[int, Array]]  # each with its coefficient


@dataclass(frozen=True)
class Partition:
    """Sets of rows that share some effects. Only the sets that can matter are kept."""

    rows: Array  # the graph's, set by set
    bounds: Array  # (sets + 1,): where in `rows` each set starts
    lines: Array  # of the shared effects b
    basis: Array  # (d, lines, sets): the rows depend on b only through w = basis b
    subsets: Subsets  # each row's subset, numbered set by set
    singles: int  # the coefficient of single trials

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    @property
    def dimension(self) -> int:
        return len(self.basis)

    def sample(self, n_rows: int) -> Partition:
        """Sets with about this many rows in all, and at least 100 of them; always the same ones."""
        n_sets = max(self.size * n_rows // len(self.rows), 100)
        if n_sets >= self.size:
            return self
        sets = np.sort(np.random.default_rng(0).choice(self.size, n_sets, replace=False))
        sizes = np.diff(self.bounds)[sets]
        bounds = np.append(0, np.cumsum(sizes))
        places = np.arange(bounds[-1]) + np.repeat(self.bounds[sets] - bounds[:-1], sizes)
        subsets = [(k, np.unique(x[places], return_inverse=True)[1]) for k, x in self.subsets]
        basis = self.basis[..., sets]
        return Partition(self.rows[places], bounds, self.lines, basis, subsets, self.singles)


def partitions_of(graph: Graph) -> list[Partition]:
    trials = np.bincount(graph.cell, graph.rows.weight)
    found = _with_intersections([level.cluster for level in graph.levels], trials)
    found.sort(key=np.max)  # so that each comes before those that it contains
    partitions = []
    for at, codes in enumerate(found):
        inside = [each for each in found[at + 1 :] if _contains(codes, each)]
        coefficients: list[int] = []
        for each in inside:
            above = zip(coefficients, inside, strict=False)
            coefficients.append(-1 - sum(k for k, other in above if _contains(other, each)))
        subsets = [(k, each) for k, each in zip(coefficients, inside, strict=True) if k]
        if (matters := _sets_that_matter(graph, codes, subsets)).any():
            partitions.append(partition_of(graph, codes, matters, subsets))
    return partitions


def _with_intersections(groupings: list[Array], trials: Array) -> list[Array]:
    def n_pairs(codes: Array) -> float:
        sizes = np.bincount(codes, trials)
        return float(sizes @ (sizes - 1))

    cells = np.arange(len(trials))
    pairs = combinations(groupings, 2) if len(groupings) > 2 else []
    found = list(groupings)
    for parents in [*pairs, groupings]:
        codes = cells if parents is groupings else intersection(parents)
        is_new = not any(x.max() == codes.max() and _contains(x, codes) for x in found)
        if is_new and n_pairs(codes) > _SHARED_PAIRS * min(map(n_pairs, parents)):
            found.append(codes)
    return found


def _contains(outer: Array, inner: Array) -> bool:
    parent = np.empty(inner.max() + 1, outer.dtype)
    parent[inner] = outer
    return bool((parent[inner] == outer).all())


def _shared_lines(graph: Graph, of_cells: Array) -> Array:
    shared = [level.lines for level in graph.levels if _contains(level.cluster, of_cells)]
    return np.concatenate([np.arange(each.start, each.stop) for each in shared])


def _sets_that_matter(graph: Graph, of_cells: Array, subsets: Subsets) -> Array:
    codes, weight = of_cells[graph.cell], np.broadcast_to(graph.weight, graph.size)
    n_outcomes = int(graph.rows.outcome.max()) + 1
    counts = np.bincount(
        codes * n_outcomes + graph.rows.outcome, weight, (of_cells.max() + 1) * n_outcomes
    )
    trials, commonest = counts.reshape(-1, n_outcomes).sum(1), counts.reshape(-1, n_outcomes).max(1)
    matters = (trials > 1) & (trials - commonest < _AMPLE * len(_shared_lines(graph, of_cells)))
    for _, each in subsets:
        # A set that is one of its own subsets has no pairs left.
        matters[of_cells[np.bincount(each)[each] == np.bincount(of_cells)[of_cells]]] = False
    return matters


def partition_of(graph: Graph, of_cells: Array, kept: Array, subsets: Subsets = ()) -> Partition:
    """From each cell's set and subsets, with only the `kept` sets."""
    members, lines = Members(of_cells[graph.cell]), _shared_lines(graph, of_cells)
    place, rows = members.of(np.flatnonzero(kept))
    return Partition(
        rows,
        np.append(0, np.cumsum(members.sizes[kept])),
        lines,
        _basis(graph.columns[lines].take(rows, -1), place),
        [(k, intersection([place, each[graph.cell[rows]]])) for k, each in subsets],
        -1 - sum(k for k, _ in subsets),
    )


def _basis(columns: Array, codes: Array) -> Array:
    """For each set, rows (d, lines, sets) that span its rows' columns (lines, rows).

    Nested intercepts, and slopes on what is constant in the set, then need only one dimension.
    """
    size = codes.max() + 1
    gram = np.array([sum_by(codes, line * columns, size) for line in columns])
    gram /= np.maximum(diagonal(gram).max(0), 1e-300)
    upper = cholesky(gram, 1e-12).swapaxes(0, 1)
    is_new = diagonal(upper) > 1e-5
    return (upper * is_new[:, None])[is_new.any(1)]
