"""A row's log-likelihood when its predictor is normal: log m(c, v), or log(1 − m(c, v))."""

from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from probitmarg.engines.rows import TICKS, RowModel, horner, row_likelihood
from probitmarg.model.links import LogConcaveLink, Probit, get_link
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.interpolation import cubic_pieces

_N_LEVELS = 128  # of the variance; between them a row's value is right to 1e-4, and mostly 1e-5
_LEVELS = np.sin(np.linspace(0, np.pi / 2, _N_LEVELS + 1)) ** 2  # closest together at both ends
_STEPS, _REACH = 32, 24  # per unit of the scaled predictor, and in all
_N_KNOTS = 81  # where the integrals are done, closest together near 0


class Smoothed(Protocol):
    def __call__(self, outcome: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        """The value, its slope in the mean, and minus its curvature. Rows are on the last axis."""


@cache
def smoothed(link_name: str) -> Smoothed:
    return _probit if link_name == Probit.name else _Table(get_link(link_name))


@dataclass(frozen=True)
class SmoothedRows:
    """The same for a model's outcomes at given parameters, which may be ordinal."""

    model: RowModel
    params: Array

    def __call__(self, outcome: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
        """With thresholds, a fourth result is the slope in the category's width."""
        binary, top = smoothed(self.model.link.name), self.model.layout.n_thresholds
        if not top:
            return binary(outcome, mean, variance)
        # The probability is the smaller tail from one threshold, less that from the other.
        half, is_middle = np.pad(self.model.widths(self.params), 1)[outcome] / 2, outcome % top > 0
        side = np.where(is_middle, mean < 0, outcome == top)
        shift = np.where(side, half, -half)
        value, g, h = binary(side, mean + shift, variance)
        inner_value, inner_g, inner_h = binary(side, mean - shift, variance)
        ratio = is_middle * np.exp(np.minimum(inner_value - value, -1e-14))
        share = 1 - ratio
        slope = (g - ratio * inner_g) / share
        bend = (g * g - h - ratio * (inner_g * inner_g - inner_h)) / share
        in_width = is_middle * np.abs(g + ratio * inner_g) / (2 * share)
        return value + np.log(share), slope, slope * slope - bend, in_width


def _probit(outcome: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    table, scale = row_likelihood(Probit.name), TICKS / np.sqrt(1 + variance)
    return _per_unit(table.derivatives(mean * scale, table.origins(outcome)), scale)


def _per_unit(terms: tuple[Array, Array, Array], scale: Array) -> tuple[Array, Array, Array]:
    value, slope, bend = terms
    slope *= scale
    bend *= -2 * scale**2
    return value, slope, bend


class _Table:
    """Cubics in x = c√(1 − t), at levels of t = v/(v + the link's latent variance).

    On that scale m changes only slowly with t, from F at 0 to a normal distribution at 1.
    """

    def __init__(self, link: LogConcaveLink) -> None:
        self._latent = link.latent_variance
        knots = np.sinh(np.linspace(-1, 1, _N_KNOTS) * np.arcsinh(_REACH))
        on_link_scale = [
            link.link_scale(knots / np.sqrt(1 - t), np.array([self._latent * t / (1 - t)]))[0]
            for t in _LEVELS[:-1]
        ]
        normal = knots / np.sqrt(self._latent)
        tail = special.log_ndtr(-np.abs(normal))
        on_link_scale.append(np.where(normal < 0, link.from_log_cdf(tail), link.from_log_sf(tail)))
        grid = np.arange(-_REACH * _STEPS - 1, _REACH * _STEPS + 3) / _STEPS
        eta = CubicSpline(knots, on_link_scale, axis=1)(grid)
        pieces = cubic_pieces(np.array([link.log_sf(eta), link.log_cdf(eta)]))
        # Beyond the ends, the pieces go on as lines or parabolas.
        pieces[3][..., [0, -1]] = 0
        pieces[2][..., [0, -1]] = pieces[2][..., [0, -1]].clip(max=0)
        self._width = pieces.shape[-1]
        self._pieces = pieces[:, :, :-1].reshape(4, -1)
        self._changes = np.diff(pieces, axis=2).reshape(4, -1)

    def __call__(self, outcome: Array, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
        total = variance + self._latent
        t = variance / total
        level = (
            (np.arcsin(np.sqrt(t)) * (2 * _N_LEVELS / np.pi)).astype(np.intp).clip(0, _N_LEVELS - 1)
        )
        share = (t - _LEVELS.take(level)) / np.diff(_LEVELS).take(level)
        scale = _STEPS * np.sqrt(self._latent / total)
        ticks = mean * scale
        whole = np.floor(ticks).clip(-_REACH * _STEPS, _REACH * _STEPS)
        ticks -= whole
        whole += (outcome * float(_N_LEVELS) + level) * self._width + _REACH * _STEPS
        index, coefficients = whole.astype(np.intp), []
        for piece, change in zip(self._pieces, self._changes, strict=True):
            coefficient = change.take(index, mode="clip")
            coefficient *= share
            coefficient += piece.take(index, mode="clip")
            coefficients.append(coefficient)
        return _per_unit(horner(coefficients, ticks), scale)
