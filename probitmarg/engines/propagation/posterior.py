"""The effects' posterior: corrected means and covariances, and each cluster's own shape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from probitmarg.data.groupings import Grouping
from probitmarg.data.rows import Rows
from probitmarg.engines.propagation.correction import Integrals, tasks
from probitmarg.engines.propagation.graph import Level
from probitmarg.engines.propagation.likelihood import Likelihood, Terms
from probitmarg.engines.propagation.partitions import partition_of
from probitmarg.engines.propagation.rules import choose, finer
from probitmarg.engines.propagation.sites import Sweep
from probitmarg.engines.propagation.smoothed import smoothed
from probitmarg.engines.rows import EVENT
from probitmarg.errors import ProbitmargError
from probitmarg.model.simulation import draw_predictor
from probitmarg.numerics.arrays import ONE, Array, chunks, stack
from probitmarg.numerics.spheres import spherical_rule

_INNER_LEVEL = 3  # 12 nodes, for the part of an effect that is normal
_DRAWN_ROWS, _FEWEST_DRAWS, _MOST_DRAWS = 20_000_000, 200, 4000  # an error is then right to 1–5%

Smoothing = Callable[[Array, Array], Array]  # normals' means (K, R) and variances (R,) to (k, K, R)


@dataclass(frozen=True)
class _Shape:
    """The posterior of what each cluster of one level shares, on a rule's nodes."""

    nodes: Array  # (K, d)
    standard: Array  # (d, Q, clusters): the nodes are values of this times u
    weights: Array  # (K, clusters)


class PropagationPosterior:
    """See `engines.base.Posterior`."""

    def __init__(self, likelihood: Likelihood, params: Array, sweep: Sweep, terms: Terms) -> None:
        self._problem, self._graph, self._sweep = likelihood.problem, likelihood.graph, sweep
        found, self._params = sweep.approximation, params
        self._factor = found.setting.factor
        self._lower = likelihood.sigma.factor(params[likelihood.layout.variances])
        self._effects = found.effects + terms.moved
        moved = terms.moved[self._graph.slots(self._graph.levels)]
        # The cells' covariances (2, Q, Q, cells): of the normal approximation, and corrected.
        corrected = found.normal.cells + terms.cell_change - moved[:, None] * moved
        self._covariances = np.array([found.normal.cells, corrected])
        # From this engine's u to that of L.
        self._standard = np.linalg.pinv(self._lower, 1e-3) @ self._factor[self._graph.line]

    @cached_property
    def means(self) -> list[Array]:
        pairs = zip(self._standard, self._levels, strict=True)
        return [row[level.lines] @ level.of(self._effects) for row, level in pairs]

    def expectations(self, function: Callable[[Array], Array], standard: bool) -> list[Array]:
        nodes, log_weights = spherical_rule(_INNER_LEVEL, 1)

        def smoothing(mean: Array, variance: Array) -> Array:
            values = function(mean + nodes[..., None] * np.sqrt(variance))
            return np.einsum("j,fjkr->fkr", np.exp(log_weights), values)

        user = self._problem.random.sigma.whitening @ self._factor[self._graph.line]
        results = []
        for row, level in zip(self._standard if standard else user, self._levels, strict=True):
            parts = []
            for part in chunks(level.size, 256):
                cells = level.example[part]
                loadings = np.repeat(row[:, None], len(cells), 1)
                clusters = [each.cluster[cells] for each in self._graph.levels]
                covariances = self._covariances.take(cells, -1)
                parts.append(self._mean(smoothing, loadings, clusters, covariances, [level]))
            results.append(np.hstack(parts))
        return results

    def probabilities(self, eta: Array, rows: Rows, clusters: Mapping[Grouping, Array]) -> Array:
        graph, random, result = self._graph, self._problem.random, np.empty(len(eta))
        columns = random.sigma.whitening.T[graph.effect] @ stack(random.design(rows), rows.size)
        codes = [clusters[level.grouping] for level in graph.levels]
        of_events, sources = smoothed(self._problem.link.name), list(self._sources(codes))
        for part in chunks(len(eta), 2048):

            def smoothing(mean: Array, variance: Array, part: slice = part) -> Array:
                return np.exp(of_events(ONE * EVENT, mean + eta[part], variance)[0])[None]

            covariances = np.zeros((*self._covariances.shape[:3], len(eta[part])))
            for first, second, cells in sources:
                block = self._covariances[:, first, second].take(cells[part], -1) * (
                    cells[part] >= 0
                )
                covariances[:, first, second] = block
                covariances[:, second, first] = block.swapaxes(1, 2)
            loadings, some = self._factor.T @ columns[:, part], [each[part] for each in codes]
            (result[part],) = self._mean(smoothing, loadings, some, covariances, graph.levels)
        return result

    def variance_of_totals(self) -> Array:
        """By simulation, always with the same random numbers."""
        problem, random, layout = self._problem, self._problem.random, self._problem.layout
        eta = problem.sample.predictor(self._params[layout.coefficients] @ problem.transform)
        loadings = random.loadings(random.sigma.whitening @ self._lower, problem.rows)
        codes, trials, rng = (
            random.outermost.codes,
            problem.outcome.trials,
            np.random.default_rng(0),
        )
        n_draws = int(np.clip(_DRAWN_ROWS // len(eta), _FEWEST_DRAWS, _MOST_DRAWS))
        sums = np.zeros((3, random.outermost.size))
        for _ in range(n_draws):
            p = problem.link.cdf(draw_predictor(rng, eta, loadings, random.clusters_of_each_effect))
            total = np.bincount(codes, trials * p)
            sums += [total, total**2, np.bincount(codes, trials * p * (1 - p))]
        mean, square, scatter = sums / n_draws
        return square - mean**2 + scatter

    def likelihood_ratios(self, points: Array) -> Iterator[Array]:
        raise ProbitmargError("That needs a fit with one random effect.")

    @property
    def _levels(self) -> list[Level]:
        """Of each of the model's effects."""
        return list(map(self._graph.level, self._problem.random.grouping_of_each_effect))

    def _sources(self, codes: list[Array]) -> Iterator[tuple[slice, slice, Array]]:
        """For each pair of levels, a cell that has the same two clusters as each row, or -1.

        Clusters that never met in the fit are taken as uncorrelated.
        """
        pairs = list(zip(self._graph.levels, codes, strict=True))
        for level, own in pairs:
            yield level.lines, level.lines, level.example[own]
        for (first, one), (second, two) in combinations(pairs, 2):
            known, cells = np.unique(
                first.cluster * second.size + second.cluster, return_index=True
            )
            found = pd.Index(known).get_indexer(one * second.size + two)
            yield first.lines, second.lines, np.where(found < 0, -1, cells[found])

    def _mean(
        self,
        smoothing: Smoothing,
        loadings: Array,
        clusters: list[Array],
        covariances: Array,
        levels: list[Level],
    ) -> Array:
        """Of functions of y = loadings′u: shape (k, R).

        y is a mixture of normals with its corrected mean and variance. The mixture is over the
        nodes of whichever of `levels` skews y the most.
        """
        graph = self._graph
        slots = np.vstack([x.slots(y) for x, y in zip(graph.levels, clusters, strict=True)])
        mean = (loadings * self._effects[slots]).sum(0)
        with_effects, corrected = np.einsum("nabr,br->nar", covariances, loadings)
        variance, results, skews = (corrected * loadings).sum(0), [], []
        for level in levels:
            shape, own = self._shapes[level], clusters[graph.levels.index(level)]
            weights = shape.weights.take(own, -1)
            shifts = shape.nodes @ np.einsum(
                "dqr,qr->dr", shape.standard.take(own, -1), with_effects
            )
            shifts -= (weights * shifts).sum(0)
            rest = (variance - (weights * shifts**2).sum(0)).clip(0)
            results.append((smoothing(mean + shifts, rest) * weights).sum(1))
            skews.append(np.abs((weights * shifts**3).sum(0)))
        return np.take_along_axis(np.array(results), np.argmax(skews, 0)[None, None], 0)[0]

    @cached_property
    def _shapes(self) -> dict[Level, _Shape]:
        return {level: self._shape(level) for level in self._graph.levels}

    def _shape(self, level: Level) -> _Shape:
        partition = partition_of(self._graph, level.cluster, np.ones(level.size, bool))
        fineness = finer(partition, choose(self._sweep, partition, 1).level)
        parts = []
        for sets in tasks(partition, fineness):
            integrals = Integrals(self._sweep, partition, sets, fineness)
            parts.append((integrals.standard, integrals.tilted()[1][0]))
        standard, weights = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
        return _Shape(spherical_rule(fineness, partition.dimension)[0], standard, weights)
