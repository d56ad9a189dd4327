"""How the coefficients' covariance depends on the variances, for their degrees of freedom."""

import numpy as np

from probitmarg.engines.base import Solution
from probitmarg.engines.working import between_share
from probitmarg.numerics.arrays import Array

_DRIFT_STEP = 0.02  # standard errors; a forward difference is then right to about 1%


def covariance_drift(solution: Solution) -> Array:
    """How the coefficients' covariance changes along the likelihood's ridge in the variances."""
    root, maximum, layout = solution.root, solution.maximum, solution.problem.layout
    beta, theta = layout.coefficients, layout.variances
    directions = np.linalg.svd(root[theta])[2][: np.count_nonzero(solution.theta)] @ root.T
    drift = []
    for direction in directions:
        reach = float(np.linalg.norm(solution.theta) / np.linalg.norm(direction[theta]))
        step = _DRIFT_STEP * min(1, reach) * np.copysign(1, direction[theta] @ solution.theta)
        point = maximum.params - maximum.step + step * direction
        change = solution.engine.evaluate(point, solution.state).hessian - maximum.last.hessian
        drift.append(root[beta].T @ change[beta, beta] @ root[beta] / step)
    return np.array(drift + _boundary_drift(solution))


def _boundary_drift(solution: Solution) -> list[Array]:
    """A variance just above zero would add the covariance's share that lies between clusters.

    Its estimate has those clusters' degrees of freedom.
    """
    problem, drift = solution.problem, []
    for effect in np.flatnonzero(~solution.factor.any(1)).tolist():
        df = max(problem.between_df(problem.random.grouping_of_each_effect[effect]), 1)
        share = between_share(solution, effect)
        drift.append(np.pad(share, (0, solution.root.shape[1] - len(share))) * np.sqrt(2 / df))
    return drift
