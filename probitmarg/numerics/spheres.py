"""Rules for the mean over a standard normal vector, as radii times directions.

A product of Gauss–Hermite rules has 4^d nodes at the least. Here the squared radius has a
Gauss–Laguerre rule, and the directions are spread evenly over the sphere. In one dimension that is
the Gauss–Hermite rule, and in two it is as exact.
"""

from functools import cache

import numpy as np
from scipy.special import roots_genlaguerre

from probitmarg.numerics.arrays import Array

_RADII = (2, 3, 4, 6, 9, 14, 22, 35, 56, 90)  # n of them are exact to degree 4n − 1
_MOST_LINES = 700  # spreading them takes a time that grows as the square
_FARTHEST = 14.0  # beyond the typical radius; a posterior with a heavy tail has mass out to here
_REPULSION_STEPS = 150


def n_levels(dimension: int) -> int:
    """Each level is finer than the last, in its directions too."""
    return sum(_n_lines(level, dimension) <= _MOST_LINES for level in range(len(_RADII)))


@cache
def spherical_rule(level: int, dimension: int) -> tuple[Array, Array]:
    """Nodes (K, d) and log weights (K,). Their mean is 0 and their covariance I."""
    half_squares, weights = roots_genlaguerre(_RADII[level], dimension / 2 - 1)
    radii = np.sqrt(2 * half_squares)
    near = radii < np.sqrt(dimension) + _FARTHEST
    lines = _lines(_n_lines(level, dimension), dimension)
    directions = np.vstack([lines, -lines])
    nodes = (radii[near, None, None] * directions).reshape(-1, dimension)
    shares = weights[near] / weights[near].sum() / len(directions)
    return nodes, np.log(np.repeat(shares, len(directions)))


def _n_lines(level: int, dimension: int) -> int:
    if dimension <= 2:
        return 1 if dimension == 1 else 2 * _RADII[level]
    # The first level is nearly exact to degree 5, which is what a gradient needs most.
    return round(dimension * (dimension - 1) * 2.3**level)


def _lines(count: int, dimension: int) -> Array:
    """Unit vectors (count, d) whose lines through the origin lie far apart.

    The sum of (x′y)^t over all pairs is least when they integrate polynomials of degree t exactly.
    """
    if dimension <= 2:
        angles = np.pi * np.arange(count) / count
        return np.column_stack([np.cos(angles), np.sin(angles)])[:, :dimension]
    power = 2 * max(2, int((count / (dimension - 1)) ** (1 / (dimension - 1)) + 1))
    lines = _unit(np.random.default_rng(0).normal(size=(count, dimension)))
    for _ in range(_REPULSION_STEPS):
        cosines = lines @ lines.T
        squares = cosines * cosines
        for _ in range(power // 2 - 1):
            cosines *= squares
        push = cosines @ lines
        outward = (push * lines).sum(1, keepdims=True)
        lines = _unit(lines - 0.5 * (push - outward * lines) / outward)
    return lines @ np.linalg.inv(np.linalg.cholesky(lines.T @ lines * dimension / count)).T


def _unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
