"""Estimands as functions of the parameters, and their evaluation with standard errors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from probitmarg.data.units import Units
from probitmarg.errors import ProbitmargError
from probitmarg.estimands.averages import Averages
from probitmarg.estimands.record import Record
from probitmarg.inference.spread import CaseMix, Spread
from probitmarg.numerics.arrays import ZERO, Array
from probitmarg.numerics.runtime import progress

MAX_DRAWN_VALUES = 100_000_000


class Quantity(NamedTuple):
    """k values. The bootstrap needs no more, so the rest is computed on request."""

    value: Array
    jacobian: Callable[[], Array]  # (k, P)
    deviations: Callable[[], Array] = lambda: ZERO  # of an average; see Averages.deviations


Estimand = Callable[[Array], Quantity]  # a function of the parameters
Averaged = Callable[[Array, Averages], Quantity]  # and of the weights of the rows


def evaluate(record: Record, estimand: Estimand) -> tuple[Array, Spread]:
    """The estimates, with their spread by the delta method or over the bootstrap draws."""
    at_fit, draws = estimand(record.params), record.uncertainty.draws
    if draws is None:
        return at_fit.value, Spread.delta(record.uncertainty, at_fit.jacobian())
    return at_fit.value, _over_draws(record, len(at_fit.value), map(estimand, draws.params))


def evaluate_sampled(
    record: Record, estimand: Averaged, averages: Averages, units: Units
) -> tuple[Array, Spread]:
    """The same for averages whose rows would differ in another sample of the units."""
    at_fit, draws, cells = (
        estimand(record.params, averages),
        record.uncertainty.draws,
        averages.cells,
    )
    if draws is None:
        assert cells is not None
        mix = CaseMix.of(record.uncertainty, cells.matrix(at_fit.deviations()), units, cells.df)
        return at_fit.value, Spread.delta(record.uncertainty, at_fit.jacobian(), mix)
    times = (units.redrawn(np.random.default_rng(seed))[units.codes] for seed in draws.seeds)
    refits = map(estimand, draws.params, map(averages.redrawn, times), strict=True)
    return at_fit.value, _over_draws(record, len(at_fit.value), refits)


def _over_draws(record: Record, size: int, refits: Iterable[Quantity]) -> Spread:
    assert record.uncertainty.draws is not None
    n_refits = len(record.uncertainty.draws.params)
    if n_refits * size > MAX_DRAWN_VALUES:
        raise ProbitmargError(
            f"{size:,} estimates for each of {n_refits:,} refits exceed the limit "
            f"of {MAX_DRAWN_VALUES:,} values. Ask for averages, or pass fewer rows as data=."
        )
    values = [each.value for each in progress(refits, "Evaluating", "refit")]
    return Spread.of_draws(np.column_stack(values), record.uncertainty.freedom)
