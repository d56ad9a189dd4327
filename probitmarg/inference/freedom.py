"""Degrees of freedom, from the loadings of estimates on the standard errors behind a fit."""

from dataclasses import dataclass

import numpy as np

from probitmarg.inference.hypotheses import Test, require_support
from probitmarg.numerics.arrays import Array, chunks
from probitmarg.numerics.runtime import Lazy


@dataclass(frozen=True)
class Freedom:
    """The same degrees of freedom for every estimate."""

    df: float = np.inf
    n_clusters: int | None = None  # that the covariance was estimated from, if it was

    def of(self, loadings: Array) -> Array:
        """For each row of loadings (k, r)."""
        return np.full(len(loadings), float(self.df))

    def jointly(self, directions: Array) -> Array:
        """For each of some orthonormal loadings (q, r), when they are tested together."""
        if self.n_clusters is None or len(directions) == 1:
            return self.of(directions)
        return np.full(len(directions), self.n_clusters - 1.0)

    def test(self, hypothesis: str, statistic: float, size: int, df: float) -> Test:
        """Refer the Wald statistic for `size` restrictions to its distribution."""
        if self.n_clusters is None or size == 1 or np.isinf(df):
            return Test.wald(hypothesis, statistic, size, df)
        return Test.hotelling(hypothesis, statistic, size, df)


NORMAL = Freedom()


@dataclass(frozen=True)
class LargeSample(Freedom):
    """z and chi-square, as other programs print them for a sandwich."""

    def jointly(self, directions: Array) -> Array:
        if self.n_clusters is not None:
            require_support(len(directions), self.n_clusters - 1)
        return self.of(directions)


@dataclass(frozen=True, kw_only=True)
class Satterthwaite(Freedom):
    """2V²/Var(V) for an estimate with model-based variance V, held between `least` and `df`.

    `drift` (j, r, r) is how the covariance of the r standard errors changes when the variance
    parameters move by one standard error, in each of j independent directions. Without
    it, every estimate has `least`.
    """

    drift: Lazy[Array | None]
    least: float

    def of(self, loadings: Array) -> Array:
        df = super().of(loadings)
        if self.drift.value is None:
            return df.clip(max=self.least)
        for rows in chunks(len(loadings), 8192):
            part = loadings[rows]
            wobble = sum(np.einsum("ij,ij->i", part @ each, part) ** 2 for each in self.drift.value)
            variance = np.einsum("ij,ij->i", part, part)
            np.divide(2 * variance**2, wobble, out=df[rows], where=np.greater(wobble, 0))
        return df.clip(min(self.least, self.df), self.df)
