"""Coordinates in which a likelihood with one variance is nearly quadratic, which saves a pass.

Small clusters tell the marginal coefficients, so the ridge in β rises with τ as √(σ² + τ²) does.
Large clusters tell β itself. With τ = σ sinh ψ and β = φ cosh(ψ)^a, for a power a between 0 and 1,
the ridge is nearly straight in (φ, ψ). Steps in ψ are long, so the start must be near the maximum.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.newton import Evaluation, Maximum, Objective, maximize

_LARGE_CLUSTER = 50  # trials


def ridge_power(problem: Problem) -> float:
    """Roughly a; or 0, where the usual coordinates will do."""
    if problem.layout.n_variances > 1:
        return 0.0
    trials = np.bincount(problem.random.innermost.codes, problem.outcome.totals)
    typical = trials @ trials / trials.sum()
    return min(1, 2 / np.sqrt(typical)) if typical < _LARGE_CLUSTER else 0.0


def straight_maximum(
    objective: Objective, sigma: float, power: float, start: Array, state: Any, tolerance: float
) -> Maximum:
    """The maximum, in the objective's own parameters."""
    straight = _Straight(objective, sigma, power)
    psi = np.arcsinh(start[-1] / sigma)
    point = np.append(start[:-1] / np.cosh(psi) ** power, psi)
    found = maximize(straight, point, Evaluation.impossible(0, state), tolerance=tolerance)
    params, before = (straight.params(x) for x in (found.params, found.params - found.step))
    return Maximum(params, found.value, found.last.state, params - before, found.iterations)


@dataclass(frozen=True)
class _Straight:
    """An objective in (φ, ψ). Its state is the last evaluation in (β, τ)."""

    objective: Objective
    sigma: float
    power: float

    def params(self, point: Array) -> Array:
        psi = point[-1]
        return np.append(point[:-1] * np.cosh(psi) ** self.power, self.sigma * np.sinh(psi))

    def evaluate(self, point: Array, last: Evaluation) -> Evaluation:
        params, psi, a = self.params(point), point[-1], self.power
        own = self.objective.evaluate(params, last.state)
        beta, tau = params[:-1], params[-1]
        in_beta, in_tau = own.gradient[:-1], own.gradient[-1]
        scale, rate = np.cosh(psi) ** a, a * np.tanh(psi)  # and d log scale/dψ
        jacobian = scale * np.eye(len(point))
        jacobian[:, -1] = *(rate * beta), self.sigma * np.cosh(psi)
        hessian = jacobian.T @ own.hessian @ jacobian
        # The gradient times the second derivatives of β and τ.
        hessian[-1, :-1] += rate * scale * in_beta
        hessian[:-1, -1] = hessian[-1, :-1]
        hessian[-1, -1] += (rate**2 + a / np.cosh(psi) ** 2) * (beta @ in_beta) + tau * in_tau
        return replace(own, gradient=own.gradient @ jacobian, hessian=hessian, state=own)

    def refined(self, point: Array, last: Evaluation, distance: float) -> Evaluation:
        return replace(last, state=self.objective.refined(self.params(point), last.state, distance))
