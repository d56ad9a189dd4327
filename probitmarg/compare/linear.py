"""The linear probability model, with the same random effects as the models beside it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from probitmarg.engines.working import decorrelate
from probitmarg.errors import ProbitmargError
from probitmarg.estimands.record import Record
from probitmarg.inference.influence import Influence, Information, corrected_sandwich, sandwich
from probitmarg.inference.uncertainty import covariance_root
from probitmarg.model.links import Identity
from probitmarg.model.problem import Problem
from probitmarg.model.terms import RandomPart
from probitmarg.numerics.arrays import Array, stack, summing


class _LeastSquares(NamedTuple):
    """The fit at one value of L, which is in units of the residual deviation."""

    columns: Array  # (rows, p + 1): the whitened design and the outcome, decorrelated
    beta: Array
    variance: float
    llf: float


def linear_fit(problem: Problem, corrected: bool) -> tuple[Record, float]:
    """The normal maximum-likelihood fit, with sandwich errors; and its log-likelihood."""
    if problem.outcome.trials.sum() <= problem.layout.n_coefficients:
        raise ProbitmargError("The linear model has as many columns as rows. Remove terms.")
    at, theta = _least_squares(problem), 0.5 * ~problem.random.sigma.crossing
    if problem.random:
        scale = problem.random.outermost.size  # so that the curvature is near 1
        theta = minimize(
            lambda x: -at(x).llf / scale, theta, jac="3-point", options={"gtol": 1e-6}
        ).x
    columns, beta, variance, llf = at(theta)
    units, standard = problem.units, columns / np.sqrt(variance)
    design, residual = standard[:, :-1], standard @ np.append(-beta, 1)
    root = covariance_root(np.linalg.inv(design.T @ design))
    copies = np.ones((1, 1)) if units.copies is None else units.copies[:, None]
    scores = summing(units.codes, residual, units.size) @ design @ root / copies
    influence = Influence(problem.transform.T @ root, scores.T, units)
    information = Information(
        design @ root / np.sqrt(copies), units.codes, max(problem.between_df(), 1)
    )
    uncertainty = corrected_sandwich(influence, information) if corrected else sandwich(influence)
    plain = replace(problem.with_random(RandomPart()), link=Identity())
    return Record(plain, beta @ problem.transform, uncertainty), llf


def _least_squares(problem: Problem) -> Callable[[Array], _LeastSquares]:
    """Given L, the coefficients are least squares on decorrelated rows. The search is over L."""
    random, outcome, rows = problem.random, problem.outcome, problem.rows
    weight, share = np.sqrt(outcome.trials), outcome.events / outcome.trials
    n_trials, within_rows = outcome.trials.sum(), outcome.trials @ (share * (1 - share))
    weighted = (np.vstack([problem.transform @ stack(rows.fixed, rows.size), share]) * weight).T
    clusters = random.clusters_of_each_effect

    def at(theta: Array) -> _LeastSquares:
        columns, loadings = weighted.copy(), random.loadings(random.sigma.user_factor(theta), rows)
        log_determinant = decorrelate(columns, loadings * weight, clusters)
        gram = columns.T @ columns
        beta = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        variance = max(gram[-1, -1] - gram[-1, :-1] @ beta + within_rows, 1e-300) / n_trials
        llf = -(n_trials * (np.log(2 * np.pi * variance) + 1) + log_determinant) / 2
        return _LeastSquares(columns, beta, variance, llf)

    return at
