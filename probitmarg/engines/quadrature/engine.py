"""The quadrature engine: its state, its bounds on the error, and its way to the first maximum."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from probitmarg.engines.base import (
    TOLERANCE,
    Accuracy,
    Engine,
    Posterior,
    Solution,
    Weighted,
    require_finite,
)
from probitmarg.engines.quadrature.adaptation import Adaptation
from probitmarg.engines.quadrature.blocks import pack
from probitmarg.engines.quadrature.copies import Copies
from probitmarg.engines.quadrature.drift import covariance_drift
from probitmarg.engines.quadrature.likelihood import Likelihood, Pass
from probitmarg.engines.quadrature.nested import NestedLikelihood
from probitmarg.engines.quadrature.peaks import highest_peak
from probitmarg.engines.quadrature.posterior import QuadraturePosterior
from probitmarg.engines.quadrature.starts import (
    PILOT_SLACK,
    ROUGH_TOLERANCE,
    Anchored,
    moment_start,
    pilot_clusters,
)
from probitmarg.engines.quadrature.straightening import ridge_power, straight_maximum
from probitmarg.engines.working import decorrelated
from probitmarg.errors import ConvergenceError, ProbitmargError
from probitmarg.model.problem import Problem
from probitmarg.model.terms import RandomPart
from probitmarg.numerics.arrays import Array, sum_by
from probitmarg.numerics.hermite import TOP_LEVEL, level_with, rule
from probitmarg.numerics.newton import Evaluation, Maximum, maximize
from probitmarg.numerics.process import keep_freed_memory

# The error allowed in the log-likelihood, per cluster and in all, by the number of effects. With
# these, the reference fits agree with dense grids to 0.001 (one effect) or 0.005 standard errors.
_CLUSTER_ERROR = {1: 2e-7, 2: 2e-6, 3: 1.5e-5}
_TOTAL_ERROR = {1: 5e-4, 2: 3e-3, 3: 3e-3}
_LEAST_CLUSTER_ERROR = 2e-9  # below this, the estimate of the error is itself rounding
_COARSEST_ERROR = 2e-3  # per cluster, far from the maximum
_FAR, _INTERIM_ERROR = 0.02, 5e-7  # after so long a step, the next pass cannot be the last
_MOST_TIMES_STUCK = 3  # the nodes' placement is still being learned, so one such pass is not final
_FIRST_LEVEL = 1  # five nodes
_LARGE_TOLERANCE = 1e-4  # where passes are long, one fewer is worth errors off by this share
# Among n trials, the analytic Hessian's two terms cancel with rounding error n² eps: here 2e-5.
_MOST_ANALYTIC_TRIALS = 300_000
_DIFFERENCE_STEP = 0.02  # standard errors


@dataclass(frozen=True)
class State:
    """Where the nodes lie and how many there are, and what the last pass found."""

    adaptations: list[Adaptation]  # one for each grouping, from the outermost
    times_stuck: int = 0  # passes that were too coarse although no rule could be made finer
    last: Pass | None = None
    theta: Array | None = None  # of that pass

    def cloned(self) -> list[Adaptation]:
        return [adaptation.copy() for adaptation in self.adaptations]

    @property
    def error(self) -> float:
        return float(sum(each.error @ each.copies for each in self.adaptations))


class QuadratureEngine(Engine):
    """One grouping with up to three effects, or two nested intercepts."""

    @staticmethod
    def takes(random: RandomPart) -> bool:
        if len(random.groupings) == 1:
            return len(random.effects) in TOP_LEVEL
        intercepts = not any(effect.parts for effect in random.effects)
        return intercepts and len(random.effects) == 2 and random.is_nested

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        keep_freed_memory()
        random, rows, outcome = problem.random, problem.rows, problem.outcome
        columns = [*problem.regressors, *random.design(rows)]
        offset, codes = problem.sample.offset, random.innermost.codes
        copies = None
        if len(random.groupings) == 1:
            others = (each for each in (outcome.events, outcome.totals, offset) if each is not None)
            copies = Copies.find([*columns, *others], random.innermost)
        blocks = pack(
            columns,
            block_diag(problem.transform, random.sigma.whitening.T[random.sigma.entries[0]]),
            outcome,
            offset,
            codes if copies is None else copies.packed(codes),
        )
        self._parent = random.innermost.within(random.outermost)
        self._likelihood = Likelihood(self.row_model, random.sigma, blocks, copies)
        if len(random.groupings) > 1:
            self._likelihood = NestedLikelihood(
                self.row_model, random.sigma, blocks, None, self._parent
            )
        self._unit = problem.units.codes[random.outermost.examples]  # of each outermost cluster

    def evaluate(
        self, params: Array, state: State, counts: Array | None = None, slack: float = 1.0
    ) -> Evaluation:
        times = np.ones(len(self._unit)) if counts is None else counts[self._unit].astype(float)
        return self._evaluate(params, state, times, slack)

    def _evaluate(self, params: Array, state: State, times: Array, slack: float) -> Evaluation:
        if not self.row_model.is_possible(params):
            return Evaluation.impossible(len(params), state)
        adaptations = state.cloned()
        for adaptation in adaptations:
            adaptation.error[:] = 0  # clusters that are left out add none
        weights = self.problem.cluster_weights
        counts, times = times, times if weights is None else times * weights
        found = self._likelihood.integrate(params, adaptations, times)
        theta = params[self.problem.layout.variances].copy()
        state = replace(state, adaptations=adaptations, last=found, theta=theta)
        value, gradient = float(found.log_likelihoods @ times), found.scores @ times
        accurate = state.error <= slack * self._bound(state)
        hessian = (found.hessian + found.hessian.T) / 2
        plain = Evaluation(value, gradient, hessian, state.error, accurate, state)
        return self.with_penalty(plain, params, counts)

    def refined(self, params: Array, state: State, distance: float, slack: float = 1.0) -> State:
        bound, adaptations = slack * self._bound(state), state.cloned()
        # Newton's error squares at each step, so this is accurate enough for the step after next.
        interim = min(max(1e-2 * distance**4, _INTERIM_ERROR * (distance > _FAR)), _COARSEST_ERROR)
        tolerances = [max(interim, bound / len(adaptations) / x.copies.sum()) for x in adaptations]
        raised = self._likelihood.refine(adaptations, tolerances)
        near_maximum = interim < bound / len(self._unit) / 100
        times_stuck = state.times_stuck + (near_maximum and state.error > bound and not raised)
        require_finite(params[self.problem.layout.variances], times_stuck > _MOST_TIMES_STUCK)
        return replace(state, adaptations=adaptations, times_stuck=times_stuck)

    def resumed(self, state: State, start: Array) -> State:
        if not np.array_equal(state.adaptations[-1].copies, self._likelihood.counted()):
            return self.for_other_outcomes(start, state)  # other columns make other copies
        adaptations, steepness = state.cloned(), self._likelihood.steepness
        if state.theta is not None:
            growth = steepness(start[self.problem.layout.variances]) / steepness(state.theta)
            for adaptation, own in zip(adaptations, growth, strict=True):
                adaptation.rescale(own)
        return State(adaptations, min(state.times_stuck, 1), state.last, state.theta)

    def for_other_outcomes(self, params: Array, state: State) -> State:
        level = min(int(np.median(each.level)) for each in state.adaptations)
        return State(self._likelihood.initial_adaptations(level))

    def first_maximum(self, start: Array | None, n_points: int | None) -> Maximum:
        likelihood, level = self._likelihood, self._least_level(n_points)
        pilot = pilot_clusters(self.problem, likelihood.blocks)
        if start is None:
            inner = None if pilot is None else pilot[self._parent]
            start, least = moment_start(likelihood, self.problem.origin, inner)
            level = max(level, least)
            if pilot is not None:
                start = self._pilot_maximum(start, level, pilot)
        state = State(likelihood.initial_adaptations(level))
        is_costly = pilot is not None or self.problem.random.sigma.dimension == 3
        tolerance = _LARGE_TOLERANCE if is_costly else TOLERANCE
        power = 0.0 if pilot is None else ridge_power(self.problem)
        if not power:
            return self.maximize(start, state, tolerance=tolerance)
        sigma = self.problem.link.latent_variance**0.5
        return straight_maximum(
            Weighted(self), sigma, power, self.in_order(start), state, tolerance
        )

    def _pilot_maximum(self, start: Array, level: int, chosen: Array) -> Array:
        """A rough fit to some of the outermost clusters."""
        objective = Anchored(_Sampled(self, chosen.astype(float)), start)
        state = State(self._likelihood.initial_adaptations(level))
        try:
            return maximize(objective, start, state, tolerance=ROUGH_TOLERANCE).params
        except ConvergenceError:
            return start

    def highest(self, solution: Solution) -> Solution:
        return highest_peak(solution)

    def pooled(self, start: Array) -> Maximum:
        weights = self.problem.cluster_weights
        rows = self._likelihood.rowsets(None if weights is None else weights[self._parent])
        return self.pooled_maximum(rows, start, TOLERANCE)

    def scores(self, maximum: Maximum) -> Array:
        scores = maximum.last.state.last.scores
        if self.problem.cluster_weights is not None:
            scores = scores * self.problem.cluster_weights
        same = self.problem.independent is self.problem.random.outermost
        return scores if same else sum_by(self._unit, scores, self.problem.units.size)

    def posterior(self, maximum: Maximum) -> Posterior:
        state = maximum.last.state
        return QuadraturePosterior(
            self.problem, self._likelihood, maximum.params, state.adaptations, state.last
        )

    def accuracy(self, maximum: Maximum) -> Accuracy:
        state = maximum.last.state
        levels = np.concatenate([each.level for each in state.adaptations])
        nodes = rule(levels.min()).size, rule(levels.max()).size
        relaxed = state.error > self._bound(replace(state, times_stuck=0))
        return Accuracy(*nodes, state.error, self._bound(state), relaxed)

    def information_rows(self, solution: Solution, columns: Array) -> tuple[Array, Array]:
        return decorrelated(solution, columns), np.arange(len(columns))

    def covariance_drift(self, solution: Solution) -> Array | None:
        return covariance_drift(solution) if self._has_precise_hessian else None

    @cached_property
    def _has_precise_hessian(self) -> bool:
        trials = np.bincount(self.problem.random.outermost.codes, self.problem.outcome.totals)
        return bool(trials.max() <= _MOST_ANALYTIC_TRIALS)

    def finished(self, maximum: Maximum, root: Array) -> Maximum:
        """Where rounding spoils the analytic Hessian, a difference of gradients replaces it."""
        if self._has_precise_hessian or not maximum.params[self.problem.layout.variances].any():
            return maximum
        held = 1e-6 * np.eye(len(root))[:, ~root.any(1)]
        steps, state = _DIFFERENCE_STEP * np.hstack([root, held]), maximum.last.state

        def gradients(side: int) -> Array:
            points = maximum.params + side * steps.T
            return np.transpose([self.evaluate(point, state).gradient for point in points])

        standard, inverse = steps.T @ (gradients(1) - gradients(-1)) / 2, np.linalg.inv(steps)
        hessian = inverse.T @ (standard + standard.T) @ inverse / 2
        return replace(maximum, last=replace(maximum.last, hessian=hessian))

    def _bound(self, state: State) -> float:
        """Once the finest rule has fallen short of the bound per cluster, the total alone decides.

        `accuracy` reports that, and the summary says so.
        """
        n_clusters, dimension = len(self._parent), self.problem.random.sigma.dimension
        bound = _TOTAL_ERROR[dimension]
        if not state.times_stuck:
            bound = min(bound, _CLUSTER_ERROR[dimension] * n_clusters)
        return max(bound, _LEAST_CLUSTER_ERROR * n_clusters)

    def _least_level(self, n_points: int | None) -> int:
        if n_points is None:
            return _FIRST_LEVEL
        dimension = self.problem.random.sigma.dimension
        valid = isinstance(n_points, int | np.integer) and n_points >= 1
        if not valid or (level := level_with(n_points, dimension)) is None:
            most = rule(TOP_LEVEL[dimension]).size
            raise ProbitmargError(
                f"n_points must be a whole number from 1 to {most}, not {n_points!r}."
            )
        return max(level, _FIRST_LEVEL)


@dataclass(frozen=True)
class _Sampled:
    """Some of the outermost clusters, integrated as roughly as a start needs."""

    engine: QuadratureEngine
    times: Array

    def evaluate(self, params: Array, state: State) -> Evaluation:
        return self.engine._evaluate(params, state, self.times, PILOT_SLACK)

    def refined(self, params: Array, state: State, distance: float) -> State:
        return self.engine.refined(params, state, distance, PILOT_SLACK)
