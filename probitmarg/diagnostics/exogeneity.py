"""Mundlak's test that the random intercept is independent of the covariates."""

from collections.abc import Collection

import numpy as np

from probitmarg.diagnostics.added import added_columns_test, beyond_the_model
from probitmarg.engines.base import Solution
from probitmarg.inference.hypotheses import Test
from probitmarg.model.cluster_means import ClusterMeans, varying_variables
from probitmarg.model.identification import whitening
from probitmarg.numerics.arrays import stack, sum_by

HYPOTHESIS = "the random intercept is independent of the covariates"
_MOST_MEANS = 200  # so that the refit stays quick


def mundlak_test(
    solution: Solution, cov_type: str, lags: Collection[str]
) -> tuple[Test, list[str]]:
    """The Wald test of the columns' cluster means, and the variables whose means those are.

    An earlier outcome depends on the random intercept by its nature, so those are left out.
    """
    problem = solution.problem
    if problem.random.is_crossed:
        return Test.not_applicable(HYPOTHESIS, "the clusters are crossed"), []
    outer, rows = problem.random.outermost, problem.sample.rows
    varying, factors = varying_variables(rows, outer), rows.design.factors
    uses = [
        {x for at, _ in column.parts for x in factors[at].variables} for column in rows.design.fixed
    ]
    allowed = [j for j, names in enumerate(uses) if names.isdisjoint(lags)]
    chosen = [at for at, j in enumerate(allowed) if uses[j] & varying]
    if len(chosen) > _MOST_MEANS:
        return Test.not_applicable(
            HYPOTHESIS, f"over {_MOST_MEANS} columns vary within clusters"
        ), []
    kept: list[int] = []
    if chosen:
        # Whitened columns have the same means to test, without the rounding of a far origin.
        columns, trials = [rows.fixed[j] for j in allowed], problem.outcome.trials
        implied = len(problem.predictors) - len(rows.fixed)  # the thresholds' intercept
        columns = problem.predictors[:implied] + columns
        transform = whitening(columns, rows.size, [""] * len(columns))[implied:][chosen]
        standard = transform @ stack(columns, rows.size)
        means = sum_by(outer.codes, standard * trials, outer.size) / np.bincount(
            outer.codes, trials
        )
        means, kept = beyond_the_model(solution, means[:, outer.codes])
    if not kept:
        reason = "it needs a covariate that varies both within and between clusters"
        reason += "" if problem.sample.derive is None else ", and is not in cluster_means"
        return Test.not_applicable(HYPOTHESIS, reason), []
    tested = {name for at in kept for name in uses[allowed[chosen[at]]]}
    names = [
        x for x in rows.design.variables if x in varying and (x in tested or _has_mean(solution, x))
    ]
    return added_columns_test(solution, means, len(means), cov_type, HYPOTHESIS), names


def _has_mean(solution: Solution, name: str) -> bool:
    """Whether the fit has this variable's cluster means already, which a refit should keep."""
    derive = solution.problem.sample.derive
    return isinstance(derive, ClusterMeans) and name in derive.variables
