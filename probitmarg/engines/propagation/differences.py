"""The last work on a maximum: finite differences, with the sites moving too.

Differences of the gradient give the observed information. Differences of the value give the part of
its slope that the gradient leaves out, by holding the sites fixed. That part would be zero if the
likelihood were exact, so the step that it asks for both improves the estimates and gauges their
error.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from probitmarg.engines.propagation.curvature import linear_information
from probitmarg.engines.propagation.likelihood import Levels, Likelihood
from probitmarg.engines.propagation.sites import Sites, Sweep, propagate
from probitmarg.engines.propagation.solvers import Solver
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.runtime import progress

_CURVED = 0.004  # the largest relative step in a parameter, and about the error of a difference
_SETTLED = 0.1  # of the step: how near the sites come to their fixed point
_SAME_INFORMATION = 0.015  # a relative difference in a variance, and so half as much in an error
_LEAST_INFORMATION = 0.02  # relative to the approximate one, along a ridge that is all but flat


@dataclass(frozen=True)
class Measured:
    """Along some axes (P, r), on which the approximate information is I."""

    axes: Array
    information: Array  # (r, r)
    gradient: Array  # (r,)
    slope: Array  # (r,): of the value
    scales: Array  # (P,): the change in each parameter that would change the information greatly
    sites: Sites

    @property
    def step(self) -> Array:
        """To the value's maximum; or less far along a flat ridge, which may be curved."""
        step = self.axes @ np.linalg.solve(self.information, self.slope)
        return step / max(1, (np.abs(step) / np.maximum(0.05 * self.scales, 1e-300)).max())

    @property
    def gap(self) -> float:
        """The most that any estimate differs there from the gradient's zero, in standard errors."""
        left_out = self.slope - self.gradient
        return float(np.sqrt(left_out @ np.linalg.solve(self.information, left_out)))

    @property
    def is_stale(self) -> bool:
        """Whether the information would be noticeably different after the step."""
        return bool((np.abs(self.step) > 3 * _CURVED * self.scales).any())

    def hessian(self, approximate: Array) -> Array:
        """It stays approximate only for parameters that are held at zero."""
        inverse = np.linalg.pinv(self.axes)
        excess = self.information + self.axes.T @ approximate @ self.axes
        return approximate - inverse.T @ excess @ inverse


def measure(
    likelihood: Likelihood, solver: Solver, levels: Levels, root: Array, point: Array, sites: Sites
) -> Measured:
    """`root` is that of the approximate inverse information, triangular with β first.

    The linear model's information on the coefficients is cheap. It is likeliest to be wrong about
    their scale and the intercept, so it is checked along a blend of those, and if right there,
    kept.
    """
    layout, design = likelihood.layout, likelihood.graph.rows.design[likelihood.layout.fixed]
    beta, n_fixed, size, axes = layout.fixed, layout.fixed.stop, root.shape[1], root.copy()
    if n_fixed > 1:
        probes = np.linalg.solve(root[beta, beta], np.transpose([point[beta], design.mean(1)]))
        probes /= np.maximum(np.linalg.norm(probes, axis=0), 1e-300)
        blend = probes @ [[1], [np.copysign(1, probes[:, 0] @ probes[:, 1])]]
        axes[:, beta] = root[:, beta] @ np.linalg.qr(blend, "complete")[0]
    errors, spread = (
        np.linalg.norm(root, axis=1).clip(max=0.3),
        np.linalg.norm(point[layout.variances]),
    )
    lengths = np.linalg.norm(likelihood.sigma.factor(point[layout.variances]), axis=1)
    scales = layout.join(np.hypot(1, spread) / 2, lengths[likelihood.sigma.entries[0]]) + errors
    cuts = layout.thresholds
    in_widths = np.diff(axes[cuts], axis=0) / np.diff(point[cuts])[:, None]
    relative = np.vstack([axes / np.maximum(scales, 1e-300)[:, None], in_widths])
    steps = np.minimum(_CURVED / np.abs(relative).max(0), 1)

    def sweep_at(params: Array, start: Sites, step: float) -> Sweep:
        return propagate(likelihood.setting(params, solver), start, _SETTLED * step)

    def figures(params: Array, sweep: Sweep) -> tuple[float, Array]:
        totals = likelihood.totals(params, likelihood.terms(sweep, levels))
        return totals.value, likelihood.gradient(params, totals) @ axes

    sweep = sweep_at(point, sites, steps.min())
    sites, (value, gradient) = sweep.sites(), figures(point, sweep)
    columns = design.T @ axes[beta, beta]
    working = np.zeros((0, 0))
    if n_fixed:
        working = linear_information(sweep.approximation, columns, likelihood.times(None), 3e-3)[0]
    del sweep, columns
    information, slope = np.pad(working, (0, size - n_fixed)), gradient.copy()
    known = np.zeros(size, bool)

    def measure_along(chosen: Iterable[int]) -> None:
        for at in progress(chosen, "Standard errors", "parameter"):
            step = steps[at]
            moved = point + step * axes[:, at]
            new_value, new_gradient = figures(moved, sweep_at(moved, sites, step))
            fall = (gradient - new_gradient) / step
            slope[at] = (new_value - value) / step + step * fall[at] / 2
            information[at] = information[:, at] = np.where(
                known, (fall + information[at]) / 2, fall
            )
            known[at] = True

    measure_along([0, *range(max(n_fixed, 1), size)])
    if np.abs(information[beta, beta] - working).max(initial=0) > _SAME_INFORMATION:
        measure_along(range(1, n_fixed))
    values, vectors = np.linalg.eigh(information)
    return Measured(
        axes, vectors * values.clip(_LEAST_INFORMATION) @ vectors.T, gradient, slope, scales, sites
    )
