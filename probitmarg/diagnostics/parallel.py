"""Whether one coefficient suits all the thresholds of an ordinal outcome."""

from dataclasses import replace

import numpy as np

from probitmarg.data.units import Units
from probitmarg.estimands.predictions import as_observed
from probitmarg.estimands.record import Record
from probitmarg.inference.hypotheses import NoTestError, Test
from probitmarg.inference.influence import Influence, sandwich
from probitmarg.inference.spread import Spread
from probitmarg.numerics.arrays import Array, stack, sum_by

HYPOTHESIS = "each coefficient is the same at every threshold"
_FEWEST = (
    10  # trials on each side of a threshold, per column; with fewer its own fit is far from normal
)


def parallel_test(record: Record) -> tuple[Test, str]:
    """Brant's test, from one scoring step at each threshold; and the column that fails it worst.

    Under the model, every threshold's residuals from the population-averaged risks have mean zero.
    So the steps differ only by chance, and the errors of the fit itself, which move them alike,
    cancel. Each column gets a joint test, and Bonferroni allows for the columns.
    """
    problem = record.problem
    outcome, size, n_columns = problem.overall_outcome, problem.rows.size, len(problem.predictors)
    beyond = np.bincount(outcome.grades, outcome.totals)[:0:-1].cumsum()[::-1]
    usable = np.flatnonzero(
        np.minimum(beyond, outcome.trials.sum() - beyond) >= _FEWEST * n_columns
    )
    if n_columns < 2 or len(usable) < 2:
        reason = "it needs a covariate, and two thresholds with enough rows on each side"
        return Test.not_applicable(HYPOTHESIS, reason), ""
    design, units = problem.whitening @ stack(problem.predictors, size), problem.units
    surfaces, steps, pulls = as_observed(record).at(record.params).beyond, [], []
    for at in usable:
        risk, density = surfaces[at].mean(0, 1), surfaces[at].mean(1)
        weight = outcome.trials * density / np.maximum(risk * (1 - risk), 1e-12)
        residual: Array = (outcome.grades > at) - risk
        inverse = np.linalg.inv((design * (weight * density)) @ design.T)
        step = inverse @ (design @ (weight * residual))
        scores = sum_by(
            units.codes, design * (weight * (residual - density * (step @ design))), units.size
        )
        steps.append(problem.whitening.T @ step)
        pulls.append(
            problem.whitening.T @ inverse @ scores / (1 if units.copies is None else units.copies)
        )
    differences, influences = np.diff(steps, axis=0), np.diff(pulls, axis=0)
    try:
        tests = [_joint(differences[:, j], influences[:, j], units) for j in range(1, n_columns)]
    except NoTestError:
        return Test.not_applicable(HYPOTHESIS, "there are too few clusters"), ""
    worst = int(np.argmin([test.pvalue for test in tests]))
    test, method = tests[worst], f"{tests[worst].method}, Bonferroni for {len(tests)}"
    return replace(
        test, pvalue=min(1.0, test.pvalue * len(tests)), method=method
    ), record.design.names[worst]


def _joint(differences: Array, influences: Array, units: Units) -> Test:
    identity = np.eye(len(differences))
    errors = sandwich(Influence(identity, influences, units))
    return Spread.delta(errors, identity).joint_test(differences, HYPOTHESIS)
