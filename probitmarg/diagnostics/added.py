"""Tests of columns that the model leaves out, by a refit with them."""

from dataclasses import replace

import numpy as np

from probitmarg.data.rows import MAX_COLUMNS
from probitmarg.engines.base import Solution
from probitmarg.engines.fitting import engine_for
from probitmarg.errors import ConvergenceError
from probitmarg.inference.covariances import uncertainty
from probitmarg.inference.hypotheses import NoTestError, Test
from probitmarg.inference.spread import Spread
from probitmarg.model.identification import dependent_columns, triangle
from probitmarg.numerics.arrays import Array, stack

CROSSED = "crossed clusters leave no independent units"
TOO_FEW = "there are too few clusters"
_TOLERANCE, _SLACK = 0.02, 10  # a statistic is then right to about 2%, which is enough for a check
_LEAST_NEW = 1e-4  # whitened columns can carry rounding of 1e-6


def beyond_the_model(solution: Solution, columns: Array) -> tuple[Array, list[int]]:
    """Those of some columns (k, rows), of about unit size, that add something to the model."""
    problem = solution.problem
    rows = problem.sample.rows
    own = problem.whitening @ stack(problem.predictors, rows.size)
    upper = triangle([*own, *columns], rows.size)
    spare = dependent_columns(upper, _LEAST_NEW, relative=False)
    kept = [at for at in range(len(columns)) if at + len(own) not in spare]
    return columns[kept], kept


def added_columns_test(
    solution: Solution, columns: Array, n_tested: int, cov_type: str, hypothesis: str
) -> Test:
    """The Wald test of the last of some columns (k, rows), all of which are added to the model."""
    problem = solution.problem
    if problem.layout.n_coefficients + len(columns) > MAX_COLUMNS:
        return Test.not_applicable(hypothesis, "the model has too many columns")
    rows = problem.sample.rows.with_columns({f"(added {at})": x for at, x in enumerate(columns)})
    tested = range(len(rows.fixed) - n_tested, len(rows.fixed))
    wider = replace(problem, sample=replace(problem.sample, rows=rows))
    if (residual_df := wider.between_df()) < 2:
        return Test.not_applicable(hypothesis, TOO_FEW)
    beta = np.linalg.solve(
        wider.transform.T,
        np.insert(solution.beta, problem.layout.fixed.stop, np.zeros(len(columns))),
    )
    engine, start = engine_for(wider), wider.layout.join(beta, solution.theta)
    try:
        maximum = engine.maximize(start, solution.state, tolerance=_TOLERANCE, slack=_SLACK)
    except ConvergenceError:
        return Test.not_applicable(hypothesis, "the model with those terms has no maximum")
    refit = Solution(engine, maximum)
    errors = uncertainty(refit, cov_type, use_t=cov_type != "nonrobust")
    spread = Spread.delta(errors, np.eye(len(start))[list(tested)])
    try:
        test = spread.joint_test(refit.beta[list(tested)], hypothesis)
    except NoTestError:
        return Test.not_applicable(hypothesis, TOO_FEW)
    if cov_type != "nonrobust" or not problem.random:
        return test
    # Maximum likelihood understates the variance between clusters by this factor.
    shrinkage = residual_df / problem.random.outermost.size
    return Test.wald(hypothesis, test.statistic * shrinkage, test.df, residual_df)
