"""The marginal mean over some rows, and the derivatives of its averages in the parameters."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import cast

import numpy as np

from probitmarg.data.rows import Rows
from probitmarg.errors import ProbitmargError
from probitmarg.estimands.averages import Averages
from probitmarg.estimands.quantity import Quantity
from probitmarg.estimands.readings import Reading
from probitmarg.estimands.record import Record
from probitmarg.model.links import LogConcaveLink
from probitmarg.numerics.arrays import ONE, ZERO, Array, chunks, combine, pick
from probitmarg.numerics.runtime import map_in_order

_SMALL = 1e-4  # m is right to about 1e-10, so a complement below this has under six digits


@dataclass(frozen=True)
class Situation:
    """Rows as some scenario has them, and how to average over them."""

    record: Record
    rows: Rows
    offset: Array | None
    averages: Averages
    origin: Situation | None = None  # the situation that this one was changed from

    def changed(self, rows: Rows) -> Situation:
        return self if rows is self.rows else replace(self, rows=rows, origin=self)

    def at(self, params: Array) -> Surface:
        return self._fitted if params is self.record.params else self._surface(params)

    def averaged(self, params: Array, averages: Averages) -> SurfaceAverages:
        if params is self.record.params and averages is self.averages:
            return self._fitted_averages
        return SurfaceAverages(self.at(params).read(averages.reading), averages)

    @cached_property
    def _fitted_averages(self) -> SurfaceAverages:
        return SurfaceAverages(self._fitted, self.averages)

    @cached_property
    def _fitted(self) -> Surface:
        if self.origin is None:
            return self._surface(self.record.params)
        start, coefficients = self.origin._fitted, self.record.params
        pairs = list(enumerate(zip(self.rows.fixed, self.origin.rows.fixed, strict=True)))
        moved = [j for j, (new, old) in pairs if new is not old]
        if 2 * len(moved) >= len(pairs) - 1:
            return self._surface(coefficients)
        changes = [self.rows.fixed[j] - self.origin.rows.fixed[j] for j in moved]
        return self._surface(coefficients, start.eta + combine(changes, coefficients[moved]))

    def _surface(self, params: Array, eta: Array | None = None) -> Surface:
        layout, columns = self.record.layout, self.rows.columns
        if eta is None:
            eta = combine(columns[layout.coefficients], params[layout.coefficients])
            eta = eta if self.offset is None else eta + self.offset
        variance = combine(columns[layout.variances], params[layout.variances]).clip(0)
        eta = np.broadcast_to(eta, max(len(eta), len(variance)))
        return Surface(self.record, self.rows, params, eta, variance)


class Surface:
    """m(η, v) on some rows, at given parameters. It uses ∂m/∂v = ½ ∂²m/∂η² throughout."""

    def __init__(
        self, record: Record, rows: Rows, params: Array, eta: Array, variance: Array
    ) -> None:
        self.link, self.layout, self.params = record.link, record.layout, params
        self.columns, self.size, self.eta, self.variance = rows.columns, rows.size, eta, variance
        self.is_mixed = self.layout.n_variances > 0
        # Where a Jacobian will follow, its extra orders come in the same pass.
        jacobian_follows = params is record.params and record.uncertainty.draws is None
        self.orders_ahead = (2 if self.is_mixed else 1) if jacobian_follows else 0
        self._means = np.empty((0, 0))
        # For a reading of an ordinal outcome: each threshold's position, weight and surface.
        self.parts: list[tuple[int, float, Surface]] = []

    def read(self, reading: Reading | None) -> Surface:
        return self if reading is None else _Blend(self, reading)

    @cached_property
    def beyond(self) -> list[Surface]:
        """P(y > k), for each threshold."""
        surfaces = []
        for cut in self.params[self.layout.thresholds]:
            surfaces.append(copy(self))
            surfaces[-1].eta, surfaces[-1]._means = self.eta - cut, np.empty((0, 0))
        return surfaces

    def complement(self) -> Array:
        """1 − m, with its digits however small it is."""
        rest = 1 - self.mean(0)
        if len(rows := np.flatnonzero(rest < _SMALL)):
            link = cast(LogConcaveLink, self.link)
            rest[rows] = np.exp(
                link.log_sf(link.link_scale(self.eta[rows], pick(self.variance, rows))[0])
            )
        return rest

    def mean(self, order: int, ahead: int = 0) -> Array:
        """The derivative of m of this order in η."""
        if order >= len(self._means):
            means = np.empty((order + ahead + 1, len(self.eta)))

            def fill(rows: slice) -> None:
                means[:, rows] = self.link.mean(
                    self.eta[rows], pick(self.variance, rows), order + ahead
                )

            list(map_in_order(fill, list(chunks(len(self.eta), 65_536))))
            self._means = means
        return self._means[order]

    def is_coefficient(self, j: int) -> bool:
        return j in range(self.layout.size)[self.layout.coefficients]

    def in_column(self, j: int) -> Array:
        """∂m/∂η for a fixed column, and ∂m/∂v for a variance column."""
        return self.mean(1) if self.is_coefficient(j) else self.mean(2) / 2

    def each_row(self) -> Quantity:
        def jacobian() -> Array:
            result = np.empty((len(self.columns), self.size))
            for j, column in enumerate(self.columns):
                np.multiply(column, self.in_column(j), out=result[j])
            for j, weight, part in self.parts:
                result[j] = -weight * part.mean(1)
            return result.T

        value = np.broadcast_to(self.mean(0, self.orders_ahead), self.size)
        return Quantity(value.copy(), jacobian)


class _Blend(Surface):
    """A reading of an ordinal outcome."""

    def __init__(self, base: Surface, reading: Reading) -> None:
        vars(self).update(vars(base))
        self._reading, positions = reading, self.layout.positions(self.layout.thresholds)
        parts = zip(positions, reading.weights, base.beyond, strict=True)
        self.parts = [part for part in parts if part[1]]
        self._known: dict[int, Array] = {}

    def mean(self, order: int, ahead: int = 0) -> Array:
        if order not in self._known:
            total = np.sum([weight * x.mean(order, ahead) for _, weight, x in self.parts], 0)
            self._known[order] = total if order else self._value(total)
        return self._known[order]

    def _value(self, total: Array) -> Array:
        """Where all its thresholds are likely passed, the complements have more digits."""
        scores, is_high = self._reading.scores, self.parts[-1][2].mean(0) > 0.5
        if scores[-1] or not is_high.any():
            return scores[0] + total
        from_top = -np.sum([weight * x.complement() for _, weight, x in self.parts], 0)
        return np.where(is_high, from_top, scores[0] + total)


class SurfaceAverages:
    """Averages of a surface and of its slopes, each as a `Quantity` with one value per group."""

    def __init__(self, surface: Surface, averages: Averages) -> None:
        self.surface, self.averages = surface, averages

    @cached_property
    def probability(self) -> Quantity:
        return self._of_derivative(0)

    @cached_property
    def density(self) -> Quantity:
        """Of ∂m/∂η: the standardization factor, which all linear terms share."""
        return self._of_derivative(1)

    def slope(self, changes: Mapping[int, Array], elastic_in: Array | None = None) -> Quantity:
        """The average of s = dm/dx; or, given the values of x, of the elasticity x s/m.

        `changes` holds dc/dx for each column c that moves with x. Times the parameters, they give
        η′ = dη/dx and v′ = dv/dx. With m_k for the kth derivative of m in η,

            s = m_1 η′ + m_2 v′/2.

        A parameter moves s in two ways: through η or v, which shifts every m_k, and directly, as
        the coefficient of its column's dc/dx in η′ or v′.
        """
        surface = self.surface
        fixed = [j for j in changes if surface.is_coefficient(j)]
        random = [j for j in changes if not surface.is_coefficient(j)]
        eta_slope = combine([changes[j] for j in fixed], surface.params[fixed])
        variance_slope = combine([changes[j] for j in random], surface.params[random])
        if elastic_in is None and not random and len(eta_slope) == 1:
            return self._constant_slope(changes, eta_slope[0])
        surface.mean(2 if random else 1, surface.orders_ahead)

        def slope_derivative(order: int, of: Surface) -> Array:
            """Of s, in η."""
            through_eta = of.mean(order + 1) * eta_slope
            if not random:
                return through_eta
            return through_eta + of.mean(order + 2) * variance_slope / 2

        slope = slope_derivative(0, surface)
        factor = ONE if elastic_in is None else elastic_in / self._positive_mean()
        values = slope * factor

        def value_derivative(order: int, of: Surface) -> Array:
            """In η for order 1, and twice that in v for order 2. An elasticity is a quotient."""
            if elastic_in is None:
                return slope_derivative(order, of)
            return factor * slope_derivative(order, of) - values * of.mean(order) / surface.mean(0)

        def jacobian() -> Array:
            in_variance = value_derivative(2, surface) if surface.is_mixed else ZERO
            result = self._gradient(partial(value_derivative, 1), in_variance)
            for j, change in changes.items():
                result[:, j] += self.averages.against([change], surface.in_column(j) * factor)[:, 0]
            return result

        return Quantity(
            self.averages.of(values), jacobian, lambda: self.averages.deviations(values)
        )

    def _constant_slope(self, changes: Mapping[int, Array], slope: float) -> Quantity:
        density = self.density

        def jacobian() -> Array:
            result = slope * density.jacobian()
            for j, change in changes.items():
                result[:, j] += change * density.value
            return result

        return Quantity(slope * density.value, jacobian, lambda: slope * density.deviations())

    def _of_derivative(self, order: int) -> Quantity:
        surface = self.surface
        values = surface.mean(order, surface.orders_ahead)

        @cache
        def jacobian() -> Array:
            in_variance = surface.mean(order + 2) if surface.is_mixed else ZERO
            return self._gradient(lambda of: of.mean(order + 1), in_variance)

        deviations = cache(lambda: self.averages.deviations(values))
        return Quantity(self.averages.of(values), jacobian, deviations)

    def _gradient(self, in_eta: Callable[[Surface], Array], twice_in_variance: Array) -> Array:
        """`in_eta` is linear in the surface, so a threshold's part of it comes from its own."""
        columns, layout, against = self.surface.columns, self.surface.layout, self.averages.against
        in_variances = (
            against(columns[layout.variances], twice_in_variance) / 2 if layout.n_variances else 0
        )
        result = layout.join(
            against(columns[layout.coefficients], in_eta(self.surface)), in_variances
        )
        for j, weight, part in self.surface.parts:
            result[:, j] = -weight * self.averages.of(in_eta(part))
        return result

    def _positive_mean(self) -> Array:
        mean = self.surface.mean(0)
        if (mean <= 0).any():
            raise ProbitmargError(
                f"An elasticity needs positive probabilities, but the {self.surface.link.name} "
                f"model gives 0 or less in {(mean <= 0).sum():,} rows. Use scale='difference'."
            )
        return mean
