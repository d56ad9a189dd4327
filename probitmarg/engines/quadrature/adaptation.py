"""Where each cluster's nodes go, and how many it needs.

Small matrices keep the cluster on their last axis, so that NumPy's inner loops are long. A
placement is an affine map of shape (q, 1 + q, C) from a rule's (1, z) to the random effects u.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probitmarg.numerics.arrays import Array
from probitmarg.numerics.hermite import ORDERS, TOP_LEVEL, level_for
from probitmarg.numerics.stacks import cholesky, inverse_root, times

# A rough mode costs nodes and never accuracy, because the rule checks its own error.
_MODE_TOLERANCE = 0.15  # posterior standard deviations
_STEADY_LEVEL = 10  # 34 nodes, which reach seven standard deviations
_MAX_MODE_STEPS = 80
_SAME_GROWTH, _MIDDLE_LEVEL = 1.6, 5  # these affect only the time

LogDensity = Callable[[Array], tuple[Array, Array, Array]]


@dataclass
class Adaptation:
    """What one pass over the clusters hands on to the next."""

    mode: Array  # (q, G)
    shape: Array  # (q, 1 + q, G): the posterior's mean and spread, relative to the Laplace ones
    root: Array  # (q, q, G): of the Laplace covariance, or NaN before the first pass
    level: Array  # (G,)
    error: Array  # (G,) in the log-likelihood
    copies: Array  # (G,): how many identical clusters each one stands for

    @classmethod
    def initial(cls, dimension: int, copies: Array, level: int) -> Adaptation:
        n_clusters = len(copies)
        shape = np.repeat(np.eye(dimension, 1 + dimension, 1)[..., None], n_clusters, axis=2)
        mode = np.zeros((dimension, n_clusters))
        return cls(
            mode,
            shape,
            np.nan * shape[:, 1:],
            np.full(n_clusters, level),
            np.zeros(n_clusters),
            copies,
        )

    def copy(self) -> Adaptation:
        return Adaptation(*(array.copy() for array in vars(self).values()))

    def place(self, clusters: Array, log_density: LogDensity) -> Array:
        """Find the modes, and return the placement."""
        mode, root = find_mode(log_density, self.mode.take(clusters, -1))
        if (level := self.level[clusters]).max() >= _STEADY_LEVEL:
            # Such a posterior has a cliff, near which the curvature says little about its spread.
            before = self.root.take(clusters, -1)
            root = np.where((level >= _STEADY_LEVEL) & np.isfinite(before[0, 0]), before, root)
        self.mode[:, clusters], self.root[..., clusters] = mode, root
        placement = times(root, self.shape.take(clusters, -1))
        placement[:, 0] += mode
        return placement

    def learn(self, clusters: Array, level: int, moments: Array, residual: Array) -> None:
        """Take in a pass: the posterior moments of (1, z), and the residuals of Stein's identities.

        The exact integral does not depend on where the nodes are centred or how they are scaled.
        The residuals are the rule's derivatives in those two, so they measure its error for free.
        """
        mean = moments[1:, 0]
        spread = moments[1:, 1:] - mean[:, None] * mean
        damped = 0.95 * spread + 0.05 * np.eye(len(mean))[..., None]
        shape = self.shape.take(clusters, -1)
        shape[:, 0] += times(shape[:, 1:], mean[:, None])[:, 0]
        shape[:, 1:] = times(shape[:, 1:], cholesky(damped, 1e-6))
        self.shape[..., clusters] = shape
        self.level[clusters] = level
        residual[:, 1:] /= 2
        self.error[clusters] = np.sqrt((residual**2).sum((0, 1)) / (4 * ORDERS[level]))

    def rescale(self, growth: float) -> None:
        """For other variances, which need rules of about this many times the order."""
        if not 1 / _SAME_GROWTH < growth < _SAME_GROWTH:
            levels = np.searchsorted(ORDERS, ORDERS[self.level] * growth)
            least = np.minimum(self.level, _MIDDLE_LEVEL)
            self.level = levels.clip(least, TOP_LEVEL[len(self.mode)])

    def refine(self, tolerance: float | Array) -> Array:
        """Raise the level of clusters whose error is too large, and return which those were."""
        top = TOP_LEVEL[len(self.mode)]
        is_coarse = (self.error > tolerance) & (self.level < top)
        coarse = np.flatnonzero(is_coarse)
        own = tolerance if isinstance(tolerance, float) else tolerance[coarse]
        self.level[coarse] = np.minimum(level_for(self.level[coarse], self.error[coarse], own), top)
        return is_coarse


def find_mode(log_density: LogDensity, mode: Array) -> tuple[Array, Array]:
    """Maximise many concave functions at once, by damped Newton steps.

    `log_density` returns values (C,), gradients (q, C) and negated Hessians (q, q, C).
    """
    current, damping = log_density(mode), np.ones(mode.shape[1])
    for _ in range(_MAX_MODE_STEPS):
        value, gradient, information = current
        root = inverse_root(information)
        whitened = (root * gradient[:, None]).sum(0) * damping
        step = (root * whitened).sum(1)
        if not (whitened**2).sum(0).max() > _MODE_TOLERANCE**2:
            break
        step /= np.maximum(1, np.abs(step).max(0) / 3)
        trial = log_density(mode + step)
        better = trial[0] >= value - 1e-6
        if better.all():
            mode, current, damping = mode + step, trial, np.minimum(4 * damping, 1)
        else:
            mode, damping = mode + step * better, np.minimum(np.where(better, 4, 0.2) * damping, 1)
            value, gradient, information = map(np.where, [better] * 3, trial, current, strict=True)
            current = value, gradient, information
    return mode + step, root


def log_determinant(placement: Array) -> Array:
    """The log volume that each placement gives to one unit of z."""
    linear = placement[:, 1:]
    if len(linear) == 1:
        return np.log(linear[0, 0])
    return np.log(np.abs(np.linalg.det(np.moveaxis(linear, -1, 0))))
