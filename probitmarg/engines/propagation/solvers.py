"""The normal distribution of all the effects, whose precision is I plus a matrix W for each cell.

Propagation needs only its means, each cell's covariance and a log determinant. `Direct` finds them
exactly. `Iterative` finds exact means and approximate covariances, at linear cost.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, cg

from probitmarg.engines.propagation.graph import Graph
from probitmarg.engines.propagation.trees import Tree, TreeRoot
from probitmarg.numerics.arrays import Array, chunks
from probitmarg.numerics.runtime import map_in_order
from probitmarg.numerics.stacks import invert, times, transposed

MAX_WIDTH = 4000  # of a dense block; one `normal` then takes seconds
_MOST_STORED = 100_000_000  # entries of a dense array, of which there are four
# Work, in multiplications of a sparse product: in all, and per entry of W.
_QUICK, _ITERATING = 5e7, 100

_SETTLED, _MOST_ROUNDS = 0.1, 12  # messages go round until their change is this share of the first

Messages = tuple[Array, ...]  # for each tree, what each cell adds to its precision
Product = Callable[[Array], Array]


@dataclass(frozen=True)
class Normal:
    """What a solver finds."""

    cells: Array  # (Q, Q, cells): the covariance of each cell's effects
    clusters: list[Array]  # for each level, that of each cluster's: (q, q, clusters)
    log_pivots: Array  # (effects,): they sum to the log determinant of the precision
    inverse: Product  # the covariance times vectors (effects, ...), perhaps roughly
    messages: Messages = ()
    rounds: int = 0  # of passing them


class Solver(Protocol):
    def normal(self, precision: Array, messages: Messages, rounds: int = 0) -> Normal:
        """From W (Q, Q, cells). An iterative solver goes on from its earlier messages.

        Two results can be differenced only if they had the same number of `rounds`.
        """

    def solve(self, normal: Normal, precision: Product, vectors: Array, tolerance: float) -> Array:
        """The covariance times vectors (effects,) or (effects, k), to a relative tolerance."""


class Direct:
    """The largest tree is eliminated, and the effects that remain, the border, form dense blocks.

    With u = Cξ in the tree and E = C′W_tb, the border has precision S = I + W_bb − E′E. Then
    cov(ξ, border) = −ES⁻¹ and cov(ξ) = I + ES⁻¹E′. Parts of the data that no row connects can go
    in different blocks, so E is stored with each column's number within its block.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, depth = graph, len(graph.nests[0])
        self._tree = tree = Tree(graph.levels[:depth])
        self._border = graph.levels[depth:]
        self._place, self.width = _blocks(graph, tree.span.stop)
        self._size = self.width * (self._place.max(initial=-1) // self.width + 1)

    @property
    def is_quick(self) -> bool:
        """Whether `normal` takes a few hundredths of a second, or no more than iterating would."""
        n_cells, own, lines = self._graph.n_cells, self._tree.lines.stop, len(self._graph.columns)
        sparse_products = 2 * n_cells * own * (lines - own) * self.width
        work = sparse_products + 10 * self._n_stored + self._size * self.width**2 / 6
        return work < _QUICK + _ITERATING * n_cells * lines**2

    @property
    def is_possible(self) -> bool:
        return self.is_quick or (self.width <= MAX_WIDTH and self._n_stored <= _MOST_STORED)

    @property
    def _n_stored(self) -> int:
        return (self._tree.slots.size + self._size) * self.width

    def normal(self, precision: Array, messages: Messages, rounds: int = 0) -> Normal:
        tree, own = self._tree, self._tree.lines
        root = tree.root(tree.by_leaf(precision[own, own]))
        if self._border:
            return self._with_border(precision, root)
        leaves = root.covariance
        return Normal(
            leaves.take(tree.leaf.cluster, -1),
            tree.own_blocks(leaves),
            root.log_pivots,
            root.times,
        )

    def solve(self, normal: Normal, precision: Product, vectors: Array, tolerance: float) -> Array:
        return normal.inverse(vectors)

    def _with_border(self, precision: Array, root: TreeRoot) -> Normal:
        tree, width, size, place = self._tree, self.width, self._size, self._place
        own, rest, n_own = tree.lines, slice(tree.lines.stop, None), tree.span.stop
        across, within, pattern, positions = self._indices
        of_cells = root.leaves.take(tree.leaf.cluster, -1)
        entries = times(transposed(of_cells), precision[own, rest])
        dense: Array = np.bincount(across.ravel(), entries.ravel(), n_own * width)
        coupling = sparse.csr_array((dense[positions], *pattern), (n_own, size))  # E
        dense = dense.reshape(n_own, width)
        schur = np.bincount(within.ravel(), precision[rest, rest].ravel(), size * width)
        blocks = (schur.reshape(size, width) - coupling.T @ dense).reshape(-1, width, width)
        blocks += np.eye(width)
        pivots = np.linalg.cholesky(blocks).diagonal(0, 1, 2).ravel()[place]
        border = np.linalg.inv(blocks)
        spread = coupling @ border.reshape(size, width)  # ES⁻¹
        added = np.einsum("alw,blw->abl", spread[tree.slots], dense[tree.slots])
        added += np.eye(len(added))[..., None]
        leaves = times(root.leaves, times(added, transposed(root.leaves)))
        cells = np.empty_like(precision)
        cells[own, own], cells[rest, rest] = leaves.take(tree.leaf.cluster, -1), border.take(within)
        cells[own, rest] = -times(of_cells, spread.take(across))
        cells[rest, own] = transposed(cells[own, rest])

        def inverse(vectors: Array) -> Array:
            inner = root.transpose @ vectors[:n_own]
            outer = -(coupling.T @ inner)
            outer[place] += vectors[n_own:]
            outer = (border @ outer.reshape(len(border), width, -1)).reshape(outer.shape)
            return np.concatenate([root.matrix @ (inner - coupling @ outer), outer[place]])

        clusters = [cells[x.lines, x.lines].take(x.example, -1) for x in self._border]
        log_pivots = np.append(root.log_pivots, 2 * np.log(pivots))
        return Normal(cells, tree.own_blocks(leaves) + clusters, log_pivots, inverse)

    @cached_property
    def _indices(self) -> tuple[Array, Array, tuple[Array, Array], Array]:
        """Each cell's entries in the dense E and S; E's sparse pattern, and where that lies."""
        tree, width = self._tree, self.width
        rows = tree.slots.take(tree.leaf.cluster, -1)[:, None]
        columns = self._place[Graph.slots(self._border) - tree.span.stop]
        row, column = np.divmod(np.unique(rows * self._size + columns), self._size)
        pattern = column, np.searchsorted(row, np.arange(tree.span.stop + 1))
        local = columns % width
        return (
            rows * width + local,
            columns[:, None] * width + local,
            pattern,
            row * width + column % width,
        )


def _blocks(graph: Graph, n_before: int) -> tuple[Array, int]:
    """The place of each effect of the border among blocks of equal width; and that width."""
    if n_before == graph.n_effects:
        return np.zeros(0, int), 1
    outermost = graph.levels[0]
    slots = Graph.slots(graph.levels[len(graph.nests[0]) :]) - n_before + outermost.size
    edges = np.tile(outermost.cluster, len(slots)), slots.ravel()
    n_nodes = outermost.size + graph.n_effects - n_before
    links = sparse.coo_array((np.ones(slots.size, bool), edges), (n_nodes, n_nodes))
    part = connected_components(links, directed=False)[1][outermost.size :]
    sizes = np.bincount(part)
    block = ((np.cumsum(sizes) - sizes) // sizes.max())[part]
    filled, order = np.bincount(block), np.argsort(part, kind="stable")
    place = np.empty(len(part), np.intp)
    place[order] = np.arange(len(part))
    return place + block * filled.max() - (np.cumsum(filled) - filled)[block], int(filled.max())


class Iterative:
    """Means by conjugate gradients, and covariances by Gaussian belief propagation among the trees.

    Each cell sends each of its trees a precision. It takes the trees' leaves as independent, with
    the precisions that they would have without it. That is exact if the data have no cycles, and
    nearly so if the cycles are long or weak, as they are when clusters meet many others at random.

    Even then they add up in one direction: all of one grouping's effects can rise as another's
    fall. So the model in which every cluster has the same effects is solved exactly, once with and
    once without the terms between trees, and the difference is added.
    """

    def __init__(self, graph: Graph) -> None:
        self._trees = [Tree([graph.level(each) for each in nest]) for nest in graph.nests]
        self._n_clusters = [level.size for level in graph.levels for _ in range(level.dimension)]

    def normal(self, precision: Array, messages: Messages, rounds: int = 0) -> Normal:
        trees = self._trees
        messages = messages or tuple(precision[tree.lines, tree.lines] for tree in trees)
        roots, log_pivots = self._roots(messages)
        changes: list[np.floating] = []
        while len(changes) < (rounds or _MOST_ROUNDS):
            cells, messages, log_ratios = self._round(precision, messages, roots)
            before, (roots, log_pivots) = log_pivots, self._roots(messages)
            changes.append(np.linalg.norm(log_pivots - before))
            if not rounds and len(changes) > 1 and changes[-1] <= _SETTLED * changes[0] + 1e-9:
                break
        # Bethe's log determinant. The cells' terms are put with one of their effects.
        log_pivots[: trees[0].levels[0].size] += np.bincount(trees[0].levels[0].cluster, log_ratios)
        joint = np.diag(self._n_clusters) + precision.sum(-1)
        apart = block_diag(*(joint[tree.lines, tree.lines] for tree in trees))
        common = np.linalg.inv(joint) - np.linalg.inv(apart)
        log_pivots[0] += np.linalg.slogdet(joint)[1] - np.linalg.slogdet(apart)[1]
        cells += common[..., None]
        clusters = [
            block
            for tree, root in zip(trees, roots, strict=True)
            for block in tree.own_blocks(root.covariance + common[tree.lines, tree.lines, None])
        ]
        starts = np.cumsum(self._n_clusters) - self._n_clusters

        def inverse(vectors: Array) -> Array:
            own = [x.times(vectors[tree.span]) for tree, x in zip(trees, roots, strict=True)]
            shared = common @ np.add.reduceat(vectors, starts)
            return np.concatenate(own) + np.repeat(shared, self._n_clusters, 0)

        return Normal(cells, clusters, log_pivots, inverse, messages, len(changes))

    def _roots(self, messages: Messages) -> tuple[list[TreeRoot], Array]:
        roots = [x.root(x.by_leaf(each)) for x, each in zip(self._trees, messages, strict=True)]
        return roots, np.concatenate([root.log_pivots for root in roots])

    def _round(
        self, precision: Array, messages: Messages, roots: list[TreeRoot]
    ) -> tuple[Array, Messages, Array]:
        """Each cell's covariance and new messages; and its term in the log determinant."""
        beliefs = [invert(root.covariance)[0] for root in roots]
        cells, log_ratios = np.empty(precision.shape), np.empty(precision.shape[-1])
        sent = tuple(np.empty(each.shape) for each in messages)

        def work(part: slice) -> None:
            joint, cavities = precision[..., part].copy(), []
            for tree, belief, message in zip(self._trees, beliefs, messages, strict=True):
                cavities.append(belief.take(tree.leaf.cluster[part], -1) - message[..., part])
                joint[tree.lines, tree.lines] += cavities[-1]
            cells[..., part], ratio = invert(joint)
            for tree, cavity, message in zip(self._trees, cavities, sent, strict=True):
                marginal, determinant = invert(joint[tree.lines, tree.lines].copy())
                np.subtract(marginal, cavity, out=message[..., part])
                ratio *= determinant
            log_ratios[part] = np.log(ratio)

        list(map_in_order(work, list(chunks(len(log_ratios), 65_536 // len(precision)))))
        return cells, sent, log_ratios

    def solve(self, normal: Normal, precision: Product, vectors: Array, tolerance: float) -> Array:
        shape = (len(vectors),) * 2
        operator, rough = (
            LinearOperator(shape, x, dtype=float) for x in (precision, normal.inverse)
        )
        lines = vectors.reshape(len(vectors), -1).T
        solved = list(
            map_in_order(lambda x: cg(operator, x, rtol=tolerance, M=rough)[0], list(lines))
        )
        return np.transpose(solved).reshape(vectors.shape)
