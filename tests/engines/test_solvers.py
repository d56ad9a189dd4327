"""The parts of the propagation engine, against dense algebra and grids."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import probitmarg as pm
from probitmarg.engines.propagation.graph import Graph
from probitmarg.engines.propagation.partitions import partitions_of
from probitmarg.engines.propagation.smoothed import smoothed
from probitmarg.engines.propagation.solvers import Direct, Iterative
from tests.support import LINKS, brute_mean

BARS = [
    "(1 | a) + (1 | b)",
    "(1 + x | a) + (1 + x | b) + (1 | c)",
    "(1 + x | c/a/b)",
    "(1 + x | c/a) + (1 | b)",
    "(1 | c) + (1 + x | c:a) + (1 | c:b)",
    "(1 | c:a) + (1 | c:b)",
]


def dense_case(bars, seed, n_rows, sizes):
    """A graph, a precision for each cell, and the dense precision of all the effects."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({x: rng.integers(size, size=n_rows) for x, size in sizes.items()})
    data = data.assign(x=rng.normal(size=n_rows), y=rng.integers(2, size=n_rows))
    graph = Graph(pm.glmm(f"y ~ x + {bars}", data).problem)
    loadings = graph.columns * rng.uniform(0.2, 0.6, graph.size)
    slots, dense = graph.slots(graph.levels), np.eye(graph.n_effects)
    for row, cell in enumerate(graph.cell):
        dense[np.ix_(slots[:, cell], slots[:, cell])] += np.outer(*[loadings[:, row]] * 2)
    return graph, graph.by_cell(loadings[:, None] * loadings), dense


@pytest.mark.parametrize("bars", BARS)
@settings(max_examples=4)
@given(seed=st.integers(0, 1000))
def test_the_direct_solver_inverts_the_precision(bars, seed):
    graph, precision, dense = dense_case(bars, seed, 150, {"a": 7, "b": 4, "c": 5})
    normal, covariance = Direct(graph).normal(precision, ()), np.linalg.inv(dense)
    slots = graph.slots(graph.levels)
    assert_allclose(normal.cells, covariance[slots[:, None], slots], atol=1e-12)
    assert_allclose(normal.inverse(np.eye(len(dense))), covariance, atol=1e-12)
    assert normal.log_pivots.sum() == pytest.approx(np.linalg.slogdet(dense)[1])
    for level, blocks in zip(graph.levels, normal.clusters, strict=True):
        own = level.slots(np.arange(level.size))
        assert_allclose(blocks, covariance[own[:, None], own], atol=1e-12)


@pytest.mark.parametrize("bars", [BARS[0], BARS[1], "(1 | a) + (1 | a:c) + (1 + x | b)"])
def test_the_iterative_solver_is_close_where_clusters_meet_at_random(bars):
    graph, precision, dense = dense_case(bars, 0, 3000, {"a": 200, "b": 100, "c": 3})
    solver, covariance, slots = Iterative(graph), np.linalg.inv(dense), graph.slots(graph.levels)
    normal = solver.normal(precision, (), rounds=8)
    assert np.abs(normal.cells - covariance[slots[:, None], slots]).mean() < 0.002
    assert normal.log_pivots.sum() == pytest.approx(np.linalg.slogdet(dense)[1], abs=1)
    vector = np.cos(np.arange(len(dense)))
    assert_allclose(solver.solve(normal, dense.dot, vector, 1e-10), covariance @ vector, atol=1e-8)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("event", [0, 1])
def test_a_smoothed_row_is_the_log_of_the_marginal_mean(link, event):
    rng = np.random.default_rng(0)
    variance = np.append(0, rng.lognormal(-1, 2, 200).clip(max=30))
    mean = rng.uniform(-2.5, 1.2, len(variance)) * np.sqrt(1 + variance)
    below, at, above = (
        np.log(abs(1 - event - brute_mean(link, mean + step, variance)))
        for step in (-1e-3, 0, 1e-3)
    )
    value, slope, curvature = smoothed(link)(np.full(len(mean), event), mean, variance)
    assert_allclose(value, at, atol=1e-4)
    assert_allclose(slope, (above - below) / 2e-3, rtol=5e-4)
    assert_allclose(curvature, (2 * at - above - below) / 1e-6, rtol=3e-3, atol=1e-5)


@pytest.mark.parametrize("bars", ["(1 | c/a/b)", "(1 | a) + (1 | b)", BARS[4]])
def test_each_pair_of_rows_is_corrected_once_with_all_that_it_shares(bars):
    graph = dense_case(bars, 0, 150, {"a": 3, "b": 4, "c": 2})[0]
    clusters = np.array([level.cluster[graph.cell] for level in graph.levels])
    n_shared = np.repeat(
        clusters[:, :, None] == clusters[:, None], [x.dimension for x in graph.levels], 0
    ).sum(0)
    counted = np.zeros((len(graph.columns) + 1, graph.size, graph.size), int)
    for each in partitions_of(graph):
        sets = np.repeat(range(each.size), np.diff(each.bounds))
        for coefficient, codes in [(1, sets), *each.subsets, (each.singles, each.rows)]:
            counted[len(each.lines)][np.ix_(each.rows, each.rows)] += coefficient * (
                codes[:, None] == codes
            )
    expected = (n_shared == np.arange(len(counted))[:, None, None]) & ~np.eye(
        graph.size, dtype=bool
    )
    assert (counted[1:] == expected[1:]).all()
