"""Whether a design has one finite maximum: no collinear columns, and no separation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import expit
lazy from scipy.optimize import linprog

from probitmarg.data.outcome import Outcome
from probitmarg.data.rows import Rows
from probitmarg.errors import ProbitmargError, SeparationError, listing
from probitmarg.numerics.arrays import Array, Columns, chunks, combine, stack

_RANK_TOLERANCE = 1e-10  # of a column's length: what is left of it then has six of its 16 digits
_MAX_NEWTON_STEPS = 14  # this affects only the time: without a proof, linear programs decide
_REMEDY = (
    'For finite ones, use penalty="firth" in pm.glm or pm.glmm. If the cause is a rare level of a '
    "covariate, merging it with another will do too."
)


def _samples(n_rows: int, n_columns: int) -> Iterator[Array]:
    """A thin sample of the rows, then all. What holds in the sample holds in the whole."""
    size = max(3000, 40 * n_columns)
    if n_rows > 2 * size:
        yield np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))
    yield np.arange(n_rows)


def triangle(columns: Columns, n_rows: int, rows: Array | None = None) -> Array:
    """R of the QR decomposition, scaled so that R′R is the columns' mean cross product."""
    rows = np.arange(n_rows) if rows is None else rows
    upper: Any = np.zeros((len(columns), len(columns)))
    for part in chunks(len(rows), max(4096, 8 * len(columns))):
        upper = np.linalg.qr(np.vstack([upper, stack(columns, n_rows, rows[part]).T]), "r")
    return upper / np.sqrt(len(rows))


def dependent_columns(
    upper: Array, tolerance: float = _RANK_TOLERANCE, relative: bool = True
) -> list[int]:
    """The columns that earlier ones leave less of than the tolerance."""
    kept = list(range(len(upper)))
    found: list[int] = []
    while True:
        reduced = np.linalg.qr(upper[:, kept], "r")
        sizes = np.linalg.norm(reduced, axis=0) if relative else 1
        flat = np.abs(np.diag(reduced)) <= tolerance * sizes
        if not flat.any():
            return found
        found.append(kept.pop(int(flat.argmax())))


def whitening(columns: Columns, n_rows: int, names: Sequence[str]) -> Array:
    """T such that T @ columns are uncorrelated with unit scale. Refuses collinear columns."""
    for rows in _samples(n_rows, len(columns)):
        upper = triangle(columns, n_rows, rows)
        if not (dependent := dependent_columns(upper)):
            upper *= np.sign(np.diag(upper))[:, None]
            return solve_triangular(upper, np.eye(len(upper))).T
    first, norms = dependent[0], np.linalg.norm(upper, axis=0)
    shares = np.linalg.solve(upper[:first, :first], upper[:first, first]) * norms[:first]
    partners = [names[j] for j in np.flatnonzero(np.abs(shares) > 1e-7 * norms[first]).tolist()]
    cause = f"is a combination of {listing(partners)}" if partners else "is zero in every row used"
    raise ProbitmargError(
        f"The columns are collinear: {names[first]!r} {cause}, so its coefficient has no estimate. "
        "Remove a term, or merge levels that do not occur together. If it is a power of a variable "
        "far from 0, such as a date, use center() on that variable."
    )


def without_dependent(rows: Rows, keep: int = 0) -> Rows:
    """The rows without the fixed columns, after the first `keep`, that combine earlier ones."""
    for some in _samples(rows.size, len(rows.fixed)):
        if not (dependent := dependent_columns(triangle(rows.fixed, rows.size, some))):
            return rows
    fixed = tuple(
        column for j, column in enumerate(rows.design.fixed) if j < keep or j not in dependent
    )
    return rows.redesigned(fixed=fixed)


def require_overlap(
    columns: Columns, transform: Array, outcome: Outcome, names: Sequence[str]
) -> None:
    """Refuse complete or quasi-complete separation, naming the columns behind it."""
    n_rows = len(outcome.events)
    if any(_overlaps(columns, transform, outcome, rows) for rows in _samples(n_rows, len(names))):
        return
    culprits = _separating_columns(columns, outcome)
    if culprits:
        named = [names[j] for j in culprits if np.ptp(columns[j]) > 0]
        raise SeparationError(
            f"The outcome ({outcome.event}) shows complete or quasi-complete separation: "
            f"{listing(named)} predicts it perfectly in some or all rows, so the estimates are "
            f"infinite. {_REMEDY}"
        )


def require_ordinal_overlap(
    columns: Columns, transform: Array, outcome: Outcome, names: Sequence[str]
) -> None:
    """A row is an event at the threshold below it, and a non-event at the one above."""
    grades, top = outcome.grades, len(outcome.levels) - 1
    for rows in _samples(len(grades), len(transform)):
        rows = np.union1d(rows, np.unique(grades, return_index=True)[1])
        above, below = rows[grades[rows] > 0], rows[grades[rows] < top]
        both, cuts = np.append(above, below), np.append(grades[above] - 1, grades[below])
        stacked = [*stack(columns, len(grades), both), *-np.eye(top).take(cuts, 1)]
        binary = Outcome(outcome.event, np.repeat([1.0, 0.0], [len(above), len(below)]))
        if _overlaps(stacked, transform, binary, np.arange(len(both))):
            return
    centred = [each - each.mean() for each in stacked[: len(columns)]]
    found = _separating_columns([*centred, *stacked[len(columns) :]], binary)
    if culprits := [j for j in found if j < len(columns)]:
        chosen = [np.ones(1), *(columns[j] for j in culprits)]
        splits = (Outcome("", 1.0 * (grades > at)) for at in range(top))
        split = [
            x
            for x, y in zip(outcome.thresholds, splits, strict=True)
            if _separating_columns(chosen, y)
        ]
        raise SeparationError(
            f"The outcome ({outcome.event}) shows complete or quasi-complete separation at "
            f"{listing(split)}: {listing(names[j] for j in culprits)} orders some or all rows "
            f"perfectly, so the estimates are infinite. {_REMEDY}"
        )


def _overlaps(columns: Columns, transform: Array, outcome: Outcome, rows: Array) -> bool:
    """True only with proof: a logit Newton step that moves no row's η by as much as 1.

    Such a step gives positive weights under which the signed rows sum to zero, and by Stiemke's
    theorem no separating direction can then exist.
    """
    n_rows, trials = len(outcome.events), outcome.trials[rows]
    yes, no = outcome.events[rows] > 0, outcome.events[rows] < trials
    parts = list(chunks(len(rows), 8192))
    dense = [transform @ stack(columns, n_rows, rows[part]) for part in parts]
    eta = np.zeros(len(rows))
    for _ in range(_MAX_NEWTON_STEPS):
        p, q = expit(eta), expit(-eta)
        residual, weight = yes * q - no * p, (yes + 1.0 * no) * p * q
        gradient = np.sum([x @ residual[part] for x, part in zip(dense, parts, strict=True)], 0)
        information = sum((x * weight[part]) @ x.T for x, part in zip(dense, parts, strict=True))
        curvature, axes = np.linalg.eigh(information)
        if not curvature[0] > 1e-11 * curvature[-1]:
            return False
        step = axes @ (gradient @ axes / curvature)
        change = np.concatenate([step @ x for x in dense])
        if np.abs(change).max() < 0.9:
            return True
        eta += change
    return False


def _separating_columns(columns: Columns, outcome: Outcome) -> list[int]:
    """A smallest set of columns that separates, by linear programs that add rows as needed."""
    n_rows = len(outcome.events)
    yes, no = outcome.events > 0, outcome.events < outcome.trials
    constant = [j for j, column in enumerate(columns) if np.ptp(column) == 0]
    centred = [c - c.mean() if constant and np.ptp(c) > 0 else c for c in columns]
    scaled = [column / np.sqrt(np.mean(column**2)) for column in centred]
    total = np.array([np.mean((yes - 1.0 * no) * column) for column in scaled])
    cost = np.ones(len(columns))
    cost[constant] = 1e-6
    rows = np.unique(np.linspace(0, n_rows - 1, 200).astype(int))

    def direction(allowed: list[int]) -> Array | None:
        nonlocal rows
        chosen = [scaled[j] for j in allowed]
        while True:
            dense = stack(chosen, n_rows, rows).T
            wrong_side = np.vstack([-dense[yes[rows]], dense[no[rows]], -total[allowed]])
            bounds = np.append(np.zeros(len(wrong_side) - 1), -1)
            both_signs = np.hstack([wrong_side, -wrong_side])
            solution = linprog(np.tile(cost[allowed], 2), both_signs, bounds)
            if solution.status != 0:
                return None
            found = np.subtract(*solution.x.reshape(2, -1))
            eta = combine(chosen, found)
            breach = np.maximum(-eta * yes, eta * no)
            breach[rows] = 0
            if breach.max() <= 1e-8 * np.abs(eta).max():
                return found
            rows = np.union1d(rows, np.argsort(breach)[-100:])

    everything = direction(list(range(len(columns))))
    if everything is None:
        return []
    size = np.abs(everything)
    needed = [j for j in np.argsort(size) if size[j] > 1e-9 * size.max() or j in constant]
    for j in [j for j in needed if j not in constant][:-1][:30]:
        if direction([k for k in needed if k != j]) is not None:
            needed.remove(j)
    return sorted(needed)
