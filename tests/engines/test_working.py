"""The linear mixed model behind the leverages, against dense matrices."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from probitmarg.engines.working import decorrelate


@given(seed=st.integers(0, 10**6), sizes=st.sampled_from([(6,), (6, 6), (12, 3), (8, 8, 8)]))
def test_decorrelated_rows_have_the_products_of_generalized_least_squares(seed, sizes):
    rng = np.random.default_rng(seed)
    clusters = [np.arange(24) // size for size in sizes]
    columns, loadings = rng.normal(size=(24, 3)), rng.normal(size=(len(sizes), 24))
    covariance = np.eye(24) + sum(
        np.outer(u, u) * np.equal.outer(g, g) for u, g in zip(loadings, clusters, strict=True)
    )
    expected = columns.T @ np.linalg.solve(covariance, columns)
    assert_allclose(decorrelate(columns, loadings, clusters), np.linalg.slogdet(covariance)[1])
    assert_allclose(columns.T @ columns, expected, atol=1e-10)
