"""One block's likelihood at its nodes, with the scores and the exact Hessian.

Shapes: C clusters of m rows, K nodes, q random effects, P parameters. In a nested model the first
random effect is the outer cluster's. The block is then integrated over the second alone, once for
each of J outer nodes; otherwise J = 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from probitmarg.engines.quadrature.adaptation import log_determinant
from probitmarg.engines.quadrature.blocks import BLOCK_PAIRS, Block
from probitmarg.engines.rows import TICKS, OrdinalLikelihood, RowModel
from probitmarg.model.sigma import Sigma
from probitmarg.numerics.arrays import Array, chunks, cross, normalize
from probitmarg.numerics.hermite import Rule
from probitmarg.numerics.stacks import times

# For some rows at every node: half the curvature in η, and with thresholds ℓ_tw and ℓ_ww.
Bends = list[tuple[slice, Array, list[Array]]]


@dataclass(frozen=True)
class NodeWeights:
    """The nodes of some clusters, and their posterior weights given each outer node."""

    effects: Array  # (q, K, C), standard normal a priori
    weights: Array  # (J, K / J, C)
    log_likelihood: Array  # (J, C)


@dataclass(frozen=True)
class Derivatives:
    """What one block adds to the likelihood's derivatives, and what its adaptation learns."""

    log_likelihood: Array  # (J, C)
    scores: Array  # (P, J, C)
    hessian: Array  # (P, P)
    moments: Array  # (1 + q, 1 + q, C): E[(1, z)(1, z)′]
    mean_effects: Array  # (q, C)
    stein: Array  # (q, 1 + q, C): E[∂ log density/∂z (1, z)′]


class Integrand:
    """The conditional likelihood of one block, at given parameters."""

    def __init__(self, model: RowModel, sigma: Sigma, block: Block, params: Array) -> None:
        self.model, self.sigma, self.rows, layout = model, sigma, block.rows, model.layout
        self.table = table = model.table(params, block.rows.is_heavy)
        self.variances = layout.variances
        # The design's columns for the diagonal of L are the random effects' own.
        self.random = layout.positions(layout.variances)[sigma.diagonal]
        self.factor = TICKS * sigma.factor(params[layout.variances])
        self.origins = table.origins(block.rows.outcome)
        self.ticks = TICKS * block.rows.predictor(params[layout.coefficients])
        self.loadings = np.einsum("ab,amc->bmc", self.factor, block.rows.design[self.random])

    def log_density(self, effects: Array, given: Array | None = None) -> tuple[Array, Array, Array]:
        """The log posterior of the effects after those `given`, with gradient and information."""
        every = effects if given is None else np.vstack([given, effects])
        ticks = self.ticks + np.einsum("qmc,qc->mc", self.loadings, every)
        value, slope, bend = self._weighted(self.table.derivatives(ticks, self.origins))
        loadings = self.loadings[-len(effects) :]
        return (
            value.sum(0) - (effects**2).sum(0) / 2,
            np.einsum("qmc,mc->qc", loadings, slope) - effects,
            np.eye(len(effects))[..., None]
            - 2 * np.einsum("amc,bmc->abc", loadings * bend, loadings),
        )

    def values(self, rule: Rule, placement: Array) -> Array:
        """The conditional log-likelihood at each node: shape (K, C)."""
        total = np.zeros((rule.size, placement.shape[-1]))
        for part, ticks in self._node_ticks(rule, placement):
            (value,) = self._weighted((self.table.value(ticks, self.origins[part]),), part)
            total += value.sum(1)
        return total

    def posterior(self, rule: Rule, placement: Array, n_outer: int = 0) -> NodeWeights:
        return self._posterior(self.values(rule, placement), rule, placement, n_outer)

    def shift_derivatives(self, rule: Rule, placement: Array) -> Array:
        """Each cluster's log-likelihood, and its two derivatives in a shift of η: shape (3, C)."""
        sums = np.zeros((3, rule.size, placement.shape[-1]))
        for part, ticks in self._node_ticks(rule, placement):
            terms = self._weighted(self.table.derivatives(ticks, self.origins[part]), part)
            sums += [term.sum(1) for term in terms]
        posterior = self._posterior(sums[0], rule, placement, 1)
        weights, slope, bend = posterior.weights[0], sums[1] * TICKS, sums[2] * 2 * TICKS**2
        mean = (weights * slope).sum(0)
        curvature = (weights * (bend + (slope - mean) ** 2)).sum(0)
        return np.array([posterior.log_likelihood[0], mean, curvature])

    def derivatives(
        self, rule: Rule, placement: Array, counts: Array, outer: Array | None = None
    ) -> Derivatives:
        """Integrate the block. `counts` repeats clusters; `outer` (J, C) weighs the outer nodes.

        With ℓ(u) the conditional log-likelihood, and E the mean over the posterior of u,

            score = E[∂ℓ],  Hessian = E[∂²ℓ] + E[∂ℓ ∂ℓ′] − score score′  (Louis's identity).

        A parameter's ∂ℓ is the rows' slopes summed against its column of the design. For entry
        (a, b) of L that column is z_a, and the sum is multiplied by u_b. A threshold also moves
        the widths of the categories beside it.
        """
        values, scores, bends = self._node_scores(rule, placement)  # (K, C), (P, K, C)
        posterior = self._posterior(values, rule, placement, 0 if outer is None else len(outer))
        shares = counts * (np.ones((1, 1)) if outer is None else outer)  # (J, C)
        weights = (posterior.weights * shares[:, None]).reshape(rule.size, -1)  # (K, C)

        moments = np.dot(rule.products, weights) / counts
        moments = moments.reshape(len(rule.basis), -1, len(counts))  # E[(1, z)(1, z)′]
        effect_moments = times(placement, moments)  # E[u (1, z)′]
        pulls = rule.basis @ (scores[self.random] * weights)
        stein = self._stein(pulls, counts, effect_moments, placement, int(outer is not None))

        scores[self.variances] *= posterior.effects[self.sigma.entries[1]]
        by_outer_node = scores.reshape(-1, *posterior.weights.shape)  # (P, J, K / J, C)
        means = np.einsum("pjkc,jkc->pjc", by_outer_node, posterior.weights)
        hessian = self._mean_curvature(bends, weights, posterior.effects)
        hessian += cross(scores * weights, scores) - cross(means * shares, means)
        return Derivatives(
            posterior.log_likelihood,
            TICKS * means,
            hessian * TICKS**2,
            moments,
            effect_moments[:, 0],
            stein,
        )

    def _stein(
        self, pulls: Array, counts: Array, effect_moments: Array, placement: Array, given: int
    ) -> Array:
        """E[∂ log density/∂z (1, z)′], which an exact integral makes (0, −I).

        `pulls` (q, 1 + q, C) is E[(Σ slope × z_a)(1, z)′] times the counts. L′ turns that into the
        gradient of ℓ in u, the prior adds −u, and the placement turns a gradient in u into one
        in z. The first `given` effects have their prior in the outer cluster.
        """
        in_effects = np.einsum("ab,adc->bdc", self.factor, pulls) / counts
        in_effects[given:] -= effect_moments[given:]
        return times(placement[:, 1:].swapaxes(0, 1), in_effects)

    def _node_scores(self, rule: Rule, placement: Array) -> tuple[Array, Array, Bends]:
        """Values (K, C), slopes summed against the design (P, K, C), and the second derivatives."""
        pieces, bends, table = [], [], self.table
        function = table.with_widths if isinstance(table, OrdinalLikelihood) else table.derivatives
        for part, ticks in self._node_ticks(rule, placement):
            value, slope, bend, *in_width = self._weighted(
                function(ticks, self.origins[part]), part
            )
            scores = times(self.rows.design[:, part], slope.swapaxes(0, 1))
            if in_width:
                widths = self.model.width_design(self.rows.outcome[part])
                scores[self.model.layout.thresholds] += times(widths, in_width[0].swapaxes(0, 1))
            pieces.append((value.sum(1), scores))
            bends.append((part, bend, in_width[1:]))
        values, scores = (sum(piece[1:], piece[0]) for piece in zip(*pieces, strict=True))
        return values, scores, bends

    def _mean_curvature(self, bends: Bends, weights: Array, effects: Array) -> Array:
        """The posterior mean of the conditional Hessian, in ticks.

        A parameter's derivative of η is its design column times 1 (fixed effects) or times one
        random effect. Parameters that share that multiplier are adjacent.
        """
        edges = [0, *self.random, len(self.rows.design)]
        pairs = list(combinations_with_replacement(range(len(effects) + 1), 2))
        products = np.empty((len(pairs), *weights.shape))
        np.multiply(weights, 2, out=products[0])
        for index, (a, b) in enumerate(pairs[1:], 1):
            np.multiply(products[a], effects[b - 1], out=products[index])
        hessian = np.zeros((edges[-1], edges[-1]))
        for part, bend, _ in bends:
            design = self.rows.design[:, part]
            for (a, b), mean in zip(pairs, times(products, bend), strict=True):
                first, second = slice(*edges[a : a + 2]), slice(*edges[b : b + 2])
                hessian[first, second] += cross(design[first], design[second] * mean)
                if a != b:
                    hessian[second, first] = hessian[first, second].T
        cuts = self.model.layout.thresholds
        for part, _, (across, twice) in bends if self.model.layout.n_thresholds else ():
            design = self.rows.design[:, part]
            widths = self.model.width_design(self.rows.outcome[part])
            # The first products are twice the weights, times 1 and then each effect.
            means = times(products[: len(effects) + 1], across) / 2
            mixed = np.hstack(
                [cross(widths * x, design[slice(*edges[a : a + 2])]) for a, x in enumerate(means)]
            )
            hessian[cuts] += mixed
            hessian[:, cuts] += mixed.T
            hessian[cuts, cuts] += cross(widths * np.einsum("kc,kmc->mc", weights, twice), widths)
        return hessian

    def _posterior(self, values: Array, rule: Rule, placement: Array, n_outer: int) -> NodeWeights:
        given = int(n_outer > 0)
        effects = rule.basis.T @ placement
        own = placement[given:]
        squares = np.einsum("abc,adc->bdc", own, own).reshape(len(rule.products), -1)
        values -= np.dot(rule.products.T, squares / 2)
        values += rule.log_weights[:, None]
        log_sum, weights = normalize(values.reshape(max(n_outer, 1), -1, values.shape[1]), axis=1)
        return NodeWeights(effects, weights, log_sum + log_determinant(own[:, given:]))

    def _node_ticks(self, rule: Rule, placement: Array) -> Iterator[tuple[slice, Array]]:
        """η at every node, of shape (K, m, C), for as many rows at a time as fit in cache."""
        width, n_clusters = self.ticks.shape
        for part in chunks(width, max(2 * BLOCK_PAIRS // (rule.size * n_clusters), 8)):
            affine = np.einsum("qmc,qdc->dmc", self.loadings[:, part], placement)
            affine[0] += self.ticks[part]
            ticks = rule.basis.T @ affine.reshape(len(affine), -1)
            yield part, ticks.reshape(rule.size, -1, n_clusters)

    def _weighted(self, terms: tuple[Array, ...], part: slice = slice(None)) -> tuple[Array, ...]:
        if self.rows.weight is not None:
            for term in terms:
                term *= self.rows.weight[part]
        return terms
