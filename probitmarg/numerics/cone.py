"""The maximum of a concave quadratic, some of whose arguments must form a covariance matrix."""

import numpy as np

from probitmarg.numerics.arrays import Array

_LEAST_BARRIER = 1e-11  # relative to the sizes of M and Λ; much less would be lost to rounding
_MAX_STEPS = 300  # it takes about 30


def constrained_step(
    gradient: Array, information: Array, matrix: Array, changes: Array
) -> tuple[Array, Array]:
    """The x that maximises g′x − x′Hx/2 while M(x) = matrix + Σ x_j changes_j is semi-definite.

    Also Λ, by which the constraint holds x back: g − Hx = −(tr Λ changes_j)_j.

    The problem is convex. This is a primal–dual interior-point method: Newton's steps on that
    equation and on MΛ = μI, with μ falling to zero.
    """
    free = np.linalg.solve(information, gradient)
    if np.linalg.eigvalsh(matrix + np.tensordot(free, changes, 1))[0] > 0:
        return free, 0 * matrix
    size, flat = len(matrix), changes.reshape(len(changes), -1)
    x = np.linalg.lstsq(flat.T, 0.1 * (np.diag(np.diag(matrix) + 0.1)).ravel(), None)[0]
    dual = np.eye(size) * (1 + np.abs(gradient - information @ x)[flat.any(1)].max())
    centring = 0.3
    for _ in range(_MAX_STEPS):
        current = matrix + np.tensordot(x, changes, 1)
        barrier, residual = (current * dual).sum() / size, gradient - information @ x
        if barrier < _LEAST_BARRIER * (1 + current.max()) * (1 + dual.max()):
            break
        inverse = np.linalg.inv(current)
        aim = centring * barrier * inverse
        curvature = flat @ (inverse @ changes @ dual).reshape(flat.shape).T
        step = np.linalg.solve(information + curvature, residual + flat @ aim.ravel())
        change = np.tensordot(step, changes, 1)
        dual_change = aim - dual - inverse @ change @ dual
        dual_change = (dual_change + dual_change.T) / 2
        length = min(_reach(current, change), _reach(dual, dual_change))
        x, dual = x + length * step, dual + length * dual_change
        centring = max((1 - length) ** 2, 0.03)
    # In each direction either M or Λ is on its way to zero. Where M is, it is put there.
    values, axes = np.linalg.eigh(matrix + np.tensordot(x, changes, 1))
    left = values * (values < np.einsum("aj,ab,bj->j", axes, dual, axes))
    return x - np.linalg.lstsq(flat.T, (axes * left @ axes.T).ravel(), None)[0], dual


def _reach(matrix: Array, change: Array) -> float:
    """The share of a change, at most 1, that leaves a matrix safely positive definite."""
    values, axes = np.linalg.eigh(matrix)
    whitening = axes / np.sqrt(np.maximum(values, 1e-300))
    return 0.95 / max(-np.linalg.eigvalsh(whitening.T @ change @ whitening)[0], 0.95)
