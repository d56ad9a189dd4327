"""Whether a cluster's size predicts its outcomes, or the effects within it."""

import numpy as np

from probitmarg.diagnostics.added import CROSSED, added_columns_test, beyond_the_model
from probitmarg.engines.base import Solution
from probitmarg.inference.hypotheses import Test
from probitmarg.numerics.arrays import stack

OUTCOME = "a cluster's size does not predict its outcomes"
EFFECTS = "the effects do not depend on a cluster's size"
_MOST_COLUMNS = 20  # whose effects are tested, so that the refit stays quick


def cluster_size_test(solution: Solution, cov_type: str, of_effects: bool) -> Test:
    """Add the log of the size to the model; or test its products with the model's columns."""
    problem, hypothesis = solution.problem, EFFECTS if of_effects else OUTCOME
    outer, rows = problem.clusters, problem.rows
    if outer is None:
        return Test.not_applicable(
            hypothesis, CROSSED if problem.random else "the fit has no clusters"
        )
    sizes = np.log(np.bincount(outer.codes, problem.outcome.totals))
    if np.ptp(sizes) == 0:
        return Test.not_applicable(hypothesis, "all clusters have the same size")
    if of_effects and problem.layout.n_coefficients > _MOST_COLUMNS + 1:
        return Test.not_applicable(hypothesis, f"the model has over {_MOST_COLUMNS} columns")
    columns = ((sizes - sizes.mean()) / sizes.std())[None, outer.codes]
    if of_effects:
        columns = np.vstack(
            [columns, columns * (problem.whitening @ stack(problem.predictors, rows.size))]
        )
    columns, kept = beyond_the_model(solution, columns)
    n_tested = np.count_nonzero(kept) if of_effects else len(kept)
    if not n_tested:
        return Test.not_applicable(hypothesis, "the model's own columns leave nothing to test")
    return added_columns_test(solution, columns, int(n_tested), cov_type, hypothesis)
