"""The search for a random slope that the model leaves out."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from probitmarg.data.groupings import Grouping
from probitmarg.data.rows import Column
from probitmarg.engines.base import Solution
from probitmarg.engines.fitting import highest_maximum
from probitmarg.engines.working import row_terms
from probitmarg.errors import ConvergenceError
from probitmarg.inference.hypotheses import Test
from probitmarg.inference.likelihood_ratio import deviance, ratio_test
from probitmarg.model.identification import dependent_columns, triangle
from probitmarg.model.problem import Problem
from probitmarg.model.structures import MAX_EFFECTS
from probitmarg.model.terms import RandomPart, RandomTerm
from probitmarg.numerics.arrays import Array

HYPOTHESIS = "no random slope is left out"
_N_REFITS = 2  # of the slopes with the highest rough scores


class Slope(NamedTuple):
    grouping: Grouping
    column: Column


def slope_test(solution: Solution) -> tuple[Test, Slope | None]:
    """A rough score ranks the slopes, and refits test the first few. Bonferroni allows for all."""
    problem, (_, residuals, bends, *_) = solution.problem, row_terms(solution)
    weights = (-bends).clip(0)
    slopes = sorted(_candidates(problem), key=lambda x: -_score(problem, x, residuals, weights))
    tests = {}
    for slope in slopes[:_N_REFITS]:
        try:
            wider = highest_maximum(problem.with_random(_with_slope(problem, slope)))
        except ConvergenceError:
            continue
        df = len(wider.params) - len(solution.params)
        tests[slope] = ratio_test(HYPOTHESIS, deviance(wider, solution), df, 1)
    if not tests:
        reason = "the wider models have no maximum" if slopes else "there is no slope left to add"
        return Test.not_applicable(HYPOTHESIS, reason), None
    slope = min(tests, key=lambda each: tests[each].pvalue)
    test = tests[slope]
    method = f"{test.method}, Bonferroni for {len(slopes)}"
    return replace(test, pvalue=min(1.0, test.pvalue * len(slopes)), method=method), slope


def _candidates(problem: Problem) -> Iterator[Slope]:
    rows = problem.rows
    for grouping in problem.random.groupings:
        own = problem.random.of_grouping(grouping).design(rows)
        for column, values in zip(rows.design.fixed, rows.fixed, strict=True):
            if len(own) == MAX_EFFECTS or grouping.is_constant(values):
                continue
            if not dependent_columns(triangle([*own, values], rows.size)):
                yield Slope(grouping, column)


def _score(problem: Problem, slope: Slope, residuals: Array, weights: Array) -> float:
    """How far the clusters' scores for the column are wider than chance, in standard deviations."""
    codes, values = slope.grouping.codes, problem.rows.build(slope.column)
    means = np.bincount(codes, weights * values) / np.maximum(np.bincount(codes, weights), 1e-300)
    within = values - means[codes]
    scores, variances = (
        np.bincount(codes, within * residuals),
        np.bincount(codes, weights * within**2),
    )
    return float((scores**2 - variances).sum() / np.sqrt(2 * variances @ variances + 1e-300))


def _with_slope(problem: Problem, slope: Slope) -> RandomPart:
    """It joins its grouping's first term, and so correlates with the intercept."""
    terms = list(problem.random.terms)
    at = next(at for at, term in enumerate(terms) if term.grouping is slope.grouping)
    terms[at] = RandomTerm.of(slope.grouping, [*terms[at].effects, slope.column], problem.rows)
    return RandomPart(tuple(terms))
