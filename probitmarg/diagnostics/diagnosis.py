"""All the checks of one fit, with their findings in words."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from probitmarg.adapters.wrapped import as_results
from probitmarg.diagnostics import (
    cluster_size,
    exogeneity,
    normality,
    panel,
    parallel,
    slopes,
    words,
)
from probitmarg.diagnostics.added import CROSSED
from probitmarg.diagnostics.calibration import Calibration
from probitmarg.diagnostics.influence import unit_influence
from probitmarg.engines.base import Solution
from probitmarg.errors import ProbitmargError
from probitmarg.estimands.labels import OUTCOME
from probitmarg.estimands.readings import Reading, readings_of
from probitmarg.inference.covariances import sandwich_test
from probitmarg.inference.hypotheses import Test
from probitmarg.inference.likelihood_ratio import NO_LIKELIHOOD
from probitmarg.model.lags import lagged_outcomes
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.process import serial_blas
from probitmarg.report.printable import Printable, Summary
from probitmarg.report.text import Report
from probitmarg.results.base import Results
from probitmarg.results.likelihood import LikelihoodResults
from probitmarg.results.pooled import PooledResults, one_at_a_time

_MOST_COVARIATES = 10  # that the summary checks calibration by
_WRAPPED = "the fit was made elsewhere"
_NO_RANDOM_EFFECTS = "the fit has no random effects"


class Diagnosis(Printable):
    """Checks of a fit, each computed when it is first asked for. See `diagnose`.

    Examples
    --------
    >>> fit = pm.glmm("wheeze ~ age + smoke", pm.datasets.ohio(), groups="child").fit()
    >>> list(pm.diagnose(fit).calibration(by="age"))
    ['age', 'n', 'observed', 'predicted', 'difference', 'std_error', 'p_value']
    """

    def __init__(self, fit: Results) -> None:
        if isinstance(fit, PooledResults):
            raise one_at_a_time("diagnose")
        if fit.record.problem.observed is None:
            raise ProbitmargError(
                "diagnose needs the outcomes, which from_estimates does not read."
            )
        self.fit, self._problem = fit, fit.record.problem

    @property
    def is_mixed(self) -> bool:
        return bool(self._problem.random)

    @serial_blas()
    def calibration(self, by: str | None = None, bins: int = 10) -> pd.DataFrame:
        """Observed and predicted proportions, with the error of their difference.

        An ordinal fit has rows for each category.

        Parameters
        ----------
        by : str, optional
            Any column; or the grouping column, or "cluster", for a row per cluster. The default is
            bins of predicted risk.
        bins : int
            The number of quantile bins, for risk and for continuous columns.
        """
        outer = self._problem.random.outermost.name if self.is_mixed else None
        is_cluster = isinstance(by, str) and (
            by == outer or (by == "cluster" and by not in self.fit.record.sample.frame)
        )
        tables = [
            each.by_risk(bins)
            if by is None
            else each.by_cluster()
            if is_cluster
            else each.by_column(by, bins)
            for each in self._calibrations
        ]
        for table, reading in zip(tables, self._readings, strict=False):
            table.insert(1, OUTCOME, reading.label, allow_duplicates=True)
        table = pd.concat(tables, ignore_index=True)
        # An earlier outcome tells of the random effect, so a right model would differ too.
        return table.assign(std_error=np.nan, p_value=np.nan) if self._lags else table

    @property
    def parallel_test(self) -> Test:
        """For an ordinal fit: whether each coefficient is the same at every threshold."""
        return self._parallel[0]

    @property
    def influence(self) -> pd.DataFrame:
        """Per independent unit: each variance and marginal coefficient, minus its value without it.

        The values are one Newton step from the fit, except that the two largest are refitted if
        they exceed half a standard error. `cooks_distance` sums up each row.
        """
        return self._influence[0]

    @property
    def exogeneity_test(self) -> Test:
        """Mundlak's test: whether the covariates' cluster means add anything to the model."""
        return self._mundlak[0]

    @cached_property
    @serial_blas()
    def normality_test(self) -> Test:
        """A score test of the skewness and the shape of the random effects' distribution."""
        if not self.is_mixed:
            return Test.not_applicable("the random effects are normal", _NO_RANDOM_EFFECTS)
        if self._problem.survey:
            return Test.not_applicable("the random effects are normal", NO_LIKELIHOOD)
        return normality.normality_test(self._solution)

    @property
    def slope_test(self) -> Test:
        """Whether some fixed effect varies between clusters, which have no random slope for it.

        It is the likelihood-ratio test of the likeliest such slope, allowing for all that there
        are.
        """
        return self._slopes[0]

    @property
    def sandwich_test(self) -> Test:
        """Whether model-based and sandwich standard errors differ beyond chance."""
        return self._sandwich[0]

    @cached_property
    def cluster_size_test(self) -> Test:
        """Whether the log of a cluster's size, added to the model, predicts the outcome."""
        return self._size_test(of_effects=False)

    @cached_property
    def cluster_size_effects_test(self) -> Test:
        """Whether the coefficients change with the log of a cluster's size."""
        return self._size_test(of_effects=True)

    @property
    def standard_errors(self) -> pd.DataFrame:
        """The fixed effects' model-based and sandwich standard errors, and their ratio."""
        _, model, robust = self._sandwich
        figures = {"model": model, "sandwich": robust, "ratio": robust / model}
        return pd.DataFrame({"term": self.fit.record.design.coefficient_names, **figures})

    @property
    def has_gradient_function(self) -> bool:
        """Whether there is one random effect, with a variance above 0."""
        if not self.is_mixed or self._problem.survey:
            return False
        return len(self._solution.theta) == 1 and bool(self._solution.theta.any())

    @serial_blas()
    def gradient_function(self) -> pd.DataFrame:
        r"""The mean of :math:`L_g(b)/L_g` over clusters, with a pointwise 95% band.

        It is near 1 if the random effect is normal, and above 1 where more clusters lie than the
        normal distribution allows.
        """
        self._problem.require_no_survey("The gradient function", "See calibration().")
        if not self.has_gradient_function:
            raise ProbitmargError(
                "The gradient function needs one random effect, with a variance above 0. See "
                "normality_test."
            )
        return normality.gradient_function(self._solution)

    @serial_blas()
    def summary(self) -> Summary:
        """Each finding in a sentence, with the next step."""
        findings = [self._calibration_finding()] if self._problem.has_units else []
        if self._readings and self._problem.has_units:
            findings.append(words.on_thresholds(*self._parallel))
        if not self._problem.has_units:
            findings = [
                words.on_slopes(*self._slopes),
                f"The other checks do not apply, because {CROSSED}.",
            ]
        elif self._is_our_own:
            kind = "cluster" if self._problem.clusters else "row"
            findings.append(words.on_influence(*self._influence, self._unit_name, kind))
            if self.is_mixed:
                findings.append(words.on_exogeneity(*self._mundlak))
            if self._problem.clusters and (self.is_mixed or not self._problem.survey):
                findings.append(
                    words.on_size(self.cluster_size_test, self.cluster_size_effects_test)
                )
            if self.is_mixed:
                findings.append(words.on_normality(self.normality_test))
            if not self._problem.survey:
                findings.append(self._own.sandwich_alarm() or words.ERRORS_AGREE)
        else:
            findings.append(f"The other checks do not apply, because {_WRAPPED}.")
        record = self.fit.record
        title = f"Checks of the {record.link.name} model for {record.event}"
        return Summary(Report(title, [], [f"- {finding}" for finding in findings]))

    def plot(self, axes: Any = None) -> Any:
        """Calibration, influence, the gradient function and the standard errors.

        Takes an Axes for each panel that applies, or makes them, and returns them.
        """
        drawings = [
            partial(
                panel.draw_calibration, self.calibration(), readings_of(self._problem, None).subject
            )
        ]
        if not self._problem.has_units:
            return panel.draw_panel(drawings, axes)
        if self._is_our_own:
            drawings.append(
                partial(panel.draw_influence, self.influence["cooks_distance"], self._unit_name)
            )
        if self._problem.survey:
            return panel.draw_panel(drawings, axes)
        if self.is_mixed:
            table = self.gradient_function() if self.has_gradient_function else None
            drawings.append(
                partial(panel.draw_gradient, table, self._problem.random.outermost.name)
            )
        if self._is_our_own:
            drawings.append(partial(panel.draw_errors, self.standard_errors))
        return panel.draw_panel(drawings, axes)

    @property
    def _is_our_own(self) -> bool:
        return isinstance(self.fit, LikelihoodResults)

    @property
    def _own(self) -> LikelihoodResults:
        if not isinstance(self.fit, LikelihoodResults):
            raise ProbitmargError(f"This check needs a fit of pm.glmm or pm.glm: {_WRAPPED}.")
        return self.fit

    @property
    def _solution(self) -> Solution:
        return self._own.solution

    @property
    def _unit_name(self) -> str:
        return self._problem.units.name or "row"

    @cached_property
    def _lags(self) -> list[str]:
        return lagged_outcomes(self._problem)

    @cached_property
    def _sandwich(self) -> tuple[Test, Array, Array]:
        self._problem.require_units("A sandwich", "See slope_test.")
        self._problem.require_no_survey("A model-based error", "The design's errors need no check.")
        return sandwich_test(self._own.uncertainty("robust"), self._problem.layout.n_coefficients)

    @serial_blas()
    def _size_test(self, of_effects: bool) -> Test:
        if not self._is_our_own:
            hypothesis = cluster_size.EFFECTS if of_effects else cluster_size.OUTCOME
            return Test.not_applicable(hypothesis, _WRAPPED)
        return cluster_size.cluster_size_test(self._solution, self._own.cov_type, of_effects)

    @property
    def _readings(self) -> tuple[Reading, ...]:
        return readings_of(self._problem, None).each

    @cached_property
    def _calibrations(self) -> list[Calibration]:
        """One for each category of an ordinal outcome."""
        solution = self._solution if self._is_our_own else None
        errors = self._own.uncertainty("cluster") if solution and self._problem.has_units else None
        return [Calibration(self.fit.record, solution, errors, x) for x in self._readings or [None]]

    @cached_property
    @serial_blas()
    def _parallel(self) -> tuple[Test, str]:
        if not self._readings or not self._problem.has_units:
            reason = CROSSED if self._readings else "the outcome is binary"
            return Test.not_applicable(parallel.HYPOTHESIS, reason), ""
        return parallel.parallel_test(self.fit.record)

    @cached_property
    @serial_blas()
    def _influence(self) -> tuple[pd.DataFrame, Array]:
        self._problem.require_units("Influence", "See random_effects_frame() for unusual clusters.")
        return unit_influence(self.fit.record, self._solution)

    @cached_property
    @serial_blas()
    def _mundlak(self) -> tuple[Test, list[str]]:
        if not self.is_mixed:
            return Test.not_applicable(exogeneity.HYPOTHESIS, _NO_RANDOM_EFFECTS), []
        return exogeneity.mundlak_test(self._solution, self._own.cov_type, self._lags)

    @cached_property
    @serial_blas()
    def _slopes(self) -> tuple[Test, slopes.Slope | None]:
        if not self.is_mixed:
            return Test.not_applicable(slopes.HYPOTHESIS, _NO_RANDOM_EFFECTS), None
        if self._problem.survey:
            return Test.not_applicable(slopes.HYPOTHESIS, NO_LIKELIHOOD), None
        return slopes.slope_test(self._solution)

    def _calibration_finding(self) -> str:
        if self._lags:
            return words.on_lagged(self._lags)
        design = self.fit.record.design
        variables = design.variables.items()
        names = [x for x, each in variables if design.is_continuous(x) and not each.two_values]
        by_column = (self.calibration(name) for name in names[:_MOST_COVARIATES])
        return words.on_calibration([self.calibration(), *by_column])

    def _report(self, full: bool) -> Report:
        return self.summary().report


def diagnose(fit: Any) -> Diagnosis:
    r"""Check the assumptions under which the population average is exact.

    They are that :math:`E[y] = m(\eta, v)` in every subgroup, and that the random effects are
    normal, independent of the covariates, and the only source of dependence.

    Parameters
    ----------
    fit : Results
        A fit of `glm` gets the checks that need no random effects, and a wrapped fit that of
        calibration only. A crossed fit has no robust errors, so it is searched for a random slope
        that it leaves out.

    Examples
    --------
    >>> fit = pm.glmm("severe ~ treatment * month", pm.datasets.toenail(), groups="patient").fit()
    >>> pm.diagnose(fit).sandwich_test.pvalue < 0.01
    True
    """
    return Diagnosis(as_results(fit))
