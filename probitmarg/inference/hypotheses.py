"""Tests, and the distributions that their statistics are referred to."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from probitmarg.errors import ProbitmargError
from probitmarg.report.text import degrees, p_clause


class NoTestError(ProbitmargError):
    """The covariance cannot support a joint test, as when the clusters are too few."""


@dataclass(frozen=True)
class Test:
    """A hypothesis test.

    Attributes
    ----------
    statistic : float
        The Wald, score or likelihood-ratio statistic, on the chi-square scale.
    df : int
        The number of restrictions.
    pvalue : float
        NaN if the test has no meaning for the fit; `method` then says why.
    hypothesis, method : str
        What was tested, and against which distribution.

    Examples
    --------
    >>> fit = pm.glmm("wheeze ~ age + smoke", pm.datasets.ohio(), groups="child").fit()
    >>> fit.lr_test().df
    1
    """

    __test__ = False  # not one for pytest

    statistic: float
    df: int
    pvalue: float
    hypothesis: str
    method: str

    @classmethod
    def not_applicable(cls, hypothesis: str, reason: str) -> Test:
        return cls(np.nan, 0, np.nan, hypothesis, reason)

    @classmethod
    def wald(cls, hypothesis: str, statistic: float, df: int, residual_df: float) -> Test:
        if np.isinf(residual_df):
            return cls(
                statistic, df, float(special.chdtrc(df, statistic)), hypothesis, "chi-square"
            )
        pvalue = float(special.fdtrc(df, residual_df, statistic / df))
        method = f"statistic/df against F({df}, {degrees(residual_df)})"
        return cls(statistic, df, pvalue, hypothesis, method)

    @classmethod
    def hotelling(cls, hypothesis: str, statistic: float, df: int, wishart_df: float) -> Test:
        """For a statistic whose covariance is itself a sum of few squares and products."""
        residual_df = require_support(df, wishart_df)
        pvalue = float(special.fdtrc(df, residual_df, statistic * residual_df / (df * wishart_df)))
        method = f"Hotelling's T2, scaled to F({df}, {degrees(residual_df)})"
        return cls(statistic, df, pvalue, hypothesis, method)

    def __repr__(self) -> str:
        if np.isnan(self.pvalue):
            return f"Test that {self.hypothesis}: not applicable, because {self.method}."
        return (
            f"Test that {self.hypothesis}: statistic = {self.statistic:.2f}, df = {self.df}, "
            f"{p_clause(self.pvalue)} ({self.method})"
        )


def require_support(n_restrictions: int, wishart_df: float) -> float:
    """The degrees of freedom that remain for a joint test. Refuses a test that leaves none."""
    residual_df = wishart_df - n_restrictions + 1
    if residual_df < 1 - 1e-6:
        raise NoTestError(
            f"There are too few clusters for a joint test of {n_restrictions} restrictions: they "
            f"give the sandwich {degrees(wishart_df)} degrees of freedom for it, and it needs "
            f"{n_restrictions}. Test fewer estimates at once. If you trust the model for the "
            'dependence, use cov_type="nonrobust" or lr_test.'
        )
    return residual_df


def boundary_p(statistic: float, df: int) -> float:
    """The tail of an equal mixture of chi-squares with df - 1 and df degrees of freedom."""
    if statistic <= 0:
        return 1.0
    lower = special.chdtrc(df - 1, statistic) if df > 1 else 0.0
    return float(lower + special.chdtrc(df, statistic)) / 2
