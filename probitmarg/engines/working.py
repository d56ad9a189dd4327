"""The linear mixed model that a fit resembles at its maximum. It gives each cluster's leverage.

Row i has precision w_i, the curvature of its log-likelihood at its cluster's posterior mean. With
U = W^½ Z L, a cluster's information on the coefficients is X′W^½ (I + UU′)⁻¹ W^½ X.
"""

from collections.abc import Sequence

import numpy as np

from probitmarg.engines.base import Solution
from probitmarg.numerics.arrays import Array, chunks, combine, stack, sum_by, summing
from probitmarg.numerics.runtime import map_in_order


def decorrelate(columns: Array, loadings: Array, clusters: Sequence[Array]) -> float:
    """Multiply columns (rows, p) in place by a root of (I + UU′)⁻¹; return log det (I + UU′).

    `loadings` (q, rows) is U′, and is overwritten. Each of its lines has its own `clusters`, which
    lie within those of the lines before it. One line u at a time is taken out, from the last:
    (I + uu′)^(−½) = I − uu′/(r + r²) with r² = 1 + u′u, which is applied to the other lines too.
    """
    log_determinant = 0.0
    for at in reversed(range(len(loadings))):
        u, codes = loadings[at], clusters[at]
        along_u = summing(codes, u, codes.max() + 1)
        r = np.sqrt(1 + along_u @ u)
        log_determinant += 2 * np.log(r).sum()
        for values in (columns, loadings[:at].T):
            shifts = along_u @ values / (r + r * r)[:, None]
            for rows in chunks(len(values), 4096):
                values[rows] -= u[rows, None] * shifts.take(codes[rows], 0)
    return log_determinant


def information_rows(solution: Solution, negligible: float) -> tuple[Array, Array] | None:
    """`Engine.information_rows` for the whitened `regressions`, unless every unit has little."""
    regressors = _Regressors(solution)
    if _is_surely_below(solution, regressors, negligible):
        return None
    columns = np.empty((solution.problem.rows.size, len(solution.regressions)))

    def fill(part: slice) -> None:
        columns[part] = regressors(part)

    list(map_in_order(fill, list(chunks(len(columns), 2048))))
    rows, source = solution.engine.information_rows(solution, columns)
    if solution.problem.layout.n_thresholds < 2:
        return rows, source
    # The middle categories' widths have information of their own, which no random effect shares.
    problem, model = solution.problem, solution.engine.row_model
    widths = (
        model.width_design(problem.outcome.grades).T
        * np.sqrt((-row_terms(solution)[5]).clip(0))[:, None]
    )
    on_widths = widths @ solution.root[problem.layout.thresholds, : columns.shape[1]]
    return np.vstack([rows, on_widths]), np.append(source, np.arange(len(columns)))


def between_share(solution: Solution, effect: int) -> Array:
    """The share (p, p) of the coefficients' whitened information that lies along one effect.

    Each of its clusters adds the projection of its rows on that effect's column.
    """
    problem = solution.problem
    codes = problem.random.grouping_of_each_effect[effect].codes
    fixed = _Regressors(solution)(slice(None))[:, problem.layout.coefficients]
    own = stack(problem.random.design(problem.rows), problem.rows.size)[effect]
    *columns, z = decorrelated(solution, np.column_stack([fixed, own])).T
    along = sum_by(codes, z * np.array(columns), codes.max() + 1)
    return along / np.maximum(np.bincount(codes, z * z), 1e-300) @ along.T


class _Regressors:
    """The derivatives of η in a solution's `regressions`, whitened: shape (rows, p).

    For entry (a, b) of L, that is effect a's column times the posterior mean of u_b.
    """

    def __init__(self, solution: Solution) -> None:
        self.problem, lead = solution.problem, solution.regressions
        layout, sigma = self.problem.layout, self.problem.random.sigma
        whiten = solution.root[:, : len(lead)]
        self.regressors = self.problem.regressors
        self.of_fixed = self.problem.transform.T @ whiten[layout.coefficients]
        chosen = np.isin(layout.positions(layout.variances), lead)
        self.of_entries, (a, b) = whiten[layout.variances][chosen], sigma.entries
        self.columns = sigma.whitening.T[a[chosen]]
        self.solution, self.effects = solution, b[chosen]

    def __call__(self, part: slice) -> Array:
        rows, random = self.problem.rows, self.problem.random
        values = stack(self.regressors, rows.size, part).T @ self.of_fixed
        if len(self.effects):
            columns = self.columns @ stack(random.design(rows), rows.size, part)
            values += (columns * _row_means(self.solution, part)[self.effects]).T @ self.of_entries
        return values


def _is_surely_below(solution: Solution, regressors: _Regressors, negligible: float) -> bool:
    """A unit would have more information without random effects, and with each risk near a half."""
    problem = solution.problem
    most, trials = np.zeros(problem.units.size), problem.outcome.trials
    per_trial = problem.link.most_information
    if problem.layout.n_thresholds:
        # Grades tell at most twice what a binary outcome can, and a category's rows share its
        # width.
        grades, per_trial = problem.outcome.grades, 2 * per_trial
        most += np.bincount(problem.units.codes, trials / np.bincount(grades, trials)[grades])
    for part in chunks(len(trials), 4096):
        values = regressors(part)
        units, squares = problem.units.codes[part], np.einsum("ip,ip->i", values, values)
        np.add.at(most, units, per_trial * trials[part] * squares)
        if most[units].max() >= negligible:
            return False
    return True


def _row_means(solution: Solution, part: slice = slice(None)) -> Array:
    """The posterior means of u, for each row: shape (q, rows)."""
    pairs = zip(
        solution.posterior.means, solution.problem.random.clusters_of_each_effect, strict=True
    )
    return np.array([means[codes[part]] for means, codes in pairs])


def row_terms(solution: Solution) -> Array:
    """`RowModel.terms` for each of the problem's rows, at the effects' posterior means."""
    problem, offset = solution.problem, solution.problem.sample.offset
    predictor = combine(problem.regressors, solution.beta) + (0 if offset is None else offset)
    if problem.random:
        loadings = problem.random.loadings(solution.factor, problem.rows)
        predictor = predictor + (loadings * _row_means(solution)).sum(0)
    predictor = np.broadcast_to(predictor, problem.rows.size)
    return solution.engine.row_model.by_row(solution.params, predictor, problem.outcome)


def decorrelated(solution: Solution, columns: Array) -> Array:
    """The columns (rows, p) times (I + UU′)^(−½) W^½, in place. The groupings must be nested."""
    random = solution.problem.random
    loadings = random.loadings(solution.factor, solution.problem.rows)
    root_precision = np.sqrt((-row_terms(solution)[2]).clip(0))
    columns *= root_precision[:, None]
    clusters = random.clusters_of_each_effect
    decorrelate(columns, loadings * root_precision, clusters)
    return columns
