"""Array types, and matrices kept as lists of columns.

A column has one value per row, or a single value that stands for every row. Lists of columns let a
changed design share all its unchanged columns with the original.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probitmarg.errors import ProbitmargError

type Array = NDArray[Any]
type Columns = Sequence[Array]

ONE = np.ones(1)
ZERO = np.zeros(1)


def numbers_in(argument: str, given: Any) -> Array:
    """An argument as floats."""
    try:
        return np.array(given, float)
    except (TypeError, ValueError) as error:
        raise ProbitmargError(f"{argument} must be numbers, not {given!r:.60}.") from error


def pick(column: Any, rows: Array | slice) -> Any:
    """Some rows of a column. A single value still stands for all of them."""
    return column if len(column) == 1 else column[rows]


def stack(columns: Columns, n_rows: int, rows: Array | slice = slice(None)) -> Array:
    """The chosen rows as a dense array of shape (columns, rows)."""
    size = len(range(n_rows)[rows]) if isinstance(rows, slice) else len(rows)
    dense = np.empty((len(columns), size))
    for target, column in zip(dense, columns, strict=True):
        target[:] = pick(column, rows)
    return dense


def combine(columns: Columns, coefficients: Array) -> Array:
    """The linear combination of the columns."""
    pairs = list(zip(columns, coefficients, strict=True))
    shared = sum((x[0] * coefficient for x, coefficient in pairs if len(x) == 1), 0.0)
    total = np.full(max(map(len, columns), default=1), shared)
    for rows in chunks(len(total)):
        for column, coefficient in pairs:
            if len(column) > 1:
                total[rows] += coefficient * column[rows]
    return total


def cross(left: Array, right: Array) -> Array:
    """Sums of products over all axes but the first. Unlike @, dot always lets other threads run."""
    return np.dot(left.reshape(len(left), -1), right.reshape(len(right), -1).T)


def chunks(n_rows: int, size: int = 32_768) -> Iterator[slice]:
    """Slices that cover the rows, small enough for the work on each to stay in cache."""
    size = max(size, 1)
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def sum_by(codes: Array, values: Array, n_groups: int) -> Array:
    """Sum the last axis within groups."""
    lines = values.reshape(-1, len(codes))
    sums = [np.bincount(codes, line, n_groups) for line in lines]
    return np.reshape(sums, (*values.shape[:-1], n_groups))


def summing(codes: Array, weights: Array, n_groups: int) -> sparse.csc_array:
    """The matrix (groups, rows) that sums weighted rows within groups."""
    return sparse.csc_array((weights, codes, np.arange(len(codes) + 1)), (n_groups, len(codes)))


class Members:
    """The rows of each cluster, in their own order."""

    def __init__(self, cluster: Array, n_clusters: int = 0) -> None:
        self.order, self.sizes = _order_by(cluster), np.bincount(cluster, minlength=n_clusters)
        self.starts = np.cumsum(self.sizes) - self.sizes

    def of(self, clusters: Array) -> tuple[Array, Array]:
        """For every row of these clusters: its cluster's place among them, and its number."""
        sizes = self.sizes[clusters]
        place = np.repeat(np.arange(len(clusters)), sizes)
        shift = self.starts[clusters] - (np.cumsum(sizes) - sizes)
        return place, self.order[np.arange(len(place)) + shift[place]]


def _order_by(cluster: Array) -> Array:
    """Row numbers sorted by cluster, and in their own order within each."""
    if (cluster[1:] >= cluster[:-1]).all():
        return np.arange(len(cluster))
    # Sorting one combined key is several times faster than a stable argsort.
    keys = cluster.astype(np.int64) << 32
    keys |= np.arange(len(cluster))
    keys.sort()
    keys &= 2**32 - 1
    return keys


def normalize(log_terms: Array, axis: int) -> tuple[Array, Array]:
    """The log of the sum of exponentials, and each term's share of the sum. Works in place."""
    top = log_terms.max(axis, keepdims=True)
    log_terms -= top
    shares = np.exp(log_terms, out=log_terms)
    total = shares.sum(axis, keepdims=True)
    shares *= 1 / total
    return (top + np.log(total)).squeeze(axis), shares
