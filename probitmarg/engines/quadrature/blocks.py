"""Clusters of similar size packed into dense arrays, so that the work is matrix products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from probitmarg.data.outcome import Outcome
from probitmarg.engines.rows import PADDING, Rowset
from probitmarg.numerics.arrays import Array, Columns, Members, chunks, pick, stack
from probitmarg.numerics.runtime import map_in_order

# These affect only the time. `benchmarks.speed fits` shows their effect.
BLOCK_PAIRS = 160_000  # (row, node) pairs in one task: an array of them is 1.3 MB, to stay in cache
_OVERHEAD_PAIRS = 36_000  # pairs that take as long as the Python overhead of one more block
_TYPICAL_NODES = 8  # blocks are packed before any cluster has chosen its rule
_SIZE_RATIO = 1.12  # sizes this close are padded to the same size


@dataclass(frozen=True)
class Block:
    """C clusters padded to m rows each: arrays of shape (m, C), and (P, m, C) for the design.

    The design has the fixed effects, then for each entry of L the column of Z that it scales.
    """

    clusters: Array
    rows: Rowset

    @property
    def width(self) -> int:
        return self.rows.outcome.shape[0]

    def select(self, positions: Array) -> Block:
        if len(positions) == len(self.clusters):
            return self
        return Block(self.clusters[positions], self.rows.take(positions))


@dataclass(frozen=True)
class Task:
    """Some clusters of one block, to be integrated with one rule."""

    source: Block
    positions: Array
    level: int

    def block(self) -> Block:
        return self.source.select(self.positions)


def pack(
    columns: Columns,
    transform: Array,
    observed: Outcome,
    offset: Array | None,
    cluster: Array,
) -> list[Block]:
    """Pack rows by cluster, except for cluster −1. The design is `transform` times the columns."""
    source, outcome, weight = observed.single_outcomes()
    if cluster.min() < 0:
        kept = np.flatnonzero(cluster[source] >= 0)
        source = kept if isinstance(source, slice) else source[kept]
        outcome, weight = outcome[kept], None if weight is None else weight[kept]
    members, n_rows = Members(cluster[source]), len(cluster)
    order, sizes, starts = members.order, members.sizes, members.starts
    widths = _padded_widths(sizes)

    def pack_width(width: int) -> Block:
        clusters = np.flatnonzero(widths == width)
        shape = (width, len(clusters))
        packed = Rowset(
            np.empty((len(transform), *shape)),
            np.empty(shape, np.int8),
            None if weight is None else np.empty(shape),
            None if offset is None else np.empty(shape),
        )

        def fill(part: slice) -> None:
            padding = np.arange(width)[:, None] >= sizes[clusters[part]]
            slots = order.take(np.arange(width)[:, None] + starts[clusters[part]], mode="clip")
            rows = slots if isinstance(source, slice) else source[slots]
            for some in chunks(width, 32_768 // rows.shape[1]):
                dense = np.dot(transform, stack(columns, n_rows, rows[some].ravel()))
                packed.design[:, some, part] = dense.reshape(len(dense), -1, rows.shape[1])
            packed.outcome[:, part] = np.where(padding, PADDING, outcome[slots])
            if packed.weight is not None:
                packed.weight[:, part] = pick(weight, slots)
            if packed.offset is not None:
                packed.offset[:, part] = pick(offset, rows)

        list(map_in_order(fill, list(chunks(len(clusters), max(16_384 // width, 8)))))
        return Block(clusters, packed)

    return [pack_width(int(width)) for width in np.flatnonzero(np.bincount(widths))]


def plan(
    blocks: list[Block], level: Array, active: Array, rule_size: Callable[[int], int]
) -> Iterator[Task]:
    """Split the active clusters into tasks. A few clusters join a finer rule if that is quicker."""
    for block in blocks:
        positions = np.flatnonzero(active[block.clusters])
        wanted = level[block.clusters[positions]]
        counts = np.bincount(wanted)
        levels = np.flatnonzero(counts)
        per_node = block.width + 1 + len(block.rows.design) // 4
        pairs = np.array([per_node * rule_size(each) for each in levels.tolist()])
        joins = _join_upwards(pairs, counts[levels], _OVERHEAD_PAIRS)
        target = np.zeros(len(counts), int)
        target[levels] = joins
        assigned = target[wanted]
        for join in sorted(set(joins)):
            members = positions[assigned == join]
            n_tasks = -(-len(members) * pairs[join] // BLOCK_PAIRS)
            for part in chunks(len(members), -(-len(members) // int(n_tasks))):
                yield Task(block, members[part], int(levels[join]))


def _padded_widths(sizes: Array) -> Array:
    band = np.ceil(np.log(np.arange(1, sizes.max() + 1)) / np.log(_SIZE_RATIO)).astype(int)
    bands = band[sizes - 1]
    counts = np.bincount(bands)
    widest = np.zeros(len(counts), int)
    distinct = np.flatnonzero(np.bincount(sizes))
    widest[band[distinct - 1]] = distinct
    used = np.flatnonzero(counts)
    joins = _join_upwards(widest[used] * _TYPICAL_NODES, counts[used], _OVERHEAD_PAIRS)
    widest[used] = widest[used][joins]
    return widest[bands]


def _join_upwards(costs: Array, counts: Array, overhead: float) -> list[int]:
    """For classes in rising cost, the class that each joins while the waste is under overhead."""
    joins, leader, waste = [], len(costs) - 1, 0.0
    for index in reversed(range(len(costs))):
        waste += counts[index] * (costs[leader] - costs[index])
        if waste > overhead:
            leader, waste = index, 0.0
        joins.append(leader)
    return joins[::-1]
