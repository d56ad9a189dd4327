"""The likelihood with intercepts for outer clusters and for the inner clusters within them.

Given the outer effect, inner clusters are independent, so each is integrated once per outer node.
One sweep finds the outer nodes' posterior weights; a second takes derivatives with those weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from probitmarg.engines.quadrature.adaptation import Adaptation, log_determinant
from probitmarg.engines.quadrature.blocks import Block, Task, plan
from probitmarg.engines.quadrature.integrand import Derivatives, Integrand
from probitmarg.engines.quadrature.likelihood import ClusterPosterior, Likelihood, Pass, own_moments
from probitmarg.numerics.arrays import Array, chunks, normalize, sum_by
from probitmarg.numerics.hermite import Rule, rule
from probitmarg.numerics.runtime import map_in_order
from probitmarg.numerics.stacks import times

_MAX_OUTER_SCORES = 4_000_000  # (parameter, cluster, node) values held at once: 32 MB
_SHOWN_OUTSIDE = 10  # times an inner error; this affects only the time
_FEW_CLUSTERS = 100  # inner clusters that are not worth a sweep with their own outer rule


@dataclass(frozen=True)
class _Sweep:
    """Outer clusters that share a rule, with their inner tasks and their posterior weights."""

    clusters: Array
    level: int
    position: Array  # of each outer cluster among `clusters`
    tasks: list[Task]
    weights: Array  # (clusters, J)
    log_likelihood: Array


@dataclass(frozen=True)
class NestedLikelihood(Likelihood):
    """The packed rows of a model with two groupings. Its blocks hold the inner clusters."""

    outer: Array  # the outer cluster of each inner one

    def initial_adaptations(self, level: int) -> list[Adaptation]:
        sizes = (self.outer.max() + 1, len(self.outer))
        return [Adaptation.initial(1, np.ones(size), level) for size in sizes]

    def refine(self, adaptations: list[Adaptation], tolerances: list[float]) -> bool:
        """An inner rule's error shows in the outer one's check too, where no node can cure it."""
        outer, inner = adaptations
        raised = inner.refine(tolerances[1])
        borrowed = _SHOWN_OUTSIDE * np.bincount(self.outer, inner.error * raised)
        wanted = np.where(outer.error > borrowed, tolerances[0], np.inf)
        return bool(outer.refine(wanted).any() or raised.any())

    def steepness(self, theta: Array) -> Array:
        """The inner effects smooth the outer one's integrand."""
        inner = self.model.link.latent_variance + theta[1] ** 2
        return np.array([1 + theta[0] ** 2 / inner, inner])

    def integrate(self, params: Array, adaptations: list[Adaptation], counts: Array) -> Pass:
        outer, inner = adaptations
        return _NestedPass(self, params, outer, inner, counts).run()

    def posteriors(
        self, params: Array, adaptations: list[Adaptation]
    ) -> Iterator[ClusterPosterior]:
        outer, inner = adaptations
        return _NestedPass(self, params, outer, inner, np.ones(len(outer.level))).posteriors()


@dataclass(frozen=True)
class _NestedPass:
    """One pass at given parameters, over G outer clusters and I inner ones."""

    likelihood: NestedLikelihood
    params: Array
    outer: Adaptation
    inner: Adaptation
    counts: Array  # (G,)

    @property
    def parent(self) -> Array:
        return self.likelihood.outer

    def run(self) -> Pass:
        result = Pass.empty(len(self.params), len(self.counts), 2, len(self.parent))
        outer_placement, placement = self._place()
        for sweep in self._sweeps(outer_placement, placement):
            self._differentiate(sweep, outer_placement[..., sweep.clusters], placement, result)
        return result

    def posteriors(self) -> Iterator[ClusterPosterior]:
        outer_placement, placement = self._place()
        for sweep in self._sweeps(outer_placement, placement):
            for task in sweep.tasks:
                block, nodes = task.block(), _pair_rule(sweep.level, task.level)
                posterior = self._integrand(block).posterior(
                    nodes, placement[..., block.clusters], sweep.weights.shape[1]
                )
                outer = sweep.weights[sweep.position[self.parent[block.clusters]]]
                weights = (posterior.weights * outer.T[:, None]).reshape(-1, len(outer))
                yield ClusterPosterior(block.clusters, posterior.effects, weights)

    def _integrand(self, block: Block) -> Integrand:
        return self.likelihood.integrand(block, self.params)

    def _inner_tasks(self, outer_active: Array, n_outer_nodes: int) -> list[Task]:
        blocks, active = self.likelihood.blocks, outer_active[self.parent]
        return list(
            plan(blocks, self.inner.level, active, lambda at: n_outer_nodes * rule(at).size)
        )

    def _place(self) -> tuple[Array, Array]:
        """Placements of the outer rules (1, 2, G), and of each inner cluster's pair (2, 3, I).

        With outer and inner effects u and w, η has a u + b w. A pair's placement maps (1, z, z′) to

            u = centre + scale z,
            w = inner centre + follow (u − û) + inner scale z′.

        The outer rule is centred on the posterior of u with every w integrated out. The joint mode
        would be many standard deviations off in a large outer cluster. The inner rule is placed
        for u at its mode û, and then follows u: the data fix a u + b w to the share 1 − Var(w | u)
        that they know of w, so w's mode moves by follow = −share a/b per unit of u.
        """
        a, b = self.params[-2:]
        tasks = self._inner_tasks(self.counts > 0, 1)
        pairs, share = np.zeros((2, 3, len(self.parent))), np.zeros(len(self.parent))
        pairs[1, 2] = 1
        terms = np.zeros((3, len(self.parent)))  # log-likelihoods, and two derivatives in a u

        def integrate_inner(effect: Array, task: Task) -> None:
            block = task.block()
            integrand, clusters = self._integrand(block), block.clusters
            given = effect[:, self.parent[clusters]]
            own = self.inner.place(clusters, partial(integrand.log_density, given=given))
            pairs[0, 0, clusters] = given[0]
            pairs[1, 0, clusters], pairs[1, 2, clusters] = own[0]
            share[clusters] = 1 - np.minimum(own[0, 1], 1) ** 2
            nodes = _pair_rule(None, task.level)
            terms[:, clusters] = integrand.shift_derivatives(nodes, pairs[..., clusters])

        def outer_log_density(effect: Array) -> tuple[Array, Array, Array]:
            list(map_in_order(partial(integrate_inner, effect), tasks))
            value, slope, curvature = sum_by(self.parent, terms, len(self.counts))
            information = 1 + np.maximum(-(a**2) * curvature, 0)
            return value - effect[0] ** 2 / 2, a * slope - effect, information[None, None]

        outer_placement = self.outer.place(np.arange(len(self.counts)), outer_log_density)
        centre, scale = outer_placement[0][:, self.parent]
        follow = -share * a * b / (b**2 + 1e-12)
        pairs[1, 0] += follow * (centre - pairs[0, 0])
        pairs[1, 1] = follow * scale
        pairs[0, :2] = centre, scale
        return outer_placement, pairs

    def _outer_groups(self) -> Iterator[tuple[Array, int]]:
        """Outer clusters that will share a rule, and its level."""
        levels = np.where(self.counts > 0, self.outer.level, -1)
        n_inner = np.bincount(self.parent)
        remaining = sorted(set(levels[levels >= 0]))
        while remaining:
            top = lowest = remaining.pop()
            while remaining and n_inner[levels == remaining[-1]].sum() < _FEW_CLUSTERS:
                lowest = remaining.pop()
            members = np.flatnonzero((levels >= lowest) & (levels <= top))
            most = _MAX_OUTER_SCORES // (len(self.params) * rule(top).size)
            for part in chunks(len(members), most):
                yield members[part], int(top)

    def _sweeps(self, outer_placement: Array, placement: Array) -> Iterator[_Sweep]:
        """The first sweep: each outer node's posterior weight, from the inner integrals there."""

        def work(level: int, task: Task) -> tuple[Array, Array]:
            block = task.block()
            posterior = self._integrand(block).posterior(
                _pair_rule(level, task.level), placement[..., block.clusters], rule(level).size
            )
            return block.clusters, posterior.log_likelihood.T

        for clusters, level in self._outer_groups():
            nodes, own = rule(level), outer_placement[..., clusters]
            position = np.full(len(self.counts), -1)
            position[clusters] = np.arange(len(clusters))
            tasks = self._inner_tasks(position >= 0, nodes.size)
            log_terms = nodes.log_weights - (own[0].T @ nodes.basis) ** 2 / 2
            for inner, values in map_in_order(partial(work, level), tasks):
                np.add.at(log_terms, position[self.parent[inner]], values)
            log_sum, weights = normalize(log_terms, axis=1)
            yield _Sweep(clusters, level, position, tasks, weights, log_sum + log_determinant(own))

    def _differentiate(self, sweep: _Sweep, own: Array, placement: Array, result: Pass) -> None:
        """Second sweep. The Hessian is the inner ones' mean plus the scores' covariance over u."""
        counts, nodes, n_params = self.counts[sweep.clusters], rule(sweep.level), len(self.params)

        def work(task: Task) -> tuple[Array, Derivatives]:
            block = task.block()
            parents = sweep.position[self.parent[block.clusters]]
            found = self._integrand(block).derivatives(
                _pair_rule(sweep.level, task.level),
                placement[..., block.clusters],
                counts[parents],
                sweep.weights[parents].T,
            )
            self.inner.learn(block.clusters, task.level, *own_moments(found, given=1))
            result.mean_effects[:, block.clusters] = found.mean_effects
            return parents, found

        scores = np.zeros((len(counts), n_params, nodes.size))
        stein = np.zeros((len(counts), 2))
        for parents, found in map_in_order(work, sweep.tasks):
            result.hessian[:] += found.hessian
            np.add.at(scores, parents, found.scores.transpose(2, 0, 1))
            np.add.at(stein, parents, found.stein[0, :2].T)

        moments = (nodes.products @ sweep.weights.T).reshape(2, 2, -1)
        residual = stein.T[None] - own[:, 1:] * times(own, moments) + np.eye(1, 2, 1)[..., None]
        self.outer.learn(sweep.clusters, sweep.level, moments, residual)
        means = np.einsum("gpj,gj->pg", scores, sweep.weights)
        result.scores[:, sweep.clusters] = means
        result.log_likelihoods[sweep.clusters] = sweep.log_likelihood
        spread = (scores.swapaxes(0, 1) - means[..., None]) * np.sqrt(
            counts[:, None] * sweep.weights
        )
        spread = spread.reshape(n_params, -1)
        result.hessian[:] += spread @ spread.T


@cache
def _pair_rule(outer_level: int | None, inner_level: int) -> Rule:
    """Outer nodes (or one, at the centre) times inner nodes, with the inner weights alone."""
    nodes = np.zeros((1, 1)) if outer_level is None else rule(outer_level).nodes
    return Rule(nodes, np.zeros(nodes.shape[1])).times(rule(inner_level))
