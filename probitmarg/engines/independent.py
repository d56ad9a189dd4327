"""The engine for models without random effects."""

from dataclasses import replace
from typing import Any

import numpy as np

from probitmarg.engines.base import Engine, Solution
from probitmarg.engines.rows import PooledLikelihood, Rowset
from probitmarg.engines.working import decorrelated
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array, stack, sum_by
from probitmarg.numerics.newton import Evaluation, Maximum

_TOLERANCE = 1e-7  # steps are cheap here, and users compare the errors with statsmodels'


class IndependentEngine(Engine):
    """Maximum likelihood; or least squares, for the linear model. It has no state."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        rows, outcome, offset = problem.rows, problem.outcome, problem.sample.offset
        source, kind, weight = outcome.single_outcomes()
        if outcome.precision is not None:
            weight = outcome.precision[source] * (1 if weight is None else weight)
        design = problem.transform @ stack(problem.regressors, rows.size, source)
        self._rows = Rowset(design, kind, weight, None if offset is None else offset[source])
        self._unit = problem.units.codes[source]

    def evaluate(
        self, params: Array, state: Any, counts: Array | None = None, slack: float = 1.0
    ) -> Evaluation:
        rows = self._rows
        if counts is not None:
            times = counts[self._unit]
            rows = rows.times(times)
            if np.count_nonzero(times) < len(times) / 4:
                rows = rows.take(np.flatnonzero(times))
        plain = PooledLikelihood(self.row_model, [rows]).evaluate(params)
        return self.with_penalty(plain, params, counts)

    def first_maximum(self, start: Array | None, n_points: int | None) -> Maximum:
        start = self.problem.origin if start is None else start
        return self.maximize(start, None, tolerance=_TOLERANCE)

    def finished(self, maximum: Maximum, root: Array) -> Maximum:
        """Firth's estimator has the likelihood's own information."""
        if self.penalty is None:
            return maximum
        plain = PooledLikelihood(self.row_model, [self._rows]).evaluate(maximum.params)
        return replace(maximum, last=replace(maximum.last, hessian=plain.hessian))

    def pooled(self, start: Array) -> Maximum:
        return self.first_maximum(start, None)

    def information_rows(self, solution: Solution, columns: Array) -> tuple[Array, Array]:
        return decorrelated(solution, columns), np.arange(len(columns))

    def scores(self, maximum: Maximum) -> Array:
        rows, units = self._rows, self.problem.units
        predictor, model = rows.predictor(maximum.params), self.row_model
        terms = model.terms(maximum.params, predictor, rows.outcome, rows.is_heavy)
        if rows.weight is not None:
            terms *= rows.weight
        scores = rows.design * terms[1]
        if model.layout.n_thresholds:
            scores[model.layout.thresholds] += model.width_design(rows.outcome) * terms[3]
        if units.name is None and np.array_equal(self._unit, np.arange(units.size)):
            return scores
        return sum_by(self._unit, scores, units.size)
