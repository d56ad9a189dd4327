"""One pass over the clusters, with one level of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from probitmarg.engines.quadrature.adaptation import Adaptation
from probitmarg.engines.quadrature.blocks import Block, Task, plan
from probitmarg.engines.quadrature.copies import Copies
from probitmarg.engines.quadrature.integrand import Derivatives, Integrand
from probitmarg.engines.quadrature.pruning import pruned_rule
from probitmarg.engines.rows import RowModel, Rowset
from probitmarg.model.sigma import Sigma
from probitmarg.numerics.arrays import Array, chunks
from probitmarg.numerics.hermite import Rule, rule
from probitmarg.numerics.runtime import map_in_order

_MANY_NODES, _MANY_PAIRS = 2_500, 60_000  # for one cluster; from here on, pruning saves time


@dataclass(frozen=True)
class Pass:
    """What a pass gives for each of the G outermost clusters, and the Hessian of their sum."""

    log_likelihoods: Array  # (G,)
    scores: Array  # (P, G)
    hessian: Array  # (P, P)
    mean_effects: Array  # (q, innermost clusters)

    @classmethod
    def empty(cls, n_params: int, n_outer: int, dimension: int, n_inner: int) -> Pass:
        scores, hessian = np.zeros((n_params, n_outer)), np.zeros((n_params, n_params))
        return cls(np.zeros(n_outer), scores, hessian, np.zeros((dimension, n_inner)))

    def taken(self, clusters: Array) -> Pass:
        scores, means = self.scores.take(clusters, 1), self.mean_effects.take(clusters, 1)
        return Pass(self.log_likelihoods[clusters], scores, self.hessian, means)


@dataclass(frozen=True)
class ClusterPosterior:
    """Posterior nodes and weights for some of the innermost clusters."""

    clusters: Array  # (C,)
    effects: Array  # (q, K, C), standard normal a priori
    weights: Array  # (K, C)


@dataclass(frozen=True)
class Likelihood:
    """The packed rows of a model with one grouping.

    Its methods move the nodes in the `adaptations` that they are given, one for each grouping.
    """

    model: RowModel
    sigma: Sigma
    blocks: list[Block]
    copies: Copies | None

    def initial_adaptations(self, level: int) -> list[Adaptation]:
        return [Adaptation.initial(self.sigma.dimension, self.counted(), level)]

    def counted(self, counts: Array | None = None) -> Array:
        """How often each packed cluster counts, if the innermost ones count so often, or once."""
        if self.copies is not None:
            return np.bincount(self.copies.kinds, counts).astype(float)
        return np.ones(sum(len(x.clusters) for x in self.blocks)) if counts is None else counts

    def rowsets(self, counts: Array | None) -> list[Rowset]:
        """As independent rows, of clusters that count this often."""
        if counts is None and self.copies is None:
            return [block.rows for block in self.blocks]
        times = self.counted(counts)
        return [block.rows.times(times[block.clusters]) for block in self.blocks]

    def spread(self, packed: Array) -> Iterator[tuple[Array, Array]]:
        """The clusters behind packed ones, a few at a time: places among those, and numbers."""
        if self.copies is None:
            yield np.arange(len(packed)), packed
        else:
            places, clusters = self.copies.members.of(packed)
            yield from (
                (places[x], clusters[x]) for x in chunks(len(places), max(len(packed), 512))
            )

    def refine(self, adaptations: list[Adaptation], tolerances: list[float]) -> bool:
        """Give more nodes to the clusters that need them. False if none can have more."""
        return bool(adaptations[0].refine(tolerances[0]).any())

    def steepness(self, theta: Array) -> Array:
        """For each grouping, what the order of its rules must grow in proportion to."""
        return np.array([self.model.link.latent_variance + theta @ theta])

    def integrand(self, block: Block, params: Array) -> Integrand:
        return Integrand(self.model, self.sigma, block, params)

    def integrate(self, params: Array, adaptations: list[Adaptation], counts: Array) -> Pass:
        (adaptation,), dimension, counts = adaptations, self.sigma.dimension, self.counted(counts)
        result = Pass.empty(len(params), len(counts), dimension, len(counts))

        self.model.table(params)  # made once, before the threads want it

        def work(task: Task) -> Array:
            block = task.block()
            integrand, clusters = self.integrand(block, params), block.clusters
            placement = adaptation.place(clusters, integrand.log_density)
            found = integrand.derivatives(
                _nodes(task, integrand, placement), placement, counts[clusters]
            )
            adaptation.learn(clusters, task.level, *own_moments(found, given=0))
            result.log_likelihoods[clusters] = found.log_likelihood[0]
            result.scores[:, clusters] = found.scores[:, 0]
            result.mean_effects[:, clusters] = found.mean_effects
            return found.hessian

        for hessian in map_in_order(work, self._tasks(adaptation, counts > 0)):
            result.hessian[:] += hessian
        return result if self.copies is None else result.taken(self.copies.kinds)

    def posteriors(
        self, params: Array, adaptations: list[Adaptation]
    ) -> Iterator[ClusterPosterior]:
        (adaptation,) = adaptations
        for task in self._tasks(adaptation, np.ones(len(adaptation.level), bool)):
            block = task.block()
            integrand = self.integrand(block, params)
            placement = adaptation.place(block.clusters, integrand.log_density)
            posterior = integrand.posterior(_nodes(task, integrand, placement), placement)
            for places, clusters in self.spread(block.clusters):
                effects = posterior.effects.take(places, -1)
                yield ClusterPosterior(clusters, effects, posterior.weights[0].take(places, -1))

    def _tasks(self, adaptation: Adaptation, active: Array) -> list[Task]:
        dimension = self.sigma.dimension
        tasks = plan(self.blocks, adaptation.level, active, lambda at: rule(at, dimension).size)
        return [
            replace(task, positions=positions)
            for task in tasks
            for positions in (
                task.positions[:, None] if _is_pruned(task, dimension) else [task.positions]
            )
        ]


def _is_pruned(task: Task, dimension: int) -> bool:
    """Each of its clusters then has a task and a rule of its own."""
    size = rule(task.level, dimension).size
    return dimension > 1 and size >= _MANY_NODES and size * (task.source.width + 4) >= _MANY_PAIRS


def _nodes(task: Task, integrand: Integrand, placement: Array) -> Rule:
    if _is_pruned(task, len(placement)):
        return pruned_rule(task.level, integrand, placement)
    return rule(task.level, len(placement))


def own_moments(result: Derivatives, given: int) -> tuple[Array, Array]:
    """The moments and Stein residuals of the effects that a block was integrated over."""
    own = [0, *range(1 + given, len(result.moments))]
    identity = np.eye(len(own) - 1, len(own), 1)[..., None]
    return result.moments[own][:, own], result.stein[given:, own] + identity
