"""The corrected log-likelihood at given sites, with its gradient in β and Σ.

Take the sites as a linear mixed model's responses. With r the rows' pulls, ρ = Z′r for one cluster,
and V_c the covariance of its u, that model's gradient is

    ∂/∂β = X′r,   ∂/∂Σ = ½ Σ_c [ρρ′ − F⁻ᵀ(I − V_c)F⁻¹].

The rest of the log-likelihood depends on the parameters through the means and covariances of the
approximation. To first order it is the mean of a quadratic in the effects. So its gradient is the
change in the one above when a little of that quadratic is added to the log sites.

The exact likelihood does not depend on the sites, so the gradient holds them fixed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import block_diag

from probitmarg.engines.penalty import Penalty
from probitmarg.engines.propagation.correction import Integrals, tasks
from probitmarg.engines.propagation.graph import Graph
from probitmarg.engines.propagation.partitions import Partition, partitions_of
from probitmarg.engines.propagation.sites import SOLVED, Setting, Sweep
from probitmarg.engines.propagation.smoothed import SmoothedRows
from probitmarg.engines.propagation.solvers import Solver
from probitmarg.engines.rows import RowModel
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import ONE, Array, sum_by
from probitmarg.numerics.runtime import map_in_order
from probitmarg.numerics.stacks import transposed

_NUDGE = 1e-3  # of the quadratic; a forward difference is then right to 0.1% of the correction
_LEAST_VARIANCE = 1e-7  # added to each, so that F has an inverse on the boundary

Levels = Sequence[int | None]  # of each partition's rule; None leaves it out


@dataclass(frozen=True)
class Terms:
    """The log-likelihood and its gradient, in terms that each belong to one independent unit."""

    of_rows: Array  # (rows,)
    of_effects: Array  # (effects,)
    pulls: Array  # (rows,): the gradient in η
    in_width: Array  # (rows,), with thresholds
    in_sigma: list[Array]  # for each level, the gradient in its block of Σ: (q, q, clusters)
    moved: Array  # the correction to the mean of u
    cell_change: Array  # and that to its second moments: (Q, Q, cells)


@dataclass(frozen=True)
class Totals:
    value: float
    in_beta: Array
    in_sigma: Array  # (Q, Q), in the model's order of effects


class Likelihood:
    """One problem's graph and partitions, and the way between its parameters and theirs."""

    def __init__(self, problem: Problem, penalty: Penalty | None = None) -> None:
        self.problem, self.layout, self.graph = problem, problem.layout, Graph(problem)
        self.row_model, self.penalty = RowModel.of(problem), penalty
        self.partitions = partitions_of(self.graph)
        self.sigma = replace(problem.random.sigma, whitening=np.eye(len(self.graph.effect)))

    def setting(self, params: Array, solver: Solver) -> Setting:
        lower = self.sigma.factor(params[self.layout.variances])[self.graph.effect]
        factor = np.linalg.cholesky(lower @ lower.T + _LEAST_VARIANCE * np.eye(len(lower)))
        eta = self.graph.rows.predictor(params[self.layout.coefficients])
        return Setting(self.graph, solver, SmoothedRows(self.row_model, params), eta, factor)

    def terms(self, sweep: Sweep, levels: Levels) -> Terms:
        found = sweep.approximation
        setting, graph, normal = found.setting, self.graph, found.normal
        values, in_mean, in_width, quadratic = _remainder(sweep, self.partitions, levels)

        # An iterative solver's last error is taken out along with the correction.
        moved = found.solve(setting.to_effects(in_mean) + found.imbalance(), SOLVED)
        pulls, change = found.pulls(), in_mean - found.weights * setting.to_rows(moved)
        totals, total_change = graph.design.T @ pulls, graph.design.T @ change

        quadratic *= -_NUDGE
        quadratic += found.precision
        nudged = setting.solver.normal(quadratic, found.sites.messages, normal.rounds)
        in_sigma = []
        for level, before, after in zip(
            graph.levels, normal.clusters, nudged.clusters, strict=True
        ):
            rho = level.of(totals)
            products = rho[:, None] * (rho / 2 + level.of(total_change))
            expected = setting.cluster_information(level, before + (after - before) / _NUDGE)
            in_sigma.append((products + transposed(products) - expected) / 2)
        cell_change = np.subtract(nudged.cells, normal.cells, out=quadratic)
        cell_change /= _NUDGE
        of_effects = -(found.effects**2 + normal.log_pivots) / 2
        return Terms(values, of_effects, pulls + change, in_width, in_sigma, moved, cell_change)

    def totals(self, params: Array, terms: Terms, counts: Array | None = None) -> Totals:
        """With each unit counted this many times."""
        graph, (of_rows, of_effects) = self.graph, self.times(counts)
        blocks = [
            each.sum(-1) if of_effects is ONE else each @ level.of(of_effects)[0]
            for level, each in zip(graph.levels, terms.in_sigma, strict=True)
        ]
        in_sigma = block_diag(*blocks)[np.ix_(graph.line, graph.line)]
        value = (terms.of_rows * of_rows).sum() + (terms.of_effects * of_effects).sum()
        value -= _LEAST_VARIANCE * np.trace(in_sigma)
        in_beta = graph.rows.design @ (terms.pulls * of_rows)
        if self.layout.n_thresholds:
            in_beta[self.layout.thresholds] += self.width_design @ (terms.in_width * of_rows)
        if self.penalty is not None:
            moments, factor = self.penalty.moments, self.sigma.factor(params[self.layout.variances])
            moments = moments * np.equal.outer(self.sigma.terms, self.sigma.terms)
            variance = float(np.trace(factor.T @ moments @ factor))
            own = self.penalty.in_variance(params[self.layout.coefficients], variance)
            share = 1.0 if counts is None else counts.mean()
            value += share * own.value
            in_beta += share * own.gradient[:-1]
            in_sigma += share * own.gradient[-1] * moments
        return Totals(float(value), in_beta, in_sigma)

    @cached_property
    def width_design(self) -> Array:
        return self.row_model.width_design(self.graph.rows.outcome)

    def gradient(self, params: Array, totals: Totals) -> Array:
        """In β and the entries of L."""
        in_lower = 2 * totals.in_sigma @ self.sigma.factor(params[self.layout.variances])
        return self.layout.join(totals.in_beta, in_lower[self.sigma.entries])

    def scores(self, params: Array, terms: Terms) -> Array:
        """Each unit's `gradient`: shape (P, units)."""
        graph, size, (of_rows, of_effects) = self.graph, self.problem.units.size, self._units
        in_sigma = np.zeros((len(graph.line), len(graph.line), size))
        row_weights, effect_weights = self.times(None)
        for level, each in zip(graph.levels, terms.in_sigma, strict=True):
            each = each if effect_weights is ONE else each * level.of(effect_weights)[0]
            in_sigma[level.lines, level.lines] = sum_by(level.of(of_effects)[0], each, size)
        lower = self.sigma.factor(params[self.layout.variances])[graph.effect]
        in_lower = 2 * np.einsum("acg,cb->abg", in_sigma, lower)[graph.line]
        in_beta = sum_by(of_rows, graph.rows.design * (terms.pulls * row_weights), size)
        if self.layout.n_thresholds:
            in_beta[self.layout.thresholds] += sum_by(
                of_rows, self.width_design * (terms.in_width * row_weights), size
            )
        return self.layout.join(in_beta.T, in_lower[self.sigma.entries].T).T

    def times(self, counts: Array | None) -> tuple[Array, Array]:
        """How often each row counts, and each effect."""
        of_rows, of_effects = ONE, ONE
        if (weights := self.problem.cluster_weights) is not None:
            weights = weights[self.problem.random.outermost.codes]
            of_rows, of_effects = weights[self.graph.source], weights[self.graph.source_of_effects]
        if counts is None:
            return of_rows, of_effects
        return of_rows * counts[self._units[0]], of_effects * counts[self._units[1]]

    @cached_property
    def _units(self) -> tuple[Array, Array]:
        """The independent unit of each row, and of each effect."""
        codes = self.problem.units.codes
        return codes[self.graph.source], codes[self.graph.source_of_effects]


def _remainder(
    sweep: Sweep, partitions: list[Partition], levels: Levels
) -> tuple[Array, Array, Array, Array]:
    """Its value and slopes in the mean and width, by row; and twice that in cells' covariances."""
    setting = sweep.approximation.setting
    values, in_mean, loadings = sweep.values.copy(), sweep.in_mean.copy(), setting.loadings
    quadratic = (loadings * (2 * sweep.in_variance))[:, None] * loadings
    in_width = sweep.in_width[0].copy()
    lower = list(zip(*np.tril_indices(len(loadings)), strict=True))

    def add(partition: Partition, level: int, sets: slice) -> None:
        slopes = Integrals(sweep, partition, sets, level).slopes()
        rows, own = slopes.rows, loadings.take(slopes.rows, -1)
        np.add.at(values, rows, slopes.values)
        np.add.at(in_mean, rows, slopes.in_mean)
        if slopes.in_width is not None:
            np.add.at(in_width, rows, slopes.in_width)
        half = (own * slopes.in_variance + slopes.alpha)[:, None] * own
        half -= slopes.alpha[:, None] * (slopes.gamma / 2)
        for a, b in lower:
            np.add.at(quadratic[a, b], rows, half[a, b] + half[b, a])

    for partition, level in zip(partitions, levels, strict=True):
        if level is not None:
            list(map_in_order(partial(add, partition, level), list(tasks(partition, level))))
    for a, b in lower:
        quadratic[b, a] = quadratic[a, b]
    return values, in_mean, in_width, setting.graph.by_cell(quadratic)
