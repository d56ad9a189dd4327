"""Variance components and intraclass correlations, with inference that respects the boundary."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from probitmarg.engines.base import Solution
from probitmarg.engines.fitting import highest_maximum
from probitmarg.errors import ConvergenceError, ProbitmargError, listing, require_choice
from probitmarg.estimands.estimates import Estimates
from probitmarg.estimands.quantity import Quantity, evaluate
from probitmarg.estimands.record import Record
from probitmarg.inference.hypotheses import Test
from probitmarg.inference.intervals import LogScale, ProbabilityScale
from probitmarg.inference.likelihood_ratio import (
    NO_LIKELIHOOD,
    deviance,
    likelihood_ratio,
    ratio_test,
)
from probitmarg.inference.profile import Profile
from probitmarg.model.links import LINKS
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.process import serial_blas
from probitmarg.results.clusters import OutcomeCorrelation


class Variances:
    """The one test and interval of each variance. They are computed when they are first shown."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self.random = solution, solution.problem.random
        self.sigma = self.random.sigma
        # Only an effect that is alone in its term has a standard deviation among the parameters.
        self.profiles = {
            effect: Profile(solution, index)
            for effect, index in enumerate(self.sigma.diagonal)
            if self.sigma.terms.count(self.sigma.terms[effect]) == 1 and not solution.problem.survey
        }
        self._tests: dict[frozenset[int], Test] = {}

    @serial_blas()
    def test(self, effects: Iterable[int]) -> Test:
        """The likelihood-ratio test that these random effects are absent."""
        dropped = frozenset(effects)
        if dropped not in self._tests:
            self._tests[dropped] = self._test(dropped)
        return self._tests[dropped]

    def _test(self, dropped: frozenset[int]) -> Test:
        solution, problem = self.solution, self.solution.problem
        names = listing(self.random.effect_names[at] for at in sorted(dropped))
        hypothesis = f"there is no random effect of {names}"
        if problem.survey:
            return Test.not_applicable(hypothesis, NO_LIKELIHOOD)
        if len(dropped) == self.sigma.dimension:
            return likelihood_ratio(solution, None)
        try:
            if len(dropped) == 1 and min(dropped) in self.profiles:
                return ratio_test(hypothesis, self.profiles[min(dropped)].statistic_at_zero, 1, 1)
            smaller = self.random.without(dropped, problem.sample.rows)
            lower = highest_maximum(problem.with_random(smaller))
        except ConvergenceError:
            return Test.not_applicable(hypothesis, "the model without it has no maximum")
        df = self.sigma.size - smaller.sigma.size
        return ratio_test(hypothesis, deviance(solution, lower), df, len(dropped))

    @serial_blas()
    def profile_interval(self, effect: int, alpha: float) -> Array:
        deviations = np.array(self.profiles[effect].interval(alpha))
        return (self.sigma.whitening[effect, effect] * deviations) ** 2

    def attach(self, record: Record, estimates: Estimates) -> Estimates:
        """Estimates whose last rows are the variance parameters, with the figures for those."""
        values = record.params[record.layout.variances]
        rows = [_Row() for _ in range(len(estimates) - len(values))]
        for a, b, value in zip(*self.sigma.entries, values, strict=True):
            rows.append(_Row((a,) if a == b else (), a == b, value == 0))
        override = _LikelihoodFigures(self, tuple(rows), record.uncertainty.draws is not None)
        return replace(estimates, override=override)

    def method(self, record: Record) -> str:
        intervals = "Wald intervals on the log scale"
        if record.uncertainty.draws is not None:
            intervals = "bootstrap percentiles"
        elif len(self.profiles) == self.sigma.dimension:
            intervals = "from the profile likelihood"
        elif self.profiles:
            intervals = f"from the profile likelihood, or for correlated effects {intervals}"
        if record.problem.survey:
            return f"Variances have no tests in a survey, and their intervals are {intervals}."
        return f"Variances have likelihood-ratio tests, and their intervals are {intervals}."

    def intraclass(self, record: Record, scale: str) -> Estimates:
        """The correlation of two rows in one cluster, at each level. The latent has slopes at 0."""
        require_choice("scale", scale, ("latent", "outcome"))
        intercepts = np.array([not column.parts for column in record.design.variance], float)
        if not intercepts.any():
            raise ProbitmargError(
                "The model has no random intercept, so the correlation within a cluster depends on "
                "the rows. Add one, or see variance_components()."
            )
        # Two rows in a cluster share its intercept, and those of the clusters that contain it.
        groupings = self.random.groupings
        contains = np.array([[outer.contains(x) for outer in groupings] for x in groupings])
        owners = [groupings.index(each) for each in self.random.grouping_of_each_effect]
        shared = 1.0 * contains[:, owners][:, self.sigma.entries[0]]
        shared = shared * intercepts if scale == "latent" else shared
        latent = record.link.latent_variance

        def correlation(params: Array) -> Quantity:
            variances = params[record.layout.variances]
            total = intercepts @ variances + latent
            value = shared @ variances / total
            slopes = (shared - np.outer(value, intercepts)) / total
            return Quantity(value, lambda: record.layout.join(0, slopes))

        if scale == "outcome":
            record.problem.require_binary("The correlation of outcomes", "Use scale='latent'.")
        estimand = correlation if scale == "latent" else OutcomeCorrelation(record, shared)
        value, spread = evaluate(record, estimand)
        is_profiled = len(groupings) == 1 and scale == "latent"
        names = [f"icc({grouping.name})" for grouping in groupings]
        rows = tuple(
            _Row(tuple(self.sigma.entries[0][line > 0]), is_profiled, share < 1e-20)
            for line, share in zip(shared, value, strict=True)
        )
        return Estimates(
            pd.DataFrame({"term": names if len(groupings) > 1 else ["icc"]}),
            value,
            spread,
            record.title(f"Intraclass correlation on the {scale} scale"),
            f"Correlation on the {scale} scale",
            ProbabilityScale(LINKS["logit"]),
            override=_LikelihoodFigures(self, rows, spread.draws is not None, latent),
            source=record,
        )


@dataclass(frozen=True)
class _Row:
    """What one estimate has to do with the variances."""

    effects: tuple[int, ...] = ()  # it is zero if these random effects are absent
    own_interval: bool = False  # it is a function of that one effect's variance alone
    on_boundary: bool = False


@dataclass(frozen=True)
class _LikelihoodFigures:
    """An `Override` that takes tests, and intervals where it can, from the likelihood."""

    variances: Variances
    rows: tuple[_Row, ...]
    bootstrapped: bool
    latent: float | None = None  # if given, the estimates are shares v/(v + latent)

    def std_error(self, wald: Array) -> Array:
        return np.where(
            [row.on_boundary and not self.bootstrapped for row in self.rows], np.nan, wald
        )

    def figures(self, wald: dict[str, Array], alpha: float) -> dict[str, Array]:
        figures = {name: values.copy() for name, values in wald.items()}
        for at, row in enumerate(self.rows):
            if not row.effects:
                continue
            test = self.variances.test(row.effects)
            figures["statistic"][at], figures["p_value"][at] = np.sqrt(test.statistic), test.pvalue
            if not self.bootstrapped:
                low, high = self._interval(row, {name: x[at] for name, x in wald.items()}, alpha)
                # The test has one side, so at this level the interval reaches zero.
                figures["conf_low"][at] = 0 if test.pvalue >= alpha / 2 else low
                figures["conf_high"][at] = high
        return figures

    def joint_test(self) -> Test | None:
        effects = {effect for row in self.rows for effect in row.effects}
        return self.variances.test(effects) if effects else None

    def selected(self, rows: Array) -> _LikelihoodFigures:
        return replace(self, rows=tuple(self.rows[at] for at in rows))

    def _interval(self, row: _Row, wald: dict[str, Array], alpha: float) -> Iterable[Array]:
        if row.own_interval and row.effects[0] in self.variances.profiles:
            ends = self.variances.profile_interval(row.effects[0], alpha)
            return ends if self.latent is None else 1 - self.latent / (ends + self.latent)
        if self.latent is not None:
            return wald["conf_low"], wald["conf_high"]
        with np.errstate(all="ignore"):
            return LogScale().interval(wald["estimate"], wald["conf_high"] - wald["estimate"])
