"""The log-likelihood of single rows, which every engine is built on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from probitmarg.data.outcome import Outcome
from probitmarg.model import thresholds
from probitmarg.model.layout import Layout
from probitmarg.model.links import LOG_BINOMIAL, POISSON, Identity, Link, LogConcaveLink, get_link
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array, chunks, sum_by
from probitmarg.numerics.interpolation import cubic_pieces, evaluate_pieces
from probitmarg.numerics.newton import Evaluation

PADDING, NO_EVENT, EVENT = -1, 0, 1
TICKS = 256  # table entries per unit of η; a cubic's error is then about 256⁻⁴/40, or 6e-12
_HEAVY_WEIGHT = 30  # beyond this, a row's weight would take that error above 2e-10
_HALF = 64 * TICKS  # beyond |η| = 64 the last cubic is extended
# An ordinal table is made anew for each set of thresholds, so it is coarser: right to about 1e-8.
_ORDINAL_STEPS, _ORDINAL_REACH = 32, 20


class RowLikelihood:
    """log P(y | η) as a table of cubics, accurate to 1e-11 and four times as fast as log Φ.

    For speed, η comes in ticks (η × TICKS), and derivatives are per tick. Beyond |η| = 64 the end
    pieces continue as the lines or parabolas that the tails have become.
    """

    half = _HALF  # entries on each side of η = 0

    def __init__(self, link: LogConcaveLink) -> None:
        grid = np.arange(-_HALF - 1, _HALF + 3) / TICKS
        self._pieces = _tabulated([link.log_sf(grid), link.log_cdf(grid)])

    def origins(self, outcome: Array) -> Array:
        """Where η = 0 lies in the table, for each row's kind of outcome."""
        return outcome * (2.0 * self.half + 1) + (3 * self.half + 1)

    def value(self, ticks: Array, origins: Array) -> Array:
        """The log-likelihood. Overwrites `ticks`."""
        return evaluate_pieces(self._pieces, self._locate(ticks, origins), ticks)

    def derivatives(self, ticks: Array, origins: Array) -> tuple[Array, Array, Array]:
        """The log-likelihood, its slope and half its curvature. Overwrites `ticks`."""
        index = self._locate(ticks, origins)
        return horner([piece.take(index, mode="clip") for piece in self._pieces], ticks)

    def _locate(self, ticks: Array, origins: Array) -> Array:
        whole = np.floor(ticks)
        whole.clip(-self.half, self.half, out=whole)
        ticks -= whole
        whole += origins
        return whole.astype(np.intp)


def _tabulated(functions: Sequence[Array]) -> Array:
    """Their cubics, one function after another, and before them all a zero for padding."""
    pieces = cubic_pieces(np.array([0 * functions[0], *functions]))
    for end in (0, -1):
        pieces[3, :, end] = 0
        pieces[2, np.abs(pieces[2, :, end]) < 1e-12, end] = 0
    return pieces.reshape(4, -1)


def horner(coefficients: list[Array], fraction: Array) -> tuple[Array, Array, Array]:
    """A cubic's value, slope and half curvature, in the place of its coefficients."""
    value, slope, bend, cube = coefficients
    cube *= fraction
    bend += cube
    work = bend * fraction
    slope += work
    value += np.multiply(slope, fraction, out=work)
    bend += cube
    slope += np.multiply(bend, fraction, out=work)
    bend += cube
    return value, slope, bend


class ExactRowLikelihood(RowLikelihood):
    """The same without a table, for rows whose weights would magnify its rounding."""

    def __init__(self, link: LogConcaveLink) -> None:
        self._link = link

    def value(self, ticks: Array, origins: Array) -> Array:
        return self.derivatives(ticks, origins)[0]

    def derivatives(self, ticks: Array, origins: Array) -> tuple[Array, Array, Array]:
        link, eta = self._link, (ticks / TICKS).clip(-1e4, 1e4)
        event, other = (origins == self.origins(np.array(kind)) for kind in (EVENT, NO_EVENT))
        value = event * link.log_cdf(eta) + other * link.log_sf(eta)
        slope = event * link.reversed_hazard(eta) - other * link.hazard(eta)
        bend = np.minimum(slope * (link.density_slope(eta) - slope), 0)
        return value, slope / TICKS, bend / (2 * TICKS**2)


class SquaredError(RowLikelihood):
    """−(y − η)²/2, which makes least squares a maximum too."""

    def __init__(self) -> None:
        """It needs no table."""

    def derivatives(self, ticks: Array, origins: Array) -> tuple[Array, Array, Array]:
        residual = (origins == self.origins(np.array(EVENT))) - ticks / TICKS
        return -(residual**2) / 2, residual / TICKS, np.full(ticks.shape, -0.5 / TICKS**2)


class LogLinkLikelihood(RowLikelihood):
    """yη − exp η for Poisson's; or the binomial's, in which a non-event needs a risk below 1."""

    def __init__(self, is_poisson: bool) -> None:
        self._is_poisson = is_poisson

    def derivatives(self, ticks: Array, origins: Array) -> tuple[Array, Array, Array]:
        eta, event = ticks / TICKS, origins == self.origins(np.array(EVENT))
        risk = np.exp(np.minimum(eta, 100))
        if self._is_poisson:
            value, slope, bend = event * eta - risk, event - risk, -risk
        else:
            rest = np.maximum(1 - risk, 1e-100)
            value = np.where(event, eta, np.log(rest))
            slope, bend = np.where(event, 1, -risk / rest), np.where(event, 0, -risk / rest**2)
        return value, slope / TICKS, bend / (2 * TICKS**2)


@cache
def row_likelihood(link_name: str, exact: bool = False) -> RowLikelihood:
    if link_name in (LOG_BINOMIAL.name, POISSON.name):
        return LogLinkLikelihood(link_name == POISSON.name)
    if link_name == Identity.name:
        return SquaredError()
    return (ExactRowLikelihood if exact else RowLikelihood)(get_link(link_name))


class OrdinalLikelihood(RowLikelihood):
    """log P(y | t) for categories of given widths; see `model.thresholds`."""

    def __init__(self, link: LogConcaveLink, widths: Array, steps: int) -> None:
        self.half, self._scale = (
            int(steps * (_ORDINAL_REACH + widths.max(initial=0) / 2)),
            steps / TICKS,
        )
        grid = np.arange(-self.half - 1, self.half + 3) / steps
        values, in_width = thresholds.log_interval(link, grid, widths[:, None])
        self._pieces = _tabulated([link.log_sf(grid), *values, link.log_cdf(grid)])
        self._in_width = _tabulated([0 * grid, *in_width / TICKS, 0 * grid])

    def value(self, ticks: Array, origins: Array) -> Array:
        ticks *= self._scale
        return super().value(ticks, origins)

    def derivatives(self, ticks: Array, origins: Array) -> tuple[Array, Array, Array]:
        ticks *= self._scale
        return self._per_tick(super().derivatives(ticks, origins))

    def with_widths(self, ticks: Array, origins: Array) -> tuple[Array, ...]:
        """`derivatives`, and then those in the width, per tick too: ℓ_w, ℓ_tw and ℓ_ww.

        The probability has ∂²/∂w² = ¼ ∂²/∂t², which gives the last from the others.
        """
        ticks *= self._scale
        index = self._locate(ticks, origins)
        own, in_width = (
            horner([piece.take(index, mode="clip") for piece in pieces], ticks)
            for pieces in (self._pieces, self._in_width)
        )
        (value, slope, bend), (pull, across, twice) = self._per_tick(own), in_width
        across *= self._scale
        np.multiply(slope, slope, out=twice)
        twice += 2 * bend
        twice *= 0.25
        twice -= pull * pull
        return value, slope, bend, pull, across, twice

    def _per_tick(self, terms: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        value, slope, bend = terms
        slope *= self._scale
        bend *= self._scale**2
        return value, slope, bend


@lru_cache(8)
def _ordinal_likelihood(link_name: str, widths: tuple[float, ...], fine: bool) -> OrdinalLikelihood:
    return OrdinalLikelihood(
        get_link(link_name), np.array(widths), TICKS if fine else _ORDINAL_STEPS
    )


@dataclass(frozen=True)
class RowModel:
    """How a row's outcome depends on its predictor, and on any thresholds among the parameters."""

    link: Link
    layout: Layout
    is_large: bool  # so that each cluster's error must be smaller, and a table's time is nothing

    @classmethod
    def of(cls, problem: Problem) -> RowModel:
        return cls(problem.link, problem.layout, problem.rows.size > 30_000)

    def table(self, params: Array, exact: bool = False) -> RowLikelihood:
        if not self.layout.n_thresholds:
            return row_likelihood(self.link.name, exact)
        return _ordinal_likelihood(
            self.link.name, tuple(self.widths(params)), exact or self.is_large
        )

    def widths(self, params: Array) -> Array:
        """Of the middle categories."""
        return np.diff(params[self.layout.thresholds])

    def is_possible(self, params: Array) -> bool:
        return not self.layout.n_thresholds or bool((self.widths(params) > 0).all())

    def width_design(self, outcome: Array) -> Array:
        """What the thresholds are multiplied by in each row's width. Padding counts as an end."""
        return thresholds.widths(self.layout.n_thresholds).take(outcome, 1)

    def terms(self, params: Array, predictor: Array, outcome: Array, exact: bool = False) -> Array:
        """Each row's log-likelihood ℓ, ℓ_t and ℓ_tt; and with thresholds ℓ_w, ℓ_tw and ℓ_ww."""
        table = self.table(params, exact)
        function = table.with_widths if isinstance(table, OrdinalLikelihood) else table.derivatives
        units = np.array([1, TICKS, 2 * TICKS**2, TICKS, TICKS**2, TICKS**2])[:, None]
        result = np.empty((6 if self.layout.n_thresholds else 3, len(outcome)))
        for rows in chunks(len(outcome), 8192):
            found = function(predictor[rows] * TICKS, table.origins(outcome[rows]))
            np.multiply(found, units[: len(found)], out=result[:, rows])
        return result

    def by_row(self, params: Array, predictor: Array, outcome: Outcome) -> Array:
        """`terms` for a problem's rows, with their counts and weights, to about 1e-5."""
        source, kind, weight = outcome.single_outcomes()
        terms = self.terms(params, predictor[source], kind)
        if weight is not None:
            terms *= weight
        return terms if isinstance(source, slice) else sum_by(source, terms, len(predictor))


@dataclass(frozen=True)
class Rowset:
    """Bernoulli rows in arrays of any one shape; `design` has one more axis in front."""

    design: Array
    outcome: Array
    weight: Array | None = None
    offset: Array | None = None

    @cached_property
    def is_heavy(self) -> bool:
        """Sampling weights have mean 1, so they add nothing to the total error."""
        weight = self.weight
        return weight is not None and weight.max() > _HEAVY_WEIGHT and weight.mean() > 2

    def times(self, counts: Array) -> Rowset:
        """With each position along the last axis counted this many times."""
        weight = counts * (1.0 if self.weight is None else self.weight)
        return replace(self, weight=np.broadcast_to(weight, self.outcome.shape))

    def take(self, positions: Array) -> Rowset:
        """Some positions along the last axis."""
        own = self.design, self.outcome, self.weight, self.offset
        arrays = (None if x is None else x.take(positions, axis=-1) for x in own)
        return Rowset(*arrays)  # type: ignore[arg-type]

    def predictor(self, coefficients: Array) -> Array:
        leading = self.design[: len(coefficients)]
        eta = np.dot(coefficients, leading.reshape(len(leading), -1)).reshape(self.outcome.shape)
        return eta if self.offset is None else eta + self.offset


@dataclass(frozen=True)
class PooledLikelihood:
    """The likelihood of independent rows. It uses as many leading columns as it has parameters."""

    model: RowModel
    rowsets: list[Rowset]

    def evaluate(self, params: Array, state: Any = None) -> Evaluation:
        size, model, cuts = len(params), self.model, self.model.layout.thresholds
        if not model.is_possible(params):
            return Evaluation.impossible(size, state)
        total, gradient, hessian = 0.0, np.zeros(size), np.zeros((size, size))
        for rowset in self.rowsets:
            design, exact = rowset.design[:size].reshape(size, -1), rowset.is_heavy
            predictor, outcome = rowset.predictor(params).ravel(), rowset.outcome.ravel()
            for rows in chunks(len(outcome), 8192):
                terms = model.terms(params, predictor[rows], outcome[rows], exact)
                if rowset.weight is not None:
                    terms *= rowset.weight.ravel()[rows]
                value, slope, bend, *in_width = terms
                total += value.sum()
                gradient += design[:, rows] @ slope
                hessian += (design[:, rows] * bend) @ design[:, rows].T
                if in_width:
                    (pull, across, twice), widths = in_width, model.width_design(outcome[rows])
                    gradient[cuts] += widths @ pull
                    mixed = (widths * across) @ design[:, rows].T
                    hessian[cuts] += mixed
                    hessian[:, cuts] += mixed.T
                    hessian[cuts, cuts] += (widths * twice) @ widths.T
        return Evaluation(total, gradient, hessian)

    def refined(self, params: Array, state: Any, distance: float) -> None:
        """There is no integral to refine."""
