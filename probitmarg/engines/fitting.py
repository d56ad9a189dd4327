"""From a problem to the highest maximum of its likelihood, on whichever engine suits it."""

from dataclasses import replace

import numpy as np

from probitmarg.engines.base import Engine, Solution
from probitmarg.engines.independent import IndependentEngine
from probitmarg.engines.propagation.engine import PropagationEngine
from probitmarg.engines.quadrature.engine import QuadratureEngine
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.newton import Maximum

_CLEAR_OF_ZERO = 8  # standard errors; a variance this far out cannot lose to zero


def engine_for(problem: Problem) -> Engine:
    if not problem.random:
        return IndependentEngine(problem)
    return (
        QuadratureEngine(problem)
        if QuadratureEngine.takes(problem.random)
        else PropagationEngine(problem)
    )


def solve(problem: Problem, n_points: int | None = None, start: Array | None = None) -> Solution:
    solution = highest_maximum(problem, n_points, start)
    finished = solution.engine.finished(solution.maximum, solution.root)
    return solution if finished is solution.maximum else Solution(solution.engine, finished)


def highest_maximum(
    problem: Problem, n_points: int | None = None, start: Array | None = None
) -> Solution:
    """Enough for a likelihood ratio, but not for standard errors."""
    engine = engine_for(problem)
    solution = Solution(engine, engine.first_maximum(start, n_points)).settled()
    if not problem.random:
        return solution
    if not (np.abs(solution.theta) > _CLEAR_OF_ZERO * solution.theta_errors).any():
        solution = _or_pooled(solution)
    return engine.highest(solution)


def _or_pooled(solution: Solution) -> Solution:
    """The likelihood can have a lower peak inside, and its highest point at zero."""
    pooled, maximum = solution.pooled, solution.maximum
    if solution.theta.any() and maximum.value > pooled.value - maximum.last.error:
        return solution
    params = solution.problem.layout.join(pooled.params, 0)
    last = solution.engine.evaluate(params, solution.state)
    return replace(
        solution, maximum=Maximum(params, pooled.value, last, 0 * params, maximum.iterations)
    )
