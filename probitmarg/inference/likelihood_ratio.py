"""Likelihood-ratio tests that allow for variances on the boundary."""

from typing import Any

import numpy as np
from scipy import special

from probitmarg.data.groupings import Grouping
from probitmarg.engines.base import Solution
from probitmarg.errors import ProbitmargError
from probitmarg.inference.hypotheses import Test, boundary_p
from probitmarg.model.identification import dependent_columns, triangle
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array, Columns, stack

NO_LIKELIHOOD = "a survey's weighted fit has no true likelihood"


def likelihood_ratio(solution: Solution, other: Any) -> Test:
    for each in (solution, other):
        if isinstance(each, Solution):
            each.problem.require_no_survey("A likelihood-ratio test", "Use wald_test_terms().")
    if other is None and not solution.problem.random:
        raise ProbitmargError(
            "This fit has no random effects to test. Pass another fit to compare."
        )
    if other is None:
        statistic, df = solution.lr_statistic, len(solution.theta)
        hypothesis = "tau2 = 0" if df == 1 else "there are no random effects"
        return ratio_test(hypothesis, statistic, df, len(solution.problem.random.effects))
    if not isinstance(other, Solution):
        raise ProbitmargError(
            "lr_test compares two fits of pm.glmm or pm.glm. With none, it tests tau2 = 0."
        )
    small, large = sorted([solution, other], key=lambda each: len(each.params))
    _require_nested(small, large)
    penalties = [x.problem.penalized and x.problem.layout.n_coefficients for x in (small, large)]
    if penalties[0] != penalties[1]:
        raise ProbitmargError(
            "The penalty depends on the fixed effects, so a likelihood-ratio test needs it in both "
            "fits, with the same fixed effects. Use wald_test_terms()."
        )
    added = len(large.problem.random.effects) - len(small.problem.random.effects)
    df = len(large.params) - len(small.params)
    return ratio_test("the smaller model holds", deviance(large, small), df, added)


def deviance(large: Solution, small: Solution) -> float:
    """Twice the gain in log-likelihood. One within the fits' own error is none."""
    gain = large.maximum.value - small.maximum.value
    return 2 * gain if gain > large.maximum.last.error + small.maximum.last.error + 1e-8 else 0.0


def ratio_test(hypothesis: str, statistic: float, df: int, added_variances: int) -> Test:
    statistic = max(float(statistic), 0.0)
    if not added_variances:
        return Test(statistic, df, float(special.chdtrc(df, statistic)), hypothesis, "chi-square")
    method = f"50:50 mixture of chi-square {df - 1} and {df}"
    method += ", conservative" if added_variances > 1 else ""
    return Test(statistic, df, boundary_p(statistic, df), hypothesis, method)


def _require_nested(small: Solution, large: Solution) -> None:
    first, second = small.problem, large.problem
    mine, theirs = _aligned(first.sample.index, second.sample.index)
    same = (
        first.link.name == second.link.name
        and len(mine) == len(theirs)
        and np.array_equal(first.outcome.events[mine], second.outcome.events[theirs])
        and np.array_equal(first.outcome.trials[mine], second.outcome.trials[theirs])
    )
    if not same:
        raise ProbitmargError(
            f"The two fits must have the same link, outcome and rows, but use {first.link.name} on "
            f"{len(mine):,} rows and {second.link.name} on {len(theirs):,}. Drop the rows with "
            "missing values first, and fit both to that frame."
        )

    def spans(wide: Columns, narrow: Columns) -> bool:
        if not narrow:
            return True
        both = [*stack(wide, len(mine), theirs), *stack(narrow, len(mine), mine)]
        return set(range(len(wide), len(both))) <= set(dependent_columns(triangle(both, len(mine))))

    offsets = [
        np.zeros(len(mine)) if p.sample.offset is None else p.sample.offset for p in (first, second)
    ]
    offset_gap = offsets[0].copy()
    offset_gap[mine] -= offsets[1][theirs]

    def has_effects_of(ours: Grouping) -> bool:
        """Whether the larger fit has the same clusters, with all these effects and covariances."""
        for each in second.random.groupings:
            pairs = ours.codes[mine] * each.size + each.codes[theirs]
            if ours.size == each.size == len(np.unique(pairs)):
                columns = _random_columns(second, each), _random_columns(first, ours)
                return all(map(spans, *columns, strict=True))
        return False

    if not (
        len(small.params) < len(large.params)
        and len(small.theta) <= len(large.theta)
        and spans(second.predictors, [*first.predictors, offset_gap])
        and all(map(has_effects_of, first.random.groupings))
    ):
        raise ProbitmargError(
            "The two fits are not nested: the larger must have all the smaller's fixed and random "
            "effects, and more. Compare them by aic."
        )


def _random_columns(problem: Problem, grouping: Grouping) -> tuple[Columns, Columns]:
    """One grouping's effects, and its variance columns."""
    own, rows = problem.random.of_grouping(grouping), problem.rows
    return own.design(rows), [rows.build(each) for each in own.variance_columns()]


def _aligned(first: Any, second: Any) -> tuple[Array, Array]:
    """Row numbers that put two samples in one order, where their labels allow it."""
    if first.is_unique and second.is_unique and len(first) == len(second):
        positions = second.get_indexer(first)
        if (positions >= 0).all():
            return np.arange(len(first)), positions
    return np.arange(len(first)), np.arange(len(second))
