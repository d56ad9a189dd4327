"""What propagation leaves out: one small integral for each set of rows that share effects.

With r_i a row's likelihood over its site, and E the mean over the normal approximation, the
likelihood is exactly the linear model's times E[∏ r_i]. Propagation takes that as ∏ E[r_i]. Here
each set of a partition adds

    C = log E[∏ r_i] − Σ log E[r_i].

Let ζ be the effects that its rows share, standardised. Given ζ, row i's predictor has mean
x = μ + λ′ζ and variance e = s − λ′λ, and the rows are taken as independent. With κ = 1/(1 − τe),

    log r_i(ζ) = log m(κ(x − eν), κe) + κ(τx²/2 − νx) + a constant,

and the mean over ζ is a small rule. With one grouping, this is the exact likelihood.

C changes with the parameters only through the approximation's means and covariances. With π the
nodes' weights after tilting, and primes for derivatives of log r_i in x,

    ∂C/∂μ_i = Σ π r′,   ∂C/∂s_i = Σ π (r″ + r′²)/2,   ∂C/∂λ_i = Σ π r′_i Σ_{j≠i} r′_j λ_j.

The last is by Stein's identity. It needs a rule of lower degree than differentiating the nodes
would.

Shapes: K nodes, d dimensions, R rows and S sets in one task.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from probitmarg.engines.propagation.partitions import Partition
from probitmarg.engines.propagation.sites import Sweep
from probitmarg.numerics.arrays import Array, normalize
from probitmarg.numerics.spheres import spherical_rule
from probitmarg.numerics.stacks import inverse_root, times, transposed

_TASK_PAIRS = 96_000  # of rows and nodes, so that a task's arrays stay in cache


@dataclass(frozen=True)
class Slopes:
    """A task's corrections, and their derivatives in the approximation's moments."""

    rows: Array  # (R,)
    values: Array  # (R,): they sum to the correction
    in_mean: Array  # (R,)
    in_variance: Array  # (R,)
    in_loadings: Array  # (d, R)
    in_width: Array | None  # (R,), with thresholds
    # The rest of the change is that of the mean of (α′u)(a′u − γ′u/2), with u centred.
    alpha: Array  # (Q, R)
    gamma: Array  # (Q, R)


def tasks(partition: Partition, level: int) -> Iterator[slice]:
    """Runs of whole sets."""
    n_rows = max(_TASK_PAIRS // len(spherical_rule(level, partition.dimension)[1]), 1)
    starts = np.flatnonzero(np.diff(partition.bounds[:-1] // n_rows, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], partition.size], strict=True)


class _Runs:
    """Sums over runs of a task's rows, and the way back to the rows."""

    def __init__(self, sizes: Array) -> None:
        self._sizes = sizes
        self.examples = self._starts = np.cumsum(sizes) - sizes

    def sum(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, -1)

    def spread(self, values: Array) -> Array:
        return values.repeat(self._sizes, -1)


class _Groups(_Runs):
    """The same for groups whose rows are not adjacent."""

    def __init__(self, codes: Array) -> None:
        self._codes, self._order = codes - codes.min(), np.argsort(codes, kind="stable")
        super().__init__(np.bincount(self._codes))
        self.examples = self._order[self._starts]

    def sum(self, values: Array) -> Array:
        return super().sum(values.take(self._order, -1))

    def spread(self, values: Array) -> Array:
        return values.take(self._codes, -1)


class Integrals:
    """Some sets of one partition, at the nodes of one rule."""

    def __init__(self, sweep: Sweep, partition: Partition, sets: slice, level: int) -> None:
        found = sweep.approximation
        setting, graph = found.setting, found.setting.graph
        bounds = partition.bounds[sets.start : sets.stop + 1]
        part = slice(bounds[0], bounds[-1])
        self.rows = rows = partition.rows[part]
        self.weight = None if graph.rows.weight is None else graph.rows.weight[rows]
        self.sets = _Runs(np.diff(bounds))
        self.terms = [(1, self.sets), *((k, _Groups(x[part])) for k, x in partition.subsets)]
        self.singles = partition.singles

        # ζ = standard u, up to its mean: shape (d, Q, S)
        shared = np.einsum(
            "dls,lq->dqs", partition.basis[..., sets], setting.factor[partition.lines]
        )
        of_sets = found.normal.cells.take(graph.cell[rows[self.sets.examples]], -1)
        root = inverse_root(times(times(shared, of_sets), transposed(shared)), 1e-20)
        self.standard = times(transposed(root), shared)
        self._standard = self.sets.spread(self.standard)
        with_effects = sweep.with_effects.take(rows, -1)
        self.loadings = np.einsum("dqr,qr->dr", self._standard, with_effects)  # λ

        self.nodes, self.log_weights = spherical_rule(level, partition.dimension)
        tau, nu = found.sites.precision.take(rows), found.sites.shift.take(rows)
        residual = (sweep.variance.take(rows) - (self.loadings**2).sum(0)).clip(0)
        kappa = 1 / (1 - tau * residual)
        x = (
            np.dot(self.nodes, self.loadings)
            if partition.dimension > 1
            else self.nodes * self.loadings
        )  # (K, R)
        x += found.mean.take(rows)
        centre = x - residual * nu
        centre *= kappa
        outcome = graph.rows.outcome.take(rows)
        self.log_ratios, self._g, self._h, *self._in_width = setting.smoothed(
            outcome, centre, kappa * residual
        )
        self._excess = np.multiply(x, tau, out=centre)
        self._excess -= nu
        x *= self._excess - nu
        x *= kappa / 2
        self.log_ratios += x
        self._kappa = kappa

    def tilted(self) -> tuple[Array, list[Array], Array]:
        """The corrections by row; and the nodes' weights, for each kind of group and for trials."""
        prior, values, shares = self.log_weights[:, None], np.zeros(len(self.rows)), []
        weighted = self.log_ratios if self.weight is None else self.log_ratios * self.weight
        for coefficient, groups in self.terms:
            log_means, each = normalize(groups.sum(weighted) + prior, 0)
            values[groups.examples] += coefficient * log_means
            shares.append(each)
        if not self.singles:
            return values, shares, np.zeros(weighted.shape)
        log_means, alone = normalize(self.log_ratios + prior, 0)
        values += self.singles * (log_means if self.weight is None else log_means * self.weight)
        return values, shares, alone

    def slopes(self) -> Slopes:
        values, shares, signed = self.tilted()
        first = self._g + self._excess
        first *= self._kappa  # r′
        weighted = first if self.weight is None else first * self.weight
        signed *= self.singles
        others, in_loadings = np.zeros(len(self.rows)), np.zeros(self.loadings.shape)
        for (coefficient, groups), of_groups in zip(self.terms, shares, strict=True):
            share = groups.spread(coefficient * of_groups)
            signed += share
            share *= first
            others += np.einsum("kr,kr->r", share, first)
            for line, total in zip(self.loadings, in_loadings, strict=True):
                total += np.einsum("kr,kr->r", share, groups.spread(groups.sum(weighted * line)))
        in_loadings -= others * self.loadings
        # The signed weights sum to zero, so the constant κτ in r″ drops out.
        in_variance = -(self._kappa**2) * np.einsum("kr,kr->r", signed, self._h)
        weight, in_width = 1.0 if self.weight is None else self.weight, None
        if self._in_width:
            in_width = weight * np.einsum("kr,kr->r", signed, self._in_width[0])
        signed *= first
        in_variance += np.einsum("kr,kr->r", signed, first)
        in_mean, in_variance, in_loadings = (
            weight * x for x in (signed.sum(0), in_variance / 2, in_loadings)
        )
        alpha, gamma = (
            np.einsum("dqr,dr->qr", self._standard, x) for x in (in_loadings, self.loadings)
        )
        return Slopes(self.rows, values, in_mean, in_variance, in_loadings, in_width, alpha, gamma)
