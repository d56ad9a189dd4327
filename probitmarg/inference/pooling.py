"""Rubin's rules, for estimates that are about normal in each of m imputed data sets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from probitmarg.inference.hypotheses import Test, require_support
from probitmarg.inference.spread import Spread
from probitmarg.numerics.arrays import Array


@dataclass(frozen=True, kw_only=True)
class PooledSpread(Spread):
    """The variance is the mean of the imputations' own, plus (1 + 1/m) times that between them.

    The `loadings` (k, m) are a root of that second part.
    """

    within: tuple[Spread, ...]

    @classmethod
    def of(cls, values: Array, spreads: list[Spread]) -> PooledSpread:
        """From each imputation's estimates (k, m) and their spread."""
        m = len(spreads)
        between = (values - values.mean(1, keepdims=True)) * np.sqrt((1 + 1 / m) / (m - 1))
        return cls(between, within=tuple(replace(each, draws=None) for each in spreads))

    def mapped(self, matrix: Any) -> PooledSpread:
        within = tuple(each.mapped(matrix) for each in self.within)
        return replace(self, loadings=sparse.csr_array(matrix) @ self.loadings, within=within)

    @cached_property
    def std_error(self) -> Array:
        return np.sqrt(np.mean([x.std_error**2 for x in self.within], 0) + self._from_parameters)

    @cached_property
    def df(self) -> Array:
        """Barnard and Rubin's."""
        share, complete = self._share, np.mean([each.df for each in self.within], 0)
        return _combined(share**2 / (len(self.within) - 1), complete, share)

    @property
    def missing_information(self) -> Array:
        return self._share + 2 * (1 - self._share) / (self.df + 3)

    def cov(self) -> Array:
        return self._mean_within() + self.loadings @ self.loadings.T

    def joint_test(self, value: Array, hypothesis: str) -> Test:
        """Li, Raghunathan and Rubin's D1, which takes every direction to lose the same share.

        A few imputations could not estimate the whole covariance between them.
        """
        whiten = self.within[0].distinct()
        standard, distinct, rank = whiten @ value, self.mapped(whiten), len(whiten)
        complete = np.mean([each.joint_df() for each in distinct.within])
        variances, axes = np.linalg.eigh(distinct._mean_within())
        require_support(rank, (variances > 1e-12 * variances[-1]).sum())
        increase = ((axes.T @ distinct.loadings) ** 2 / variances[:, None]).sum() / rank
        statistic = float(((standard @ axes) ** 2 / variances).sum() / (1 + increase))
        share, t = increase / (1 + increase), rank * (len(self.within) - 1)
        if rank == 1 or t <= 4:
            inverse = 2 * share**2 / (t * (1 + 1 / rank))
        else:
            inverse = increase**2 / (4 * increase**2 + (t - 4) * (increase + 1 - 2 / t) ** 2)
        freedom = self.within[0].freedom
        if freedom.n_clusters is not None:  # Hotelling's test takes rank − 1 off again
            inverse /= 1 + (rank - 1) * inverse
        df = max(float(_combined(inverse, complete, share)), rank if rank > 1 else 0)
        test = freedom.test(hypothesis, statistic, rank, df)
        return replace(test, method=f"pooled as D1, {test.method}")

    @property
    def _share(self) -> Array:
        """Of the variance, that which the missing values cause."""
        return self._from_parameters / np.maximum(self.std_error**2, 1e-300)

    def _mean_within(self) -> Array:
        return sum((each.cov() for each in self.within), np.zeros(1)) / len(self.within)


def _combined(inverse_df: Any, complete: Any, share: Any) -> Array:
    """The imputations' degrees of freedom, with those of the data that were observed."""
    with np.errstate(divide="ignore"):
        inverse_observed = (1 + 2 / (complete + 1)) / (complete * np.maximum(1 - share, 1e-12))
        return np.maximum(np.divide(1, inverse_df + inverse_observed), 1)
