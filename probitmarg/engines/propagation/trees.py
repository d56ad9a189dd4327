"""The normal distribution of nested effects, exactly and at linear cost.

The precision is I plus, for each innermost cluster (a leaf), a matrix on its own effects and its
ancestors'. Eliminating a level's own effects o leaves a matrix on the ancestors p:

    I + W_oo = (UU′)⁻¹,   E = U′W_op,   W_pp ← W_pp − E′E.

Then u_o = U(ξ_o − E u_p) for independent standard normals ξ. So u = Cξ, where each effect's row of
C involves only its own cluster and that cluster's ancestors.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from probitmarg.engines.propagation.graph import Level
from probitmarg.numerics.arrays import Array, sum_by
from probitmarg.numerics.stacks import diagonal, inverse_root, times, transposed


@dataclass(frozen=True)
class TreeRoot:
    """A square root of the covariance of a tree's effects."""

    leaves: Array  # (lines, lines, leaves): the rows of C that a leaf's effects use
    matrix: sparse.csr_array  # C
    log_pivots: Array  # (effects,): they sum to the log determinant of the precision

    @property
    def covariance(self) -> Array:
        return times(self.leaves, transposed(self.leaves))

    @cached_property
    def transpose(self) -> sparse.csc_array:
        return self.matrix.T

    def times(self, vectors: Array) -> Array:
        """The covariance times vectors."""
        return self.matrix @ (self.transpose @ vectors)


class Tree:
    """Levels from the outermost, each inside the one before."""

    def __init__(self, levels: list[Level]) -> None:
        self.levels, self.leaf = levels, levels[-1]
        self.lines = slice(levels[0].lines.start, self.leaf.lines.stop)
        self.span = slice(levels[0].start, self.leaf.span.stop)
        self._parents = [a.cluster[b.example] for a, b in pairwise(levels)]
        # For each level, where its clusters' ancestors and then they themselves are in the tree.
        paths = [
            np.vstack([each.slots(each.cluster[level.example]) for each in levels[: at + 1]])
            - self.span.start
            for at, level in enumerate(levels)
        ]
        self.slots = paths[-1]
        rows = [np.tile(path.T, (x.dimension, 1)) for x, path in zip(levels, paths, strict=True)]
        self._columns = np.concatenate([each.ravel() for each in rows]).astype(np.int32)
        lengths = np.concatenate([[0], *(np.full(*each.shape) for each in rows)])
        self._ends = np.cumsum(lengths, dtype=np.int32)

    def by_leaf(self, of_cells: Array) -> Array:
        return sum_by(self.leaf.cluster, of_cells, self.leaf.size)

    def root(self, precision: Array) -> TreeRoot:
        """From the matrices W of the leaves."""
        steps = []
        for at in reversed(range(len(self.levels))):
            above = len(precision) - self.levels[at].dimension
            own = precision[above:, above:] + np.eye(len(precision) - above)[..., None]
            upper = inverse_root(own)
            coupling = times(transposed(upper), precision[above:, :above])
            steps.append((upper, coupling))
            if at:
                left = precision[:above, :above] - times(transposed(coupling), coupling)
                precision = sum_by(self._parents[at - 1], left, self.levels[at - 1].size)
        root = steps.pop()[0]
        rows, pivots = [root], [diagonal(root)]
        for parent, (upper, coupling) in zip(self._parents, reversed(steps), strict=True):
            above, inherited = len(root), root.take(parent, -1)
            root = np.zeros((above + len(upper), above + len(upper), len(parent)))
            root[:above, :above], root[above:, above:] = inherited, upper
            root[above:, :above] = -times(upper, times(coupling, inherited))
            rows.append(root[above:])
            pivots.append(diagonal(upper))
        entries = np.concatenate([each.swapaxes(1, 2).ravel() for each in rows])
        matrix = sparse.csr_array((entries, self._columns, self._ends), (len(self._ends) - 1,) * 2)
        return TreeRoot(root, matrix, -2 * np.log(np.concatenate([x.ravel() for x in pivots])))

    def own_blocks(self, of_leaves: Array) -> list[Array]:
        """For each level, its clusters' blocks (q, q, clusters) of the leaves' matrices."""
        blocks = []
        for level in self.levels:
            own = slice(level.lines.start - self.lines.start, level.lines.stop - self.lines.start)
            blocks.append(of_leaves[own, own].take(self.leaf.cluster[level.example], -1))
        return blocks
