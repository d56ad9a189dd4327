"""Profile-likelihood intervals for a standard deviation."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy import special

from probitmarg.engines.base import MAX_STANDARD_DEVIATION, Solution
from probitmarg.errors import ConvergenceError
from probitmarg.numerics.newton import Maximum

_MAX_STEPS = 40  # enough to double from 0.2 to the widest value and then halve 30 times
_WIDEST = 0.95 * MAX_STANDARD_DEVIATION
_NEAR = 0.04  # in the root of the deviance; the Newton step from there leaves about 1e-3
# Each point's value is corrected by its last step, so a loose climb leaves an error of 1e-4 or so.
_TOLERANCE, _SLACK = 1e-2, 10
_FIRST_STEP = 0.2  # in standard units, from an estimate at or near zero


class Profile:
    """The likelihood of one standard deviation, maximised over the other parameters."""

    def __init__(self, solution: Solution, index: int) -> None:
        layout = solution.problem.layout
        self.solution, self.index = solution, int(layout.positions(layout.variances)[index])
        self.estimate = abs(solution.params[self.index])
        # L's entries have no sign of their own.
        self.sign = np.copysign(1, solution.params[self.index])
        self._intervals: dict[float, tuple[float, float]] = {}

    @cached_property
    def statistic_at_zero(self) -> float:
        """The likelihood-ratio statistic."""
        solution = self.solution
        if self.estimate == 0:
            return 0.0
        if len(solution.theta) == 1:
            return solution.lr_statistic
        start = solution.params.copy()
        start[self.index] = 0
        lowest = solution.engine.maximize(start, solution.state, tolerance=1e-3, fixed=self.index)
        return max(2 * (solution.maximum.value - lowest.value), 0.0)

    def interval(self, alpha: float) -> tuple[float, float]:
        """A side on which some profile has no maximum is left open."""
        if alpha not in self._intervals:
            target, low, high = -special.ndtri(alpha / 2), 0.0, np.inf
            with suppress(ConvergenceError):
                if self.statistic_at_zero > target**2:
                    low = self._reach(target, -1)
            with suppress(ConvergenceError):
                high = self._reach(target, 1)
            self._intervals[alpha] = low, high
        return self._intervals[alpha]

    def _reach(self, target: float, side: int) -> float:
        """The standard deviation s below (−1) or above (+1) the estimate where r(s) = target.

        r = √(2(ℓ̂ − ℓ(s))) is nearly linear in s, so Newton's method suits it. The other parameters
        are at their maximum, so dℓ/ds is the partial derivative, and dr/ds = −(dℓ/ds)/r. The
        answer lies between the farthest s known to be `inside` and the nearest `outside`.
        """
        point, guess = self.solution.maximum, self._first_guess(target, side)
        inside, outside = self.estimate, 0.0 if side < 0 else np.inf
        for _ in range(_MAX_STEPS):
            if inside >= _WIDEST:
                break
            guess = _within(guess, inside, outside)
            point = self._maximum_at(guess, point)
            root = np.sqrt(max(2 * (self.solution.maximum.value - point.value), 1e-12))
            gradient = point.last.gradient + point.last.hessian @ point.step
            slope = -self.sign * gradient[self.index] / root
            if root < target:
                inside = guess
            else:
                outside = guess
            if slope * side <= 0:
                guess = np.inf  # r is not growing outwards here, so the bracket decides
                continue
            guess += (target - root) / slope
            if abs(target - root) < _NEAR:
                return max(guess, 0.0)
        return 0.0 if side < 0 else np.inf

    def _first_guess(self, target: float, side: int) -> float:
        """Wald's, on the log scale where the estimate is clear of zero."""
        error = float(np.linalg.norm(self.solution.root[self.index])) or _FIRST_STEP / 2
        if self.estimate > error:
            return self.estimate * np.exp(side * min(target * error / self.estimate, 1))
        return self.estimate + side * min(error, _FIRST_STEP)

    def _maximum_at(self, deviation: float, near: Maximum) -> Maximum:
        """Started along the ridge: how the other parameters' maximum moves with this one."""
        hessian, index = near.last.hessian, self.index
        others, ridge = np.arange(len(hessian)) != index, np.ones(len(hessian))
        ridge[others] = -np.linalg.lstsq(hessian[others][:, others], hessian[others, index], None)[
            0
        ]
        start = near.params + ridge * (self.sign * deviation - near.params[index])
        return self.solution.engine.maximize(
            start, near.last.state, tolerance=_TOLERANCE, slack=_SLACK, fixed=index
        )


def _within(guess: float, inside: float, outside: float) -> float:
    """The guess if it is in the bracket and at most a doubling; otherwise the middle, or that."""
    doubled = 2 * inside + _FIRST_STEP
    if not min(inside, outside) < guess < min(max(inside, outside), doubled):
        guess = (inside + outside) / 2 if np.isfinite(outside) else doubled
    return min(guess, _WIDEST)
