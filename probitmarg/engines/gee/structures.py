"""Working correlations R: their moment estimates, which are statsmodels', and roots of R⁻¹.

A row may stand for several trials. Its residual is then their Pearson residuals' sum over the root
of their number, and its columns are times that root.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probitmarg.errors import ConvergenceError
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.stacks import inverse_root

_LEAST_EIGENVALUE = 0.01  # that a matrix gets if it is not positive definite, as in statsmodels


@dataclass(frozen=True)
class Panel:
    """Some clusters, with their rows one after another, in order of time."""

    rows: Array  # (n,) of the problem
    sizes: Array  # (C,)
    root_trials: Array  # (n,), or one value for all
    occasions: Array | None  # (n,), numbered from 0

    @cached_property
    def starts(self) -> Array:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def trials(self) -> Array:
        """In each cluster."""
        return self.totals(np.broadcast_to(self.root_trials**2, len(self.rows)))

    @cached_property
    def patterns(self) -> tuple[Array, Array]:
        """For clusters of one size m: the distinct sets of occasions (m, U), and each one's."""
        assert self.occasions is not None
        _, examples, codes = np.unique(self.totals(1 << self.occasions), True, True)
        return self.occasions.reshape(len(self.sizes), -1)[examples].T, codes

    def totals(self, values: Array) -> Array:
        """Within clusters, along the last axis."""
        return np.add.reduceat(values, self.starts, -1)


class Structure(ABC):
    """A working correlation. Its `moments` are sums over clusters, so panels' can be added."""

    name: str  # of statsmodels' class

    @abstractmethod
    def moments(self, panel: Panel, residuals: Array, squares: Array) -> Array:
        """`squares` are each row's sums of its trials' squared residuals."""

    @abstractmethod
    def estimate(self, moments: Array, n_coefficients: int) -> Array: ...

    @abstractmethod
    def decorrelated(self, panel: Panel, columns: Array, estimate: Array) -> Array:
        """Columns (k, n) whose products are those of the given ones with R⁻¹ between."""

    def mean(self, moments: Array, estimate: Array) -> float:
        """Of the correlations, over the pairs of rows that it models."""
        return float(estimate)

    def require_possible(self, estimate: Array, most_trials: float) -> None:
        require_within(np.ravel(estimate), -1)


class Independence(Structure):
    name = "Independence"

    def moments(self, panel: Panel, residuals: Array, squares: Array) -> Array:
        return np.zeros(())

    def estimate(self, moments: Array, n_coefficients: int) -> Array:
        return moments

    def decorrelated(self, panel: Panel, columns: Array, estimate: Array) -> Array:
        return columns


class Exchangeable(Structure):
    """R has the eigenvalue 1 + (n − 1)ρ along a cluster's mean, and 1 − ρ across it."""

    name = "Exchangeable"

    def moments(self, panel: Panel, residuals: Array, squares: Array) -> Array:
        sums, n = panel.totals(residuals * panel.root_trials), panel.trials
        return np.array(
            [(sums @ sums - squares.sum()) / 2, n @ (n - 1) / 2, squares.sum(), n.sum()]
        )

    def estimate(self, moments: Array, n_coefficients: int) -> Array:
        products, n_pairs, squares, n_trials = moments
        return products / (n_pairs - n_coefficients) / (squares / (n_trials - n_coefficients))

    def decorrelated(self, panel: Panel, columns: Array, estimate: Array) -> Array:
        n, u = panel.trials, panel.root_trials
        shrinkage = (1 - np.sqrt((1 - estimate) / (1 + (n - 1) * estimate))) / n
        if len(u) == 1:
            columns -= np.repeat(panel.totals(columns) * shrinkage, panel.sizes, -1)
        else:
            columns -= np.repeat(panel.totals(columns * u) * shrinkage, panel.sizes, -1) * u
        columns *= (1 - estimate) ** -0.5
        return columns

    def require_possible(self, estimate: Array, most_trials: float) -> None:
        require_within(np.ravel(estimate), -1 / max(most_trials - 1, 1))


class Autoregressive(Structure):
    """Each row after a cluster's first, less ρ times the one before, is independent of the past."""

    name = "Autoregressive"

    def moments(self, panel: Panel, residuals: Array, squares: Array) -> Array:
        products, n = residuals * np.roll(residuals, 1), panel.sizes
        products[panel.starts] = 0
        lagged = panel.totals(products) @ (1 / np.maximum(n - 1, 1))
        return np.array([lagged, panel.totals(squares) @ ((n > 1) / n)])

    def estimate(self, moments: Array, n_coefficients: int) -> Array:
        return moments[0] / moments[1]

    def decorrelated(self, panel: Panel, columns: Array, estimate: Array) -> Array:
        first = columns[:, panel.starts]
        columns[:, 1:] -= estimate * columns[:, :-1]
        columns *= (1 - estimate**2) ** -0.5
        columns[:, panel.starts] = first
        return columns


@dataclass(frozen=True)
class Unstructured(Structure):
    """A correlation for each pair of occasions. A panel's clusters must have one size."""

    n_occasions: int
    name = "Unstructured"

    def moments(self, panel: Panel, residuals: Array, squares: Array) -> Array:
        """The sums of products for each pair, and their counts."""
        assert panel.occasions is not None
        wide = np.zeros((2, len(panel.sizes) * self.n_occasions))
        places = np.arange(0, wide.shape[1], self.n_occasions).repeat(panel.sizes) + panel.occasions
        wide[0, places], wide[1, places] = residuals, 1
        return np.array([np.dot(x.T, x) for x in wide.reshape(2, -1, self.n_occasions)])

    def estimate(self, moments: Array, n_coefficients: int) -> Array:
        return _as_correlations(moments[0] / (moments[1] - n_coefficients))

    def decorrelated(self, panel: Panel, columns: Array, estimate: Array) -> Array:
        occasions, codes = panel.patterns
        matrices = estimate[occasions[:, None], occasions]  # (m, m, U)
        if np.linalg.eigvalsh(estimate)[0] <= 0:
            matrices = _made_definite(matrices.T).T
        roots = inverse_root(matrices, 1e-12).transpose(2, 0, 1)  # (U, m, m)
        by_cluster = columns.reshape(len(columns), -1, len(occasions))  # (k, C, m)
        if len(roots) == 1:
            return np.dot(columns.reshape(-1, len(occasions)), roots[0]).reshape(columns.shape)
        result = np.empty_like(by_cluster)
        np.matmul(by_cluster.swapaxes(0, 1), roots.take(codes, 0), out=result.swapaxes(0, 1))
        return result.reshape(columns.shape)

    def mean(self, moments: Array, estimate: Array) -> float:
        return float(np.average(estimate, weights=np.triu(moments[1], 1)))


def _as_correlations(covariances: Array) -> Array:
    spread = np.sqrt(np.diagonal(covariances, 0, -2, -1))
    return covariances / spread[..., None] / spread[..., None, :]


def _made_definite(matrices: Array) -> Array:
    """Pairwise estimates (U, m, m) from different clusters need not fit together."""
    values, axes = np.linalg.eigh(matrices)
    values = np.where(values[:, :1] > 0, values, values.clip(_LEAST_EIGENVALUE))
    return _as_correlations(axes * values[:, None] @ axes.swapaxes(1, 2))


def require_within(correlations: Array, least: float) -> None:
    wrong = correlations[~((correlations <= 1 + 1e-9) & (correlations >= least))]
    if len(wrong):
        raise no_gee(f"its working correlation has reached {wrong[0]:.3g}, which is impossible")


def no_gee(cause: str) -> ConvergenceError:
    return ConvergenceError(
        f"The GEE did not converge: {cause}. Its working correlation may not suit these data. Try "
        "cov_struct='independence'."
    )
