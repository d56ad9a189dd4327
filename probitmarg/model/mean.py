"""The marginal mean m(η, v) = E[F(η + √v Z)] by numerical integration.

The trapezoid rule converges geometrically here, at a rate set by how far F stays analytic off the
real line. So the step follows from the link and v, and no setting can make it inaccurate.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from probitmarg.numerics.arrays import Array, chunks, pick
from probitmarg.numerics.interpolation import interpolate


class Distribution(Protocol):
    """What the integrals need of a link."""

    trapezoid_step: float

    def derivatives(self, eta: Array, order: int) -> Array: ...
    def log_cdf(self, eta: Array) -> Array: ...
    def log_sf(self, eta: Array) -> Array: ...
    def from_log_cdf(self, log_probability: Array) -> Array: ...
    def from_log_sf(self, log_probability: Array) -> Array: ...
    def hazard(self, eta: Array) -> Array: ...
    def reversed_hazard(self, eta: Array) -> Array: ...


_REACH = 8.0  # standard deviations; the normal mass beyond is 1e-15
_NORMAL_STEP = 0.6  # on the normal density alone the error is 2 exp(−2π²/step²), or 3e-24
_GRID_STEP = 1 / 96  # a cubic's error is about step⁴/40 of the fourth derivative, or 3e-10
_MAX_GRID_RANGE = 400.0  # of η; a wider table would have over 40,000 points


def integrated_mean(link: Distribution, eta: Array, variance: Array, order: int) -> Array:
    """m and its derivatives in η up to the given order: shape (order + 1, rows)."""
    if len(variance) == 1 and np.ptp(eta) < _MAX_GRID_RANGE:
        return _tabulated_mean(link, eta, float(np.sqrt(variance[0])), order)

    def integrate(eta: Array, spread: Array, nodes: Array) -> Array:
        return link.derivatives(eta[:, None] + spread[:, None] * nodes, order) @ _weights(nodes)

    return _row_by_row(integrate, link, eta, variance)


def integrated_link_scale(link: Distribution, eta: Array, variance: Array) -> Array:
    """F⁻¹(m) and its derivatives in η and in v: shape (3, rows)."""

    def integrate(eta: Array, spread: Array, nodes: Array) -> Array:
        result = np.empty((3, len(eta)))
        for upper in (False, True):
            rows = (eta > 0) == upper
            result[:, rows] = _tail_link_scale(link, eta[rows], pick(spread, rows), nodes, upper)
        return result

    step = 4 * _GRID_STEP
    if len(variance) > 1 or np.ptp(eta) / step > len(eta):
        return _row_by_row(integrate, link, eta, variance)
    grid = _grid_over(eta, step)
    return interpolate(_row_by_row(integrate, link, grid, variance), grid[0], step, eta)


def rough_rule(trapezoid_step: float, spread: float) -> tuple[Array, Array]:
    """Nodes and weights for a normal mean of products of F, to about 1e-9."""
    step = min(_NORMAL_STEP, 1.2 * trapezoid_step / max(spread, 0.1))
    nodes = step * np.arange(-np.ceil(6 / step), np.ceil(6 / step) + 1)
    return nodes, _weights(nodes)


def _nodes(link: Distribution, spread: float) -> Array:
    step = min(_NORMAL_STEP, link.trapezoid_step / spread)
    # An exponential tail of F moves the integrand's mass by up to √v standard deviations.
    half = int(np.ceil((_REACH + min(spread, 4)) / step))
    return step * np.arange(-half, half + 1)


def _weights(nodes: Array) -> Array:
    density = np.exp(-(nodes**2) / 2)
    return density / density.sum()


def _grid_over(eta: Array, step: float) -> Array:
    return step * np.arange(np.floor(eta.min() / step) - 2, np.ceil(eta.max() / step) + 3)


def _row_by_row(
    integrate: Callable[[Array, Array, Array], Array],
    link: Distribution,
    eta: Array,
    variance: Array,
) -> Array:
    spread = np.sqrt(np.maximum(variance, 1e-14))
    eta = np.broadcast_to(eta, max(len(eta), len(spread)))
    nodes = _nodes(link, spread.max())
    parts = chunks(len(eta), 16_384 // len(nodes))
    return np.hstack([integrate(eta[rows], pick(spread, rows), nodes) for rows in parts])


def _tabulated_mean(link: Distribution, eta: Array, spread: float, order: int) -> Array:
    nodes = _nodes(link, spread)
    spacing = spread * (nodes[1] - nodes[0])
    if spacing < _GRID_STEP:
        step, grid = _GRID_STEP, _grid_over(eta, _GRID_STEP)
        at_nodes = link.derivatives(grid[:, None] + spread * nodes, order)
    else:
        # With the nodes on grid points, F is evaluated once per point and not once per pair.
        stride = int(spacing / _GRID_STEP)
        step, margin = spacing / stride, stride * (len(nodes) // 2)
        grid = _grid_over(eta, step)
        wide = link.derivatives(grid[0] + step * np.arange(-margin, len(grid) + margin), order)
        at_nodes = sliding_window_view(wide, 2 * margin + 1, axis=-1)[..., ::stride]
    table = np.einsum("ogk,k->og", at_nodes, _weights(nodes))
    result = interpolate(table, grid[0], step, eta)
    result[0].clip(0, 1, out=result[0])
    return result


def _tail_link_scale(
    link: Distribution, eta: Array, spread: Array, nodes: Array, upper: bool
) -> Array:
    """Integrate the smaller tail in logs, around its peak, so that F⁻¹ is right however far out."""
    log_tail = link.log_sf if upper else link.log_cdf

    def log_slope(point: Array) -> Array:
        return -link.hazard(point) if upper else link.reversed_hazard(point)

    peak, width = np.zeros_like(eta), np.minimum(2 * np.abs(spread * log_slope(eta)), 4096)
    while width.max(initial=0) > 0.5:
        width /= 2
        peak += width * np.sign(spread * log_slope(eta + spread * peak) - peak)
    z = peak[:, None] + nodes
    point = eta[:, None] + spread[:, None] * z
    log_terms = log_tail(point) - z**2 / 2
    top = log_terms.max(1)
    terms = np.exp(log_terms - top[:, None])
    total = terms.sum(1)
    log_mean = top + np.log(total * (nodes[1] - nodes[0]) / np.sqrt(2 * np.pi))
    value = link.from_log_sf(log_mean) if upper else link.from_log_cdf(log_mean)
    slopes = terms * log_slope(point) / (total * log_slope(value))[:, None]
    return np.array([value, slopes.sum(1), (slopes * z).sum(1) / (2 * spread)])
