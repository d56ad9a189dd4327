"""The constrained quadratic step, and the spherical rules."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from probitmarg.numerics.cone import constrained_step
from probitmarg.numerics.spheres import n_levels, spherical_rule


@given(seed=st.integers(0, 10_000), size=st.integers(1, 5), rank=st.integers(0, 5))
def test_the_step_meets_the_conditions_for_a_maximum(seed, size, rank):
    rng, (a, b) = np.random.default_rng(seed), np.tril_indices(size)
    changes = np.zeros((len(a) + 2, size, size))  # the last two arguments are free
    changes[range(len(a)), a, b] = changes[range(len(a)), b, a] = 1
    factor, design = rng.normal(size=(size, rank)), rng.normal(size=(len(a) + 6, len(changes)))
    information, gradient = design.T @ design, 5 * rng.normal(size=len(changes))
    step, dual = constrained_step(gradient, information, factor @ factor.T, changes)
    matrix = factor @ factor.T + np.tensordot(step, changes, 1)
    assert min(np.linalg.eigvalsh(matrix)[0], np.linalg.eigvalsh(dual)[0]) > -1e-9
    assert_allclose(gradient - information @ step, -(changes * dual).sum((1, 2)), atol=1e-4)
    assert abs((matrix * dual).sum()) < 1e-7
    assert not ((abs(values := np.linalg.eigvalsh(matrix)) > 1e-12) & (values < 1e-7)).any()


@pytest.mark.parametrize("dimension", [1, 2, 3, 4, 8])
def test_rules_have_the_moments_of_a_normal(dimension):
    direction = np.random.default_rng(0).normal(size=dimension)
    direction /= np.linalg.norm(direction)
    for level in (0, min(2, n_levels(dimension) - 1)):
        nodes, log_weights = spherical_rule(level, dimension)
        moments = np.exp(log_weights) @ (nodes @ direction)[:, None] ** np.arange(7)
        assert_allclose(moments[[0, 1, 2, 3, 5]], [1, 0, 1, 0, 0], atol=1e-12)
        allowed = 1e-10 if dimension < 3 else 0.03 if level else 0.3
        assert_allclose(moments[[4, 6]], [3, 15], rtol=allowed)
