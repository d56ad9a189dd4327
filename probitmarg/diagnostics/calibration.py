"""Observed against predicted frequencies."""

from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from probitmarg.data.values import keep, read
from probitmarg.engines.base import Solution
from probitmarg.errors import ProbitmargError
from probitmarg.estimands.predictions import as_observed
from probitmarg.estimands.readings import Reading
from probitmarg.estimands.record import Record
from probitmarg.inference.freedom import Freedom
from probitmarg.inference.intervals import two_sided_p
from probitmarg.inference.spread import CaseMix, Spread
from probitmarg.inference.uncertainty import Uncertainty
from probitmarg.numerics.arrays import ONE, Array, pick

_MOST_VALUES = 15  # of a numeric variable that each get a bin
_FEW_EVENTS = 20  # their sum of squares would be uncertain by over a fifth


class Calibration:
    """Residuals in bins. Errors allow for clustering and, in our own fits, for the fitting."""

    def __init__(
        self,
        record: Record,
        solution: Solution | None,
        robust: Uncertainty | None,
        reading: Reading | None = None,
    ) -> None:
        self.record, self.solution, self.robust = record, solution, robust
        self.outcome, self.size = record.problem.overall_outcome, record.sample.rows.size
        self.surface = as_observed(record).at(record.params).read(reading)
        self.events, self.trials = self.outcome.events, self.outcome.trials
        if reading is not None:
            self.events = self.trials * reading.scores[self.outcome.grades]
        self.risk = np.broadcast_to(self.surface.mean(0, 2), self.size)
        self.residual = self.events - self.trials * self.risk

    def by_risk(self, bins: int) -> pd.DataFrame:
        return self._table("risk", *_binned(self.risk.round(9), bins, most_values=bins))

    def by_column(self, name: str, bins: int) -> pd.DataFrame:
        if not isinstance(name, str):
            raise ProbitmargError(f"by= takes the name of one column, not {name!r:.40}.")
        sample = self.record.sample
        value = sample.rows.values.get(name)
        value = keep(read(sample.frame.column(name)), sample.kept) if value is None else value
        if isinstance(value, pd.Categorical):
            return self._table(name, value.codes, value.categories)
        return self._table(name, *_binned(value, bins, _MOST_VALUES))

    def by_cluster(self) -> pd.DataFrame:
        """A single cluster has no replicates, so its error is the one that the model implies."""
        if self.solution is None or not self.record.problem.random:
            raise ProbitmargError("Calibration by cluster needs a mixed model, from pm.glmm.")
        self.record.problem.require_binary("Calibration by cluster", "See random_effects_frame().")
        self.record.problem.require_no_survey("Calibration by cluster", "Use bins of a covariate.")
        outer = self.solution.problem.random.outermost
        variance = self.solution.posterior.variance_of_totals()
        labels, df = outer.labels.to_flat_index(), np.full(outer.size, outer.size - 1.0)
        return self._frame(outer.name, outer.codes, labels, variance, df)

    def _table(self, name: str, codes: Array, labels: pd.Index) -> pd.DataFrame:
        codes = np.where(codes < 0, len(labels), codes)  # one more bin takes the missing values
        n_bins = len(labels) + 1
        variance, df = np.bincount(codes, self._binomial_variance, n_bins), np.full(n_bins, np.inf)
        if not self.record.problem.has_units:
            variance[:] = np.nan
        elif self.robust or self.record.problem.independent or self.outcome.is_fractional:
            spread = self._spread_of_sums(codes, n_bins)
            # Among a few events, their own scatter says too little about their variance.
            least = np.where(
                (variance < _FEW_EVENTS) & (not self.outcome.is_fractional), variance, 0
            )
            variance, df = np.maximum(spread.std_error**2, least), spread.df
        return self._frame(name, codes, labels, variance, df[:-1])

    def _spread_of_sums(self, codes: Array, n_bins: int) -> Spread:
        """A bin's residuals vary with its own units, and against the parameters' estimates."""
        units, errors = self.record.problem.units, self.robust
        scaled = self.residual * np.sqrt(pick(units.inflation, units.codes))
        scaled = scaled if units.copies is None else scaled / np.sqrt(units.copies)
        sums = sparse.csr_array((scaled, (codes, units.codes)), (n_bins, units.size))
        df = np.full(n_bins, float(units.df))
        if errors is None:
            known = Uncertainty(np.zeros((1, 1)), "", Freedom(units.size - 1))
            return Spread.delta(known, np.zeros((n_bins, 1)), CaseMix.of(known, sums, units, df))
        membership = sparse.csr_array(
            (self.trials, codes, np.arange(self.size + 1)), (self.size, n_bins)
        )
        mix = CaseMix.of(errors, sums, units, df)
        return Spread.delta(errors, -(membership.T @ self._slopes), mix)

    @cached_property
    def _slopes(self) -> Array:
        return np.ascontiguousarray(self.surface.each_row().jacobian())

    @cached_property
    def _binomial_variance(self) -> Array:
        sampling = ONE if self.outcome.sampling is None else self.outcome.sampling
        return self.trials * sampling * (self.risk * (1 - self.risk)).clip(0)

    def _frame(
        self, name: str, codes: Array, labels: pd.Index, variance: Array, df: Array
    ) -> pd.DataFrame:
        n, events, residual = (
            np.bincount(codes, each, len(labels))[: len(labels)]
            for each in (self.trials, self.events, self.residual)
        )
        error, used = np.sqrt(variance[: len(labels)]), n > 0
        with np.errstate(all="ignore"):
            # Where the model has a parameter for the bin, both parts are rounding error.
            statistic = residual / np.hypot(error, 1e-3 * np.sqrt(n))
            figures = {
                "n": n,
                "observed": events / n,
                "predicted": (events - residual) / n,
                "difference": residual / n,
                "std_error": error / n,
                "p_value": two_sided_p(statistic, df),
            }
        frame = pd.DataFrame(figures)
        frame.insert(0, f"{name}_by" if name in figures else name, labels)
        return frame[used].reset_index(drop=True)


def _binned(values: Array, bins: int, most_values: int) -> tuple[Array, pd.Index]:
    """Each distinct value, or else quantile bins labelled by their ranges."""
    if not (isinstance(bins, int | np.integer) and 2 <= bins <= 1000):
        raise ProbitmargError(f"bins must be a whole number from 2 to 1,000, not {bins!r}.")
    if len(pd.unique(values[:1000])) <= most_values:
        codes, found = pd.factorize(values, sort=True)
        if len(found) <= most_values:
            return codes, pd.Index(found)
    ordered = np.sort(values[np.isfinite(values)])
    if not len(ordered):
        raise ProbitmargError("The column has no finite values in the fit's rows.")
    edges = np.unique(ordered[np.linspace(0, len(ordered) - 1, bins + 1).astype(int)])
    codes = np.where(np.isfinite(values), np.searchsorted(edges[1:-1], values), -1)
    # Three digits of the range, however far it is from zero.
    digits = 3 + max(int(np.log10(np.abs(edges).max() / (np.ptp(edges) or 1) + 1e-300)), 0)
    return codes, pd.Index([f"{a:.{digits}g} to {b:.{digits}g}" for a, b in pairwise(edges)])
