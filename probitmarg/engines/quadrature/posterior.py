"""Means over each cluster's posterior, on its own nodes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probitmarg.data.groupings import Grouping
from probitmarg.data.rows import Rows
from probitmarg.engines.quadrature.adaptation import Adaptation
from probitmarg.engines.quadrature.blocks import BLOCK_PAIRS, plan
from probitmarg.engines.quadrature.likelihood import ClusterPosterior, Likelihood, Pass
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import ZERO, Array, Members, chunks, sum_by
from probitmarg.numerics.hermite import TOP_LEVEL, Rule, rule

# Levels finer than the likelihood needs: these integrands are sharper than it is.
_FINER_FOR_MOMENTS, _FINER_FOR_PROBABILITIES = 1, 3
_PRIOR_LEVEL = {1: 12, 2: 8, 3: 4}  # 58, 22 and 11 nodes per effect, for a diagnostic's error


@dataclass(frozen=True)
class QuadraturePosterior:
    """See `engines.base.Posterior`."""

    problem: Problem
    likelihood: Likelihood
    params: Array
    adaptations: list[Adaptation]
    last: Pass

    @cached_property
    def means(self) -> list[Array]:
        return self._by_own_cluster(self.last.mean_effects)

    def expectations(self, function: Callable[[Array], Array], standard: bool) -> list[Array]:
        parts = []
        for part in self._parts(_FINER_FOR_MOMENTS):
            effects = part.effects if standard else np.tensordot(self._factor, part.effects, 1)
            parts.append((part.clusters, (function(effects) * part.weights).sum(-2)))
        clusters, values = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
        result = np.empty_like(values)
        result[..., clusters] = values
        return self._by_own_cluster(result.swapaxes(0, 1))

    def _by_own_cluster(self, values: Array) -> list[Array]:
        """From each effect's values (q, ..., innermost clusters), in which outer ones repeat."""
        random = self.problem.random
        inner = (random.innermost.codes[x.examples] for x in random.grouping_of_each_effect)
        return [each[..., clusters] for each, clusters in zip(values, inner, strict=True)]

    def probabilities(self, eta: Array, rows: Rows, clusters: Mapping[Grouping, Array]) -> Array:
        random, result, factor = self.problem.random, np.empty(len(eta)), self._factor
        members = Members(clusters[random.innermost], random.innermost.size)
        for part in self._parts(_FINER_FOR_PROBABILITIES):
            places, own = members.of(part.clusters)
            for some in chunks(len(own), BLOCK_PAIRS // len(part.weights)):
                loadings = random.loadings(factor, rows, own[some])
                shifts = np.einsum("qr,qkr->kr", loadings, part.effects.take(places[some], -1))
                at_nodes = self.problem.link.cdf(eta[own[some]] + shifts)
                weights = part.weights.take(places[some], -1)
                result[own[some]] = np.einsum("kr,kr->r", at_nodes, weights)
        return result

    def likelihood_ratios(self, points: Array) -> Iterator[Array]:
        nodes, size = Rule(points[None], 0 * points), len(self.adaptations[0].level)
        levels, active = np.zeros(size, int), np.ones(size, bool)
        for task in plan(self.likelihood.blocks, levels, active, lambda _: len(points)):
            block = task.block()
            unmoved = np.repeat([[[0.0], [1.0]]], len(block.clusters), axis=2)
            values = self.likelihood.integrand(block, self.params).values(nodes, unmoved)
            for places, clusters in self.likelihood.spread(block.clusters):
                yield np.exp(values.take(places, 1) - self.last.log_likelihoods[clusters])

    def variance_of_totals(self) -> Array:
        """The variance of the conditional mean, plus the mean of the conditional variance."""
        problem, random = self.problem, self.problem.random
        level, inner = _PRIOR_LEVEL[random.sigma.dimension], random.innermost.codes
        eta = problem.sample.predictor(self.params[problem.layout.coefficients] @ problem.transform)
        loadings, trials = random.loadings(self._factor, problem.rows), problem.outcome.trials

        def moments(eta: Array, loadings: Array) -> tuple[Array, Array]:
            """The mean and variance of each innermost cluster's events."""
            nodes, mean, square = rule(level, len(loadings)), ZERO, ZERO
            for z, weight in zip(nodes.nodes.T, nodes.normal_weights, strict=True):
                p = problem.link.cdf(eta + z @ loadings)
                total, scatter = (np.bincount(inner, trials * each) for each in (p, p * (1 - p)))
                mean, square = mean + weight * total, square + weight * (total**2 + scatter)
            return mean, square - mean**2

        if len(random.groupings) == 1:
            return moments(eta, loadings)[1].clip(0)
        given = np.array(
            [moments(eta + z * loadings[0], loadings[1:]) for z in rule(level).nodes[0]]
        )
        parent = random.innermost.within(random.outermost)
        mean, variance = sum_by(parent, given.swapaxes(0, 1), random.outermost.size)
        weights = rule(level).normal_weights
        return (weights @ (variance + mean**2) - (weights @ mean) ** 2).clip(0)

    @property
    def _factor(self) -> Array:
        return self.problem.random.sigma.user_factor(self.params[self.problem.layout.variances])

    def _parts(self, finer: int) -> Iterator[ClusterPosterior]:
        adaptations = [each.copy() for each in self.adaptations]
        for each in adaptations:
            each.level = np.minimum(each.level + finer, TOP_LEVEL[len(each.mode)])
        return self.likelihood.posteriors(self.params, adaptations)
