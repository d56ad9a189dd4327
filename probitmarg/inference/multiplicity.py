"""P-values and intervals that hold for a whole family of estimates."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from probitmarg.errors import ProbitmargError, require_choice
from probitmarg.inference.intervals import critical_value
from probitmarg.inference.spread import Spread
from probitmarg.inference.uncertainty import covariance_root
from probitmarg.numerics.arrays import Array, chunks

_METHODS = {
    "holm": "P-values are Holm's, and intervals Bonferroni's",
    "bonferroni": "P-values and intervals are Bonferroni's",
    "simultaneous": "P-values and intervals are simultaneous, from the largest |t|",
    "fdr_bh": "Intervals are not adjusted, and p-values are Benjamini and Hochberg's",
}
MAX_SIMULTANEOUS = 2_000
_N_DIRECTIONS, _N_BINS = 51_200, 256  # a critical value is then right to about 0.002


@dataclass(frozen=True)
class Largest:
    """The distribution of the largest of k correlated |t|.

    They are Lz/s for r independent normals z. With z = |z| u for a direction u, the largest is
    max|Lu| times the root of r F(r, df). So only the direction is simulated, and the tail is
    smooth.
    """

    maxima: Array  # quantiles of max|Lu|
    rank: int
    df: float

    @classmethod
    def of(cls, spread: Spread) -> Largest:
        if len(spread.loadings) > MAX_SIMULTANEOUS:
            raise ProbitmargError(
                f"Simultaneous intervals take at most {MAX_SIMULTANEOUS:,} estimates. Use 'holm'."
            )
        live = spread.std_error > 0
        errors = spread.std_error[live]
        root = covariance_root(spread.cov()[live][:, live] / errors / errors[:, None])
        root = root[:, (root**2).sum(0) > 1e-9]
        rng, maxima = np.random.default_rng(0), np.empty(_N_DIRECTIONS)
        for part in chunks(_N_DIRECTIONS, 1024):
            z = rng.standard_normal((root.shape[1], 1024))
            maxima[part] = np.abs(root @ z).max(0) / np.linalg.norm(z, axis=0)
        df = 1 / max(float(np.mean(1 / spread.df[live])), 1e-8)
        return cls(np.sort(maxima).reshape(_N_BINS, -1).mean(1), root.shape[1], df)

    def family_p(self, p: Array) -> Array:
        """The chance that any estimate has a p-value this small."""
        t = special.stdtrit(self.df, np.maximum(p, 1e-100) / 2)
        return special.fdtrc(self.rank, self.df, (t[:, None] / self.maxima) ** 2 / self.rank).mean(
            1
        )


@dataclass(frozen=True)
class Adjustment:
    """Adjusted p-values, and the level that each interval needs."""

    method: str
    size: int  # of the family
    p_values: Array
    largest: Largest | None = None

    @classmethod
    def of(cls, method: str, p: Array, spread: Spread) -> Adjustment:
        method = method.lower() if isinstance(method, str) else method
        require_choice("adjust", method, _METHODS)
        size = int((spread.std_error > 0).sum())
        if not size:
            raise ProbitmargError("There is nothing to adjust: no estimate has a standard error.")
        order = np.argsort(p)[: np.isfinite(p).sum()]
        ranked, ranks, largest = p[order], np.arange(len(order)), None
        if method == "holm":
            ranked = np.maximum.accumulate(ranked * (len(order) - ranks))
        elif method == "fdr_bh":
            ranked = np.minimum.accumulate((ranked * len(order) / (ranks + 1))[::-1])[::-1]
        elif method == "bonferroni":
            ranked = ranked * len(order)
        else:
            largest = Largest.of(spread)
            ranked = largest.family_p(ranked).clip(ranked, ranked * size)
        adjusted = np.full(len(p), np.nan)
        adjusted[order] = np.minimum(ranked, 1)
        return cls(method, size, adjusted, largest)

    def level(self, alpha: float) -> float:
        """For each interval, so that all hold together with probability 1 − alpha."""
        critical_value(alpha, np.ones(1))  # refuses what is no level
        if self.largest is None:
            return alpha if self.method == "fdr_bh" else alpha / self.size
        levels = np.geomspace(alpha / self.size, alpha, 64)
        family = np.log(self.largest.family_p(levels))
        return float(np.exp(np.interp(np.log(alpha), family, np.log(levels))))

    def selected(self, rows: Array) -> Adjustment:
        return replace(self, p_values=self.p_values[rows])

    @property
    def note(self) -> str:
        return f"{_METHODS[self.method]}, for a family of {self.size:,}."
