"""What every engine offers, and the solution that any of them gives.

Parameters are in the problem's standard units. An engine is never changed by a call: whatever it
learns on the way, it returns as a state, which only it can read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from probitmarg.data.groupings import Grouping
from probitmarg.data.rows import Rows
from probitmarg.engines.penalty import Penalized, Penalty
from probitmarg.engines.rows import PooledLikelihood, RowModel, Rowset
from probitmarg.errors import ConvergenceError, ProbitmargError
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.newton import Evaluation, Maximum, maximize

MAX_STANDARD_DEVIATION = 60.0  # on the link scale; the latent correlation is then over 0.999
TOLERANCE = 1e-5  # of the last Newton step. Errors come from before it, and are right to this share


def require_finite(theta: Array, stuck: bool = False) -> None:
    """Refuse a variance that runs away, or that has outgrown the finest rule."""
    spread = np.abs(theta).max()
    if stuck or spread > MAX_STANDARD_DEVIATION:
        raise ConvergenceError(
            "The likelihood cannot be integrated accurately: a random effect's standard "
            f"deviation has reached {spread:.3g} on the link scale. The outcome is almost "
            "constant within clusters, or is separated within them by a covariate, so the "
            "variance may be infinite. Use fewer random effects, penalty='firth', or a GEE."
        )


@dataclass(frozen=True)
class Accuracy:
    """How the random effects were integrated out, and how well.

    The nodes are the fewest and the most in any cluster: per effect for quadrature, and in all for
    propagation.
    """

    min_nodes: int
    max_nodes: int
    error: float  # in the log-likelihood, estimated
    bound: float  # that the error was held to
    # Whether that is the bound in all, because the bound per cluster was out of reach.
    relaxed: bool = False
    method: str = "quadrature"  # or "propagation"
    shift: float = 0.0  # how far propagation may have moved an estimate, in its standard errors

    @property
    def n_points(self) -> int:
        return self.max_nodes


class Posterior(Protocol):
    """What the data say about the standard normal effects u, whose L u are the random effects."""

    @property
    def means(self) -> list[Array]:
        """Of each u, for each cluster of its grouping."""

    def expectations(self, function: Callable[[Array], Array], standard: bool) -> list[Array]:
        """Of a function from values (...) to (k, ...), for each effect: shapes (k, its clusters).

        The values are those of u if `standard`, and otherwise the effect's in the user's units.
        """

    def probabilities(self, eta: Array, rows: Rows, clusters: Mapping[Grouping, Array]) -> Array:
        """The mean of F(η + z′b) for rows in known clusters."""

    def likelihood_ratios(self, points: Array) -> Iterator[Array]:
        """With one effect: L_g(u)/L_g at these values, (points, clusters), for some at a time."""

    def variance_of_totals(self) -> Array:
        """Before the outcomes are seen: the variance of each outermost cluster's events."""


class Engine(ABC):
    """The log-likelihood of one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.row_model = problem, RowModel.of(problem)
        self.penalty = Penalty(problem) if problem.penalized else None

    @abstractmethod
    def evaluate(
        self, params: Array, state: Any, counts: Array | None = None, slack: float = 1.0
    ) -> Evaluation:
        """With each unit counted this many times, and `slack` times the usual error allowed."""

    @abstractmethod
    def first_maximum(self, start: Array | None, n_points: int | None) -> Maximum:
        """The peak above `start`, or above a start of the engine's own."""

    @abstractmethod
    def scores(self, maximum: Maximum) -> Array:
        """Each unit's gradient: shape (P, units)."""

    @abstractmethod
    def pooled(self, start: Array) -> Maximum:
        """The coefficients' maximum without random effects."""

    def refined(self, params: Array, state: Any, distance: float, slack: float = 1.0) -> Any:
        """A state that is as accurate as a point this far from the maximum needs."""
        return state

    def resumed(self, state: Any, start: Array) -> Any:
        """A state from one climb, made ready for another: perhaps on another design."""
        return state

    def for_other_outcomes(self, params: Array, state: Any) -> Any:
        """What is still of use in a state, once the same clusters have new outcomes."""
        return state

    def highest(self, solution: Solution) -> Solution:
        """The solution, or a higher peak if the likelihood may have one."""
        return solution

    def finished(self, maximum: Maximum, root: Array) -> Maximum:
        """The maximum, with any work that only the final one deserves."""
        return maximum

    @abstractmethod
    def information_rows(self, solution: Solution, columns: Array) -> tuple[Array, Array]:
        """Rows whose products sum to the information on the coefficients of columns (rows, p).

        That is in the linear mixed model that the fit resembles. Beside each such row is one of
        the problem's, from the same unit. The columns may be overwritten.
        """

    def covariance_drift(self, solution: Solution) -> Array | None:
        """See `inference.freedom.Satterthwaite`. None if it cannot be found."""
        return None

    def posterior(self, maximum: Maximum) -> Posterior:
        raise ProbitmargError("That needs a fit of pm.glmm: this one has no random effects.")

    def accuracy(self, maximum: Maximum) -> Accuracy:
        return Accuracy(0, 0, 0.0, 0.0)

    def with_penalty(
        self, evaluation: Evaluation, params: Array, counts: Array | None
    ) -> Evaluation:
        """Each unit has an equal share of it, so a refit without a rare level is finite too."""
        if self.penalty is None:
            return evaluation
        return self.penalty.added(evaluation, params, 1.0 if counts is None else counts.mean())

    def pooled_maximum(self, rows: list[Rowset], start: Array, tolerance: float) -> Maximum:
        plain = PooledLikelihood(self.row_model, rows)
        objective = plain if self.penalty is None else Penalized(plain, self.penalty)
        return maximize(objective, start, None, tolerance=tolerance)

    def in_order(self, start: Array) -> Array:
        """An extrapolated start can have thresholds that have crossed."""
        start, cuts = start.copy(), self.problem.layout.thresholds
        start[cuts] = np.sort(start[cuts])
        return start

    def maximize(
        self,
        start: Array,
        state: Any,
        *,
        tolerance: float,
        counts: Array | None = None,
        slack: float = 1.0,
        fixed: int | None = None,
    ) -> Maximum:
        objective, start = Weighted(self, counts, slack), self.in_order(start)
        return maximize(
            objective, start, self.resumed(state, start), tolerance=tolerance, fixed=fixed
        )


@dataclass(frozen=True)
class Weighted:
    """An engine as an objective for Newton's method."""

    engine: Engine
    counts: Array | None = None
    slack: float = 1.0

    def evaluate(self, params: Array, state: Any) -> Evaluation:
        return self.engine.evaluate(params, state, self.counts, self.slack)

    def refined(self, params: Array, state: Any, distance: float) -> Any:
        return self.engine.refined(params, state, distance, self.slack)


@dataclass(frozen=True)
class Solution:
    """A maximum of an engine's likelihood."""

    engine: Engine
    maximum: Maximum

    @property
    def problem(self) -> Problem:
        return self.engine.problem

    @property
    def params(self) -> Array:
        return self.maximum.params

    @property
    def state(self) -> Any:
        return self.maximum.last.state

    @property
    def theta(self) -> Array:
        """The free entries of L."""
        return self.params[self.problem.layout.variances]

    @property
    def beta(self) -> Array:
        """The coefficients, with any thresholds, in the user's units."""
        return self.params[self.problem.layout.coefficients] @ self.problem.transform

    @property
    def factor(self) -> Array:
        """L in the user's units."""
        return self.problem.random.sigma.user_factor(self.theta)

    @property
    def theta_errors(self) -> Array:
        return np.linalg.norm(self.root[self.problem.layout.variances], axis=1)

    @cached_property
    def posterior(self) -> Posterior:
        return self.engine.posterior(self.maximum)

    @property
    def log_likelihood(self) -> float:
        """With its constant, and without any penalty."""
        size = len(self.params)
        nothing = Evaluation(0.0, np.zeros(size), np.zeros((size, size)))
        penalty = self.engine.with_penalty(nothing, self.params, None).value
        return float(self.maximum.value - penalty + self.problem.outcome.log_constant)

    @property
    def lr_statistic(self) -> float:
        """The likelihood-ratio statistic against no random effects."""
        if not self.theta.any():
            return 0.0
        return max(2 * float(self.maximum.value - self.pooled.value), 0.0)

    @cached_property
    def regressions(self) -> Array:
        """Positions of the coefficients, and of the columns of L that correlate several effects.

        Such a column regresses the effects on one another, so it has leverage as coefficients do.
        Without that, 95% intervals from 6 clusters with a random slope covered 89%.
        """
        sigma, free = self.problem.random.sigma, self.theta != 0
        columns = sigma.entries[1]
        correlating = free & np.isin(columns, columns[free & sigma.crossing])
        return np.flatnonzero(self.problem.layout.join(1, correlating))

    @cached_property
    def root(self) -> Array:
        """A triangular root of the inverse information, with the `regressions` first.

        Variances at zero are held there.
        """
        hessian, is_free = self.maximum.last.hessian, self.problem.layout.join(1, self.theta) != 0
        is_free[self.regressions] = False
        free = np.append(self.regressions, np.flatnonzero(is_free))
        root = np.zeros((len(hessian), len(free)))
        root[free] = np.linalg.inv(np.linalg.cholesky(-hessian[np.ix_(free, free)])).T
        return root

    @cached_property
    def scores(self) -> Array:
        """Each unit's gradient, whitened by `root`: shape (r, units)."""
        # Stored unit by unit, as a sparse product wants them; otherwise each estimate copies them.
        return (self.engine.scores(self.maximum).T @ self.root).T

    @cached_property
    def pooled(self) -> Maximum:
        """The fit with no random effects."""
        shrinkage = (1 + self.theta @ self.theta / self.problem.link.latent_variance) ** -0.5
        return self.engine.pooled(shrinkage * self.params[self.problem.layout.coefficients])

    def __getstate__(self) -> dict[str, Any]:
        """The posterior is large, and quickly found again."""
        return {name: value for name, value in vars(self).items() if name != "posterior"}

    def settled(self) -> Solution:
        """With the entries of L that have converged to zero made exactly zero."""
        layout, theta = self.problem.layout, self.problem.random.sigma.settled(self.theta)
        params = layout.join(self.params[layout.coefficients], theta)
        return replace(self, maximum=replace(self.maximum, params=params))
