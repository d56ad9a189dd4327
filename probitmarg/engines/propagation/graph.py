"""Which effects each row touches.

All the effects of all the clusters form one vector u, grouping by grouping. A row has Q of them,
its lines. A cell is a set of rows that share all their clusters, and so all their effects.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from probitmarg.data.groupings import Grouping, intersection
from probitmarg.engines.rows import Rowset
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import ONE, Array, Members, stack


@dataclass(frozen=True, eq=False)
class Level:
    """One grouping's effects."""

    grouping: Grouping
    lines: slice  # among a row's Q
    start: int  # in u
    cluster: Array  # of each cell

    @property
    def dimension(self) -> int:
        return self.lines.stop - self.lines.start

    @property
    def size(self) -> int:
        return self.grouping.size

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.dimension * self.size)

    def of(self, vector: Array) -> Array:
        """A view of its part of u: shape (q, clusters)."""
        return vector[self.span].reshape(self.dimension, self.size)

    def slots(self, clusters: Array) -> Array:
        """Where in u these clusters' effects are: shape (q, clusters)."""
        return self.start + self.size * np.arange(self.dimension)[:, None] + clusters

    @cached_property
    def example(self) -> Array:
        """One cell of each cluster."""
        cells = np.empty(self.size, np.intp)
        cells[self.cluster] = np.arange(len(self.cluster))
        return cells


class Graph:
    """Rows of one outcome each, in standard units: one of each cell, and then the others."""

    def __init__(self, problem: Problem) -> None:
        random, rows, outcome = problem.random, problem.rows, problem.outcome
        some, kind, weight = outcome.single_outcomes()
        source = np.arange(rows.size)[some]
        self.nests = _nests(random.groupings)
        groupings = [grouping for nest in self.nests for grouping in nest]
        cells = Members(intersection([each.codes for each in groupings])[source])
        order = np.append(cells.order[cells.starts], np.delete(cells.order, cells.starts))
        self.source = source = source[order]
        self.n_cells, self._repeated = len(cells.sizes), np.flatnonzero(cells.sizes > 1)
        n_others = cells.sizes[self._repeated] - 1
        self.cell = np.append(np.arange(self.n_cells), np.repeat(self._repeated, n_others))
        self._starts = self.n_cells + np.cumsum(n_others) - n_others
        offset = problem.sample.offset
        self.rows = Rowset(
            problem.transform @ stack(problem.regressors, rows.size, source),
            kind[order],
            None if weight is None else weight[order],
            None if offset is None else offset[source],
        )
        owners = [groupings.index(each) for each in random.grouping_of_each_effect]
        self.effect = np.argsort(owners, kind="stable")  # the model's, for each line
        self.line = np.argsort(self.effect)  # and the reverse
        whitening = random.sigma.whitening.T[self.effect]
        self.columns = whitening @ stack(random.design(rows), rows.size, source)  # z: (Q, rows)
        self.levels: list[Level] = []
        line = self.n_effects = 0
        for grouping, dimension in zip(groupings, np.bincount(owners).tolist(), strict=True):
            lines, cluster = slice(line, line + dimension), grouping.codes[source[: self.n_cells]]
            self.levels.append(Level(grouping, lines, self.n_effects, cluster))
            line, self.n_effects = lines.stop, self.levels[-1].span.stop
        slots = self.slots(self.levels).T.astype(np.int32)[self.cell]
        ends = np.arange(0, slots.size + 1, line, dtype=np.int32)
        # Z: (rows, effects)
        self.design = sparse.csr_array(
            (self.columns.T.ravel(), slots.ravel(), ends), (self.size, self.n_effects)
        )

    @property
    def size(self) -> int:
        return len(self.source)

    @property
    def weight(self) -> Array:
        return ONE if self.rows.weight is None else self.rows.weight

    @property
    def source_of_effects(self) -> Array:
        """For each effect, one of the problem's rows that has it."""
        return np.concatenate([np.tile(x.grouping.examples, x.dimension) for x in self.levels])

    def level(self, grouping: Grouping) -> Level:
        return next(level for level in self.levels if level.grouping is grouping)

    @staticmethod
    def slots(levels: list[Level]) -> Array:
        """Where in u each cell's effects are: shape (lines, cells)."""
        return np.vstack([level.slots(level.cluster) for level in levels])

    def by_cell(self, values: Array) -> Array:
        """Sums of the last axis, from rows to cells. Overwrites the values."""
        if self.n_cells == self.size:
            return values
        values[..., self._repeated] += np.add.reduceat(values, self._starts, -1)
        return values[..., : self.n_cells]

    def by_row(self, values: Array, rows: slice) -> Array:
        """The last axis, from cells to some of their rows."""
        return values[..., rows] if rows.stop <= self.n_cells else values.take(self.cell[rows], -1)


def _nests(groupings: tuple[Grouping, ...]) -> list[list[Grouping]]:
    """Chains in which each grouping contains the next. The first has the most clusters."""
    left, nests = sorted(groupings, key=lambda each: (-each.size, each.name)), []
    while left:
        nest = [left[0]]
        for grouping in left[1:]:
            if grouping.contains(nest[0]):
                nest.insert(0, grouping)
        nests.append(nest)
        left = [grouping for grouping in left if grouping not in nest]
    return nests
