"""The GEE that goes with a mixed model: by our engine, or by statsmodels for a user's structure."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from probitmarg.adapters.gee import GEE, is_structure, new_structure, unfitted
from probitmarg.compare.correlation import pairs_of, some_of
from probitmarg.data.frames import per_row
from probitmarg.data.rows import require_size
from probitmarg.data.values import as_numbers, keep, read
from probitmarg.engines.fitting import solve
from probitmarg.engines.gee import structures
from probitmarg.engines.gee.engine import GEEEngine, in_time_order
from probitmarg.errors import ProbitmargError, require_choice
from probitmarg.inference.covariances import influence, unit_information
from probitmarg.inference.influence import Influence, Information
from probitmarg.model.problem import Problem
from probitmarg.model.terms import RandomPart
from probitmarg.numerics.arrays import Array, Members, sum_by

MAX_TRIALS = 20_000_000  # in statsmodels' GEE
MAX_OCCASIONS = 50  # of an unstructured correlation
_NAMED: dict[str, Any] = {
    "independence": structures.Independence,
    "exchangeable": structures.Exchangeable,
    "ar1": structures.Autoregressive,
    "unstructured": structures.Unstructured,
}
_ONE_VALUE = ("Independence", "Exchangeable", "Autoregressive")
_ORDERED = ("Autoregressive", "Unstructured", "Stationary")


class MarginalFit(NamedTuple):
    """A GEE's estimates. An ordinal one has no pairs, and no counterpart in statsmodels."""

    kind: str  # statsmodels' name for the working structure
    params: Array
    correlation: float  # the working one, as a mean over the pairs of rows that it models
    pairs: Callable[[], tuple[Array, Array]] | None = None  # some of those
    in_statsmodels: Callable[[], GEE] | None = None


def marginal_fit(
    problem: Problem, cov_struct: Any, time: Any, start: Array
) -> tuple[MarginalFit, Influence, Information | None]:
    if is_structure(cov_struct):
        problem.require_binary("A working correlation", "Leave out cov_struct.")
        return _by_statsmodels(problem, unfitted(cov_struct), time, start)
    default = "independence" if problem.layout.n_thresholds else "exchangeable"
    name = cov_struct.strip().lower() if isinstance(cov_struct, str) else cov_struct
    require_choice("cov_struct", name := default if name is None else name, _NAMED)
    if name != "independence":
        problem.require_binary("A working correlation", "Leave out cov_struct.")
    if not problem.layout.n_thresholds:
        return _by_our_engine(problem, _NAMED[name], time, start)
    plain = problem.with_random(RandomPart())
    pooled = solve(plain, start=plain.from_user(start))
    return (
        MarginalFit("Independence", pooled.beta, 0.0),
        influence(pooled),
        unit_information(pooled),
    )


def _by_our_engine(
    problem: Problem, kind: Any, time: Any, start: Array
) -> tuple[MarginalFit, Influence, Information]:
    times, units = _times(problem, kind.name, time), problem.units
    occasions = pd.factorize(times, sort=True)[0] if kind.name in _ORDERED else None
    structure = (
        kind(times.max() + 1) if times is not None and kind.name == "Unstructured" else kind()
    )
    found = GEEEngine(problem, structure, occasions).solve(start)
    fit = MarginalFit(
        kind.name,
        found.params,
        found.correlation,
        partial(_all_pairs, problem, kind.name, times),
        partial(_named_in_statsmodels, problem, kind.name, times),
    )
    scores, clusters = found.scores, problem.clusters
    assert clusters is not None
    if problem.independent is not clusters:
        scores = sum_by(units.codes[clusters.examples], scores, units.size)
    information = Information(
        found.rows, units.codes[found.source], max(clusters.size - len(start), 1)
    )
    return fit, Influence(found.root, scores, units), information


def _by_statsmodels(
    problem: Problem, structure: Any, time: Any, start: Array
) -> tuple[MarginalFit, Influence, Information | None]:
    kind = type(structure).__name__
    times = _times(problem, kind, time)
    if kind == "Stationary" and not structure.grid and times is not None and (times % 1).any():
        raise ProbitmargError(
            "The stationary correlation has a value for each whole lag, but the times have "
            "fractions. Use the visit number as time=."
        )
    gee = _in_statsmodels(problem, structure, times)
    solved, pairs = gee.solve(start), partial(_all_pairs, problem, kind, times)
    if kind in _ONE_VALUE:
        correlation = float(solved.result.cov_struct.dep_params or 0)
    else:
        first, second, values = solved.working_pairs()
        correlation = float(values.sum() / max(len(values), 1))
        pairs = partial(some_of, gee.rows[first], gee.rows[second]) if len(values) else pairs
    fit = MarginalFit(kind, solved.params, correlation, pairs, partial(copy, gee))
    return fit, *solved.influence(problem.units, gee.rows)


def _clusters(problem: Problem) -> Array:
    assert problem.clusters is not None
    return problem.clusters.codes


def _all_pairs(problem: Problem, kind: str, times: Array | None) -> tuple[Array, Array]:
    """Or, for an autoregression, the consecutive ones."""
    clusters, adjacent = _clusters(problem), kind == "Autoregressive"
    order = (
        in_time_order(clusters, pd.factorize(times, sort=True)[0])
        if adjacent
        else Members(clusters).order
    )
    return pairs_of(order, clusters, problem.outcome.trials, adjacent)


def _named_in_statsmodels(problem: Problem, kind: str, times: Array | None) -> GEE:
    return _in_statsmodels(problem, new_structure(kind), times)


def _in_statsmodels(problem: Problem, structure: Any, times: Array | None) -> GEE:
    """It has a row for each trial, sorted by cluster and time."""
    random, n_trials = problem.random, round(problem.outcome.trials.sum())
    if n_trials > MAX_TRIALS:
        raise ProbitmargError(
            f"statsmodels' GEE needs a row for each of the {n_trials:,} trials, and the limit is "
            f"{MAX_TRIALS:,}. A structure given by its name needs none."
        )
    require_size(n_trials, problem.layout.n_coefficients)
    source, y, counts = problem.outcome.single_outcomes()
    repeats = 1 if counts is None else counts.round().astype(int)
    rows, y = (np.repeat(each, repeats) for each in (np.arange(problem.rows.size)[source], y))
    kind, sample, groups = type(structure).__name__, problem.sample, _clusters(problem)
    order = np.lexsort([groups[rows]] if times is None else [times[rows], groups[rows]])
    if hasattr(structure, "labels"):
        if len(structure.labels) not in (len(sample.frame), sample.rows.size):
            raise ProbitmargError(f"The {kind} structure needs a label for each row of the data.")
        is_whole_frame = len(structure.labels) == len(sample.frame)
        labels = sample.select(structure.labels) if is_whole_frame else structure.labels
        structure.labels = labels[rows[order]]
    elif hasattr(structure, "pairs"):
        # They are the user's row numbers, under the user's cluster labels.
        if sample.n_dropped or len(rows) > sample.rows.size:
            raise ProbitmargError(
                f"The {kind} structure's pairs= are row numbers, which dropped rows and counts "
                "would shift. Make it with labels=."
            )
        assert problem.clusters is not None
        order, groups = np.arange(len(rows)), np.asarray(problem.clusters.labels)[groups]
    rows = rows[order]
    per_row = {} if times is None else {"time": times[rows]}
    if sample.offset is not None:
        per_row["offset"] = sample.offset[rows]
    if kind == "Nested":
        if len(random.groupings) < 2 or not random.is_nested:
            raise ProbitmargError("The Nested structure needs a fit with (1 | outer/inner).")
        per_row["dep_data"] = np.transpose([each.codes[rows] for each in random.groupings[1:]])
    return GEE(problem, rows, y[order] * 1.0, groups[rows], structure, per_row)


def _times(problem: Problem, kind: str, time: Any) -> Array | None:
    """Each row's, from 0. For an unstructured correlation they are numbered."""
    if time is None:
        if kind in _ORDERED:
            raise ProbitmargError(
                f"The {kind.lower()} correlation depends on the order of a cluster's rows. Name "
                "the column that gives it, such as the visit number, with time=."
            )
        return None
    series = per_row("time", time, problem.sample.frame)
    times = keep(read(series), problem.sample.kept)
    if isinstance(times, pd.Categorical):
        is_text = not times.ordered and times.categories.inferred_type == "string"
        if is_text and kind != "Unstructured":
            times = as_numbers(series.name, times)
        else:
            times = np.where(times.codes < 0, np.nan, times.codes)
    if not np.isfinite(times).all():
        raise ProbitmargError(
            f"{series.name!r} is missing in some of the fit's rows. Fill those in."
        )
    if kind not in _ORDERED:
        return times - times.min()
    codes, occasions = pd.factorize(times, sort=True)
    keys = np.sort(_clusters(problem) * len(occasions) + codes)
    if (keys[1:] == keys[:-1]).any() or problem.outcome.trials.max() > 1:
        raise ProbitmargError(
            f"{series.name!r} repeats within a cluster (as it does with trials or weights), so the "
            f"{kind.lower()} correlation is undefined. Use cov_struct='exchangeable'."
        )
    if kind == "Unstructured" and len(occasions) > MAX_OCCASIONS:
        raise ProbitmargError(
            f"{series.name!r} has {len(occasions):,} values, and an unstructured correlation takes "
            f"at most {MAX_OCCASIONS}. Use the visit number as time=."
        )
    return codes if kind == "Unstructured" else times - times.min()
