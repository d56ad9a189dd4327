"""Firth's penalty, and its extension to mixed and ordinal models.

For independent rows it is Jeffreys' prior, ½ log det Σ t w(η) xx′, with t trials in a row and
w = F′²/(F(1 − F)). No origin or unit of a column changes its maximum.

Random effects with mean variance v flatten the population's curve to about F(sη), with
s = (1 + v/σ²)^(−½) for the latent variance σ². So the prior is taken at sη: it shrinks the
population's risks, and leaves the variances alone. The intercept's Jacobian, log s, is added, which
keeps the variances finite too where a covariate separates every cluster.

An ordinal outcome gets the penalty of all its binary splits together.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probitmarg.model.links import LogConcaveLink
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array, chunks, stack
from probitmarg.numerics.newton import Evaluation, Objective

_MOST_PRODUCTS = 2e7  # rows times the cube of the columns, for the exact Hessian: a few ms
_FEW_ROWS = 500  # so few that the penalty can outweigh the data, and the exact Hessian is needed
_STEP = 1e-7  # in η, for the curvature of log w


class Penalty:
    """The penalty of one problem, in its standard units."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.link, LogConcaveLink)
        rows, random, n_cuts = problem.rows, problem.random, problem.layout.n_thresholds
        self.link, self.layout, self.sigma = problem.link, problem.layout, random.sigma
        trials, offset = problem.overall_outcome.trials, problem.sample.offset
        n_splits = max(n_cuts, 1)
        cuts = -np.eye(n_cuts, n_splits).repeat(rows.size, 1)
        fixed = np.tile(stack(rows.fixed, rows.size), n_splits)
        offset = np.tile(np.zeros(rows.size) if offset is None else offset, n_splits)
        # The offset is one more column, with coefficient 1.
        self.design = np.vstack([problem.transform @ np.vstack([fixed, cuts]), offset])
        self.trials = np.tile(trials, n_splits)
        z = self.sigma.whitening.T @ stack(random.design(rows), rows.size)
        # v/σ² is the trace of this times Σ.
        self.moments = (z * trials) @ z.T / (trials.sum() * self.link.latent_variance)

    def added(self, evaluation: Evaluation, params: Array, share: float = 1.0) -> Evaluation:
        """A log-likelihood with a share of the penalty. `params` may leave out variances of 0."""
        beta, theta = params[self.layout.coefficients], params[self.layout.variances]
        rows, columns = (each[: len(theta)] for each in self.sigma.entries)
        form = self.moments[np.ix_(rows, rows)] * np.equal.outer(columns, columns)
        own = self.in_variance(beta, theta @ form @ theta)
        chain = np.zeros((len(beta) + 1, len(params)))
        chain[:-1, : len(beta)], chain[-1, len(beta) :] = np.eye(len(beta)), 2 * form @ theta
        hessian = chain.T @ own.hessian @ chain
        hessian[len(beta) :, len(beta) :] += 2 * own.gradient[-1] * form
        return replace(
            evaluation,
            value=evaluation.value + share * own.value,
            gradient=evaluation.gradient + share * own.gradient @ chain,
            hessian=evaluation.hessian + share * hessian,
        )

    def in_variance(self, beta: Array, variance: float) -> Evaluation:
        """With derivatives in β and then in `variance`, which is v/σ²."""
        s, extended = (1 + variance) ** -0.5, np.append(beta, 1)
        prior, slope, bend = self._jeffreys(s * extended), -(s**3) / 2, 3 * s**5 / 4
        chain = np.column_stack([s * np.eye(len(extended), len(beta)), slope * extended])
        gradient, hessian = prior.gradient @ chain, chain.T @ prior.hessian @ chain
        hessian[-1, :-1] += slope * prior.gradient[:-1]
        hessian[:-1, -1] = hessian[-1, :-1]
        gradient[-1] -= s**2 / 2
        hessian[-1, -1] += bend * prior.gradient @ extended + s**4 / 2
        return Evaluation(prior.value + np.log(s), gradient, hessian)

    def _jeffreys(self, coefficients: Array) -> Evaluation:
        """With H the hat matrix, h its diagonal, and a and b the two derivatives of log w:

            gradient = ½ Σ_i h_i a_i x_i,
            Hessian = ½ Σ_i h_i (b_i + a_i²) x_i x_i′ − ½ Σ_ij H_ij² a_i a_j x_i x_j′.

        Each row of H_ij² sums to h_i, so the terms in a² nearly cancel, and in a saturated model
        exactly. Large designs leave both out, which costs a few more steps to the same maximum.
        """
        design, parts = self.design, list(chunks(len(self.trials), 8192))
        size, terms = len(design), [self._weights(coefficients @ design[:, x], x) for x in parts]
        information = sum(
            (design[:-1, x] * w) @ design[:-1, x].T for x, (w, *_) in zip(parts, terms, strict=True)
        )
        try:
            lower = np.linalg.cholesky(information)
        except np.linalg.LinAlgError:
            return Evaluation.impossible(size, None)
        whiten, is_exact = (
            np.linalg.inv(lower),
            design.size * size**2 <= _MOST_PRODUCTS or len(self.trials) < _FEW_ROWS,
        )
        gradient, hessian, moved = np.zeros(size), np.zeros((size, size)), np.zeros((size, 1))
        for rows, (weight, slope, bend) in zip(parts, terms, strict=True):
            x = design[:, rows]
            basis = whiten @ x[:-1] * np.sqrt(weight)  # (p, rows), whose products are H
            leverage = np.einsum("pi,pi->i", basis, basis)
            gradient += x @ (leverage * slope)
            hessian += (x * (leverage * (bend + slope**2 if is_exact else bend))) @ x.T
            if is_exact:
                moved = moved + np.array([((basis * each) @ basis.T).ravel() for each in x * slope])
        return Evaluation(
            np.log(np.diag(lower)).sum(), gradient / 2, (hessian - moved @ moved.T) / 2
        )

    def _weights(self, eta: Array, rows: slice) -> tuple[Array, Array, Array]:
        """t w, and the two derivatives of log w."""
        link = self.link
        up, down, d = link.hazard(eta), link.reversed_hazard(eta), link.density_slope(eta)
        in_d = (link.density_slope(eta + _STEP) - d) / _STEP
        bend = 2 * in_d + up * (d + up) - down * (d - down)
        return self.trials[rows] * up * down, 2 * d + up - down, bend


@dataclass(frozen=True)
class Penalized:
    """An objective with the penalty."""

    objective: Objective
    penalty: Penalty

    def evaluate(self, params: Array, state: Any) -> Evaluation:
        return self.penalty.added(self.objective.evaluate(params, state), params)

    def refined(self, params: Array, state: Any, distance: float) -> Any:
        return self.objective.refined(params, state, distance)
