"""Fisher scoring for Σ_g D_g′V_g⁻¹(y_g − μ_g) = 0, with the correlation estimated at each step.

With V = A^½ R A^½, the columns A^(−½) D and the Pearson residuals are decorrelated together. A step
is then least squares, and a cluster's decorrelated rows give its score and its information.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from probitmarg.engines.gee.structures import Panel, Structure, Unstructured, no_gee
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import ONE, Array, Members, pick, stack
from probitmarg.numerics.newton import iterations
from probitmarg.numerics.runtime import map_in_order

_TOLERANCE = 1e-5  # of the last step, in standard errors
_PANEL_VALUES = 100_000  # in a panel's columns, so that they stay in cache
_NEAREST = 2.3e-16  # of a mean to 0 or 1, as in statsmodels


class GEESolution(NamedTuple):
    """Scores and rows are whitened by `root`, as `inference.influence` has them."""

    params: Array
    root: Array  # (p, p), in the user's units
    correlation: float  # the mean working one
    scores: Array  # (p, clusters)
    rows: Array  # (n, p), whose products are the information
    source: Array  # (n,): for each of those, a row of the problem from the same cluster


class _Residuals(NamedTuple):
    slopes: Array  # of the mean in η, over its standard deviation
    values: Array
    moments: Array


@dataclass(frozen=True)
class _Rows:
    """One panel's data."""

    panel: Panel
    design: Array  # (p, n), whitened
    shares: Array  # of events among the trials
    offset: Array | float


class GEEEngine:
    """The estimating equations of a problem's coefficients, over its outermost clusters."""

    def __init__(self, problem: Problem, structure: Structure, occasions: Array | None) -> None:
        """`occasions` numbers the rows' times from 0, if the structure depends on their order."""
        assert problem.clusters is not None
        self.problem, self.structure, self.clusters = problem, structure, problem.clusters
        self.parts = list(map_in_order(self._gather, list(self._panels(occasions))))

    def _panels(self, occasions: Array | None) -> Iterator[Panel]:
        codes, totals = self.clusters.codes, self.problem.outcome.totals
        sizes, edges = np.bincount(codes), np.zeros(1, np.intp)
        if isinstance(self.structure, Unstructured):
            codes = np.argsort(np.argsort(sizes, kind="stable"))[codes]
            sizes = np.sort(sizes)
            edges = np.flatnonzero(np.diff(sizes, prepend=0))
        order = Members(codes).order if occasions is None else in_time_order(codes, occasions)
        starts = np.cumsum(np.append(0, sizes))
        step = max(_PANEL_VALUES // (1 + len(self.problem.transform)), 2048)
        edges = np.union1d(
            edges, np.searchsorted(starts, [*range(0, len(codes), step), len(codes)])
        )
        for first, last in pairwise(edges):
            rows = order[starts[first] : starts[last]]
            root_trials = ONE if totals is None else np.sqrt(totals[rows])
            own = None if occasions is None else occasions[rows]
            yield Panel(rows, sizes[first:last], root_trials, own)

    def _gather(self, panel: Panel) -> _Rows:
        problem, offset = self.problem, self.problem.sample.offset
        design = np.dot(problem.transform, stack(problem.rows.fixed, problem.rows.size, panel.rows))
        shares = problem.outcome.events[panel.rows] / panel.root_trials**2
        return _Rows(panel, design, shares, 0.0 if offset is None else pick(offset, panel.rows))

    def solve(self, start: Array) -> GEESolution:
        """From coefficients in the user's units."""
        structure, transform = self.structure, self.problem.transform
        beta = np.linalg.solve(transform.T, start)
        most_trials = max(part.panel.trials.max() for part in self.parts)
        for _ in iterations():
            residuals = list(map_in_order(partial(self._residuals, beta), self.parts))
            moments = np.sum([each.moments for each in residuals], 0)
            with np.errstate(all="ignore"):
                estimate = structure.estimate(moments, len(beta))
            if not (isinstance(structure, Unstructured) and np.isfinite(estimate).all()):
                structure.require_possible(estimate, most_trials)  # the other is mended on the way
            pairs = list(zip(self.parts, residuals, strict=True))
            found = list(map_in_order(partial(self._decorrelated, estimate), pairs))
            products = np.sum([each for _, each in found], 0)
            if not np.isfinite(products).all() or np.linalg.eigvalsh(products[1:, 1:])[0] < 1e-9:
                raise no_gee("its estimates are infinite")
            root = np.linalg.inv(np.linalg.cholesky(products[1:, 1:])).T
            step = products[0, 1:] @ root
            beta = beta + root @ step
            if np.abs(step).max() < _TOLERANCE:
                structure.require_possible(estimate, most_trials)
                return GEESolution(
                    beta @ transform,
                    transform.T @ root,
                    structure.mean(moments, estimate),
                    *self._by_cluster(root, [columns for columns, _ in found]),
                )
            del found  # as large as the design
        raise no_gee("its iteration did not settle")

    def _residuals(self, beta: Array, part: _Rows) -> _Residuals:
        mean, density = self.problem.link.derivatives(np.dot(beta, part.design) + part.offset, 1)
        mean = mean.clip(_NEAREST, 1 - _NEAREST)
        scale = part.panel.root_trials / np.sqrt(mean * (1 - mean))
        values = (part.shares - mean) * scale
        squares = values * values
        if len(part.panel.root_trials) > 1:  # the trials differ among themselves too
            squares += part.shares * (1 - part.shares) * scale**2
        moments = self.structure.moments(part.panel, values, squares)
        return _Residuals(density * scale, values, moments)

    def _decorrelated(self, estimate: Array, pair: tuple[_Rows, _Residuals]) -> tuple[Array, Array]:
        """The residuals and then the columns, with their sums of products."""
        part, residuals = pair
        columns = np.empty((1 + len(part.design), len(part.shares)))
        columns[0] = residuals.values
        np.multiply(part.design, residuals.slopes, out=columns[1:])
        with np.errstate(all="ignore"):
            columns = self.structure.decorrelated(part.panel, columns, estimate)
        return columns, np.dot(columns, columns.T)

    def _by_cluster(self, root: Array, decorrelated: list[Array]) -> tuple[Array, Array, Array]:
        source = np.concatenate([part.panel.rows for part in self.parts])
        scores, rows = np.empty((self.clusters.size, len(root))), np.empty((len(source), len(root)))
        edges = np.cumsum([0, *(len(part.shares) for part in self.parts)])

        def fill(at: int) -> None:
            panel, columns = self.parts[at].panel, decorrelated[at]
            np.dot(columns[1:].T, root, out=rows[edges[at] : edges[at + 1]])
            clusters = self.clusters.codes[panel.rows[panel.starts]]
            scores[clusters] = panel.totals(columns[1:] * columns[0]).T @ root

        list(map_in_order(fill, range(len(self.parts))))
        return scores.T, rows, source


def in_time_order(clusters: Array, occasions: Array) -> Array:
    """Row numbers, by cluster and then by occasion."""
    keys = clusters * (int(occasions.max()) + 1) + occasions
    return np.arange(len(keys)) if (keys[1:] >= keys[:-1]).all() else np.argsort(keys)
