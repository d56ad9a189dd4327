"""With little information a likelihood can have several peaks. This looks for a higher one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probitmarg.data.outcome import Outcome
from probitmarg.engines.base import TOLERANCE, Solution
from probitmarg.errors import ConvergenceError
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.newton import Evaluation, maximize

# Restarts of 1,372 small random fits found higher peaks only with at most 3 events, or from a
# boundary with under 10 clusters. These limits leave a margin beyond both.
_FEW_EVENTS, _FEW_CLUSTERS = 8, 30
_FAR, _WIDE = 4.0, 1.5  # starts, in latent standard deviations: for one effect, and for several
_OFF_SADDLE = 0.05  # a variance of exactly zero would stay there
_POORLY_KNOWN = 3  # standard errors
_CLEARLY_HIGHER = 1e-3  # in the log-likelihood, which is about that accurate
_SAME_PEAK = 0.1  # in the entries of Σ, relative to the largest


def highest_peak(solution: Solution) -> Solution:
    best, engine, problem = solution, solution.engine, solution.problem
    for theta in _other_starts(solution):
        widening = np.sqrt(1 + theta @ theta / problem.link.latent_variance)
        start = problem.layout.join(widening * solution.pooled.params, theta)
        climb = _Climb(solution)
        try:
            other = maximize(
                climb, start, engine.resumed(solution.state, start), tolerance=TOLERANCE
            )
        except _NothingNewError:
            continue
        except ConvergenceError:
            if climb.highest > best.maximum.value + _CLEARLY_HIGHER:
                raise  # the likelihood keeps rising out there, so this peak is no estimate
            continue
        if other.value > best.maximum.value + _CLEARLY_HIGHER:
            best = Solution(engine, other).settled()
    return best


def _other_starts(solution: Solution) -> list[Array]:
    problem, theta = solution.problem, solution.theta
    sigma, outcome, scale = problem.random.sigma, problem.outcome, problem.link.latent_variance**0.5
    rare = _n_unusual(outcome) <= _FEW_EVENTS
    if sigma.size == 1:
        return [np.array([_FAR * scale])] if rare else []
    if theta[sigma.diagonal].all():
        return []
    if problem.random.innermost.size > _FEW_CLUSTERS and not rare:
        # A correlation of 1 that is poorly known may have a higher peak at −1.
        known = (np.abs(theta) > _POORLY_KNOWN * solution.theta_errors)[sigma.crossing].any()
        flipped = np.where(sigma.crossing, -theta, theta)
        return [flipped] if theta[sigma.crossing].any() and not known else []
    # All the variance in one effect; and in two, with each sign of their correlation.
    axes = np.eye(sigma.size)
    directions = list(axes[sigma.diagonal])
    for at in np.flatnonzero(sigma.crossing):
        own = directions[sigma.entries[1][at]]
        directions += [(own + sign * axes[at]) / np.sqrt(2) for sign in (1, -1)]
    return [scale * (_WIDE * each + _OFF_SADDLE * ~sigma.crossing) for each in directions]


def _n_unusual(outcome: Outcome) -> float:
    """The trials that do not have the commonest outcome."""
    _, kinds, weights = outcome.single_outcomes()
    counts = np.bincount(kinds, weights)
    return float(counts.sum() - counts.max())


class _NothingNewError(Exception):
    """A climb has come to the peak that is already known."""


@dataclass
class _Climb:
    """An objective that remembers its highest value, and stops near the known peak."""

    known: Solution
    highest: float = -np.inf

    def evaluate(self, params: Array, state: Any) -> Evaluation:
        problem = self.known.problem
        thetas = params[problem.layout.variances], self.known.theta
        here, there = (factor @ factor.T for factor in map(problem.random.sigma.factor, thetas))
        if np.abs(here - there).max() < _SAME_PEAK * (1 + np.abs(there).max()):
            raise _NothingNewError
        evaluation = self.known.engine.evaluate(params, state)
        self.highest = max(self.highest, evaluation.value - 2 * evaluation.error)
        return evaluation

    def refined(self, params: Array, state: Any, distance: float) -> Any:
        return self.known.engine.refined(params, state, distance)
