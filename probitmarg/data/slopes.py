"""Derivatives of terms that can only be evaluated: splines, users' functions, and arithmetic.

Shapes: a term has k columns, and is evaluated on n rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probitmarg.errors import ProbitmargError
from probitmarg.numerics.arrays import Array

Term = Callable[[Array | slice, Array], Array]  # some rows and their x, to values (k, n)

_STEP = 2e-6  # in standard deviations: about the cube root of rounding, as central differences want
_LEAST_STEP = 1e-13  # relative to x: some hundreds of floats apart
_ROUNDING = 1e-13  # relative, in a term's value: a few hundred operations' worth
_STRAIGHT = 2e-4  # the most that two one-sided slopes may differ, relative to their mean
_SHRINK, _MAX_SHRINKS = 16, 5  # a millionth of the step in all, which is where rounding takes over
_FAR = 30  # standard deviations from the origin, beyond which powers nearly cancel one another


class Span(NamedTuple):
    """The range of a variable in the fitted rows."""

    least: float
    most: float
    deviation: float


class _Difference(NamedTuple):
    slope: Array  # (k, n)
    gentler: Array  # (k, n): the smaller of the two one-sided slopes
    noise: Array  # (n,): what rounding alone could add to a slope
    rough: Array  # (n,): whether the term bends too sharply for this step


def slope_of(term: Term, x: Array, span: Span) -> tuple[Array, Array]:
    """The term's slopes (k, n), and the rows where they are infinite.

    Where a difference is rough, its step shrinks. What the slope then does tells three cases apart.
    It settles where the term only bends sharply, as a log does near zero. It grows as fast as the
    step shrinks at a jump, which adds nothing to a slope. It grows more slowly where the slope is
    infinite, as a square root's is at zero.
    """
    reach = max(abs(span.least), abs(span.most))
    step = max(_STEP * span.deviation, _LEAST_STEP * reach) or _STEP
    first = _difference(term, slice(None), x, span, step)
    slope, rows, growth = first.slope, np.flatnonzero(first.rough), np.zeros(len(x))
    for _ in range(_MAX_SHRINKS):
        step /= _SHRINK
        rows = rows[step > np.abs(x[rows]) * _LEAST_STEP / 100]
        if not len(rows):
            break
        finer = _difference(term, rows, x[rows], span, step)
        before, after = (np.abs(each).max(0) for each in (slope[:, rows], finer.slope))
        growth[rows] = np.where(finer.rough, after / np.maximum(before, 1e-300), 0)
        slope[:, rows] = finer.slope
        rows = rows[finer.rough]
    jumps = growth > 0.9 * _SHRINK
    slope = np.where(jumps, first.gentler, slope)
    if reach > _FAR * span.deviation > 0:
        slope = _without_noise(term, x, span, slope, first.noise)
    return slope, (growth > 1.2) & ~jumps


def _difference(term: Term, rows: Array | slice, x: Array, span: Span, step: float) -> _Difference:
    """The slope of the parabola through three points near x."""
    # Splines end at the edges of the data, so the three points move inwards there.
    shift = (x < span.least + step).astype(float) - (x > span.most - step)
    points = [x + step * (shift + side) for side in (-1, 0, 1)]
    low, middle, high = (term(rows, point) for point in points)
    left = (middle - low) / (points[1] - points[0])
    right = (high - middle) / (points[2] - points[1])
    slope, bend = (left + right) / 2, right - left
    steepest = np.abs(slope).max(0)
    # The second part is for terms that round x itself, as standardize(x**3) in effect does.
    noise = (_ROUNDING * np.abs(middle).max(0) + 1e-15 * np.abs(x) * steepest) / step
    rough = np.abs(bend).max(0) > _STRAIGHT * steepest + noise
    gentler = np.where(np.abs(left) < np.abs(right), left, right)
    return _Difference(slope - shift * bend, gentler, noise, rough)


def _without_noise(term: Term, x: Array, span: Span, slope: Array, noise: Array) -> Array:
    """Slopes from five widely spaced points, where those differ from these by rounding alone.

    The columns of a cubic in calendar year cancel to ten digits, so their slopes need all sixteen.
    This rule is exact up to quartics, and its step is a power of two, so that x + step is exact.
    """
    step = 2.0 ** np.floor(np.log2(span.deviation / 4))
    try:
        near, far = (
            term(slice(None), x + each) - term(slice(None), x - each) for each in (step, 2 * step)
        )
    except ProbitmargError:
        return slope  # the term ends at the edges of the data
    wide = (8 * near - far) / (12 * step)
    # A term that is not a polynomial shows that in how far the rule's two parts are from a line.
    is_better = (np.abs(wide - slope) <= noise) & (
        np.abs(far - 2 * near) / step <= 1e-3 * np.abs(wide)
    )
    return np.where(is_better, wide, slope)
