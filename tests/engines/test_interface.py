"""What every engine promises."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import LINKS, jacobian, panel

DATA = panel(1, 48, 8, 1.0, 0.8, 0.8)
BARS = ["", "(1 | g)", "(1 + x | g)", "(1 + x || g)", "(1 | site/g)"]
PROPAGATED = ["(1 + x | site) + (1 | g)", "(1 | g) + (1 | site:kind)"]


def fitted(bars, link="probit", data=DATA):
    options = {"link": link, "cluster": "site", "offset": "dose", "freq_weights": "w"}
    return (pm.glmm if bars else pm.glm)(
        " + ".join(filter(None, ["y ~ x", bars])), data, **options
    ).fit()


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("bars", BARS)
def test_derivatives_are_those_of_the_value(bars, link):
    solution = fitted(bars, link).solution
    counts, point = np.arange(12) % 3, solution.params + 0.05

    def at(params):
        return solution.engine.evaluate(params, solution.state, counts)

    assert_allclose(at(point).gradient, jacobian(lambda x: at(x).value, point, 1e-3), atol=5e-3)
    assert_allclose(at(point).hessian, jacobian(lambda x: at(x).gradient, point, 1e-2), atol=3e-2)
    scores = solution.engine.scores(solution.maximum)
    assert_allclose(scores @ counts, at(solution.params).gradient, atol=2e-3)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("bars", PROPAGATED)
def test_propagation_has_the_gradient_of_its_value(bars, link):
    """Both are approximate, so they agree to a small part of a standard error."""
    solution = fitted(bars, link).solution
    counts, state = np.arange(12) % 3, solution.state

    def at(move):
        return solution.engine.evaluate(solution.params + solution.root @ move, state, counts)

    size = solution.root.shape[1]
    slopes = jacobian(lambda move: at(move).value, np.full(size, 0.1), 0.05)
    assert_allclose(at(np.full(size, 0.1)).gradient @ solution.root, slopes, atol=0.05)
    scores = solution.scores @ counts
    assert_allclose(scores, at(np.zeros(size)).gradient @ solution.root, atol=0.005)


@pytest.mark.parametrize("bars", BARS + PROPAGATED)
def test_counts_repeat_whole_units(bars):
    counts = np.arange(12) % 3
    drawn = np.repeat(range(12), counts)
    rows = pd.concat(
        DATA[DATA["site"] == old].assign(site=new, g=lambda d, new=new: d["g"] % 4 + 4 * new)
        for new, old in enumerate(drawn)
    )
    fresh = fitted(bars, data=rows)
    refit = fitted(bars).refitter("cluster").reweighted(counts)
    assert_allclose(refit, fresh.params, atol=(2e-3 if bars in BARS else 0.05) * fresh.bse.min())


@pytest.mark.parametrize("bars", BARS + PROPAGATED)
def test_nothing_that_follows_a_fit_changes_it(bars):
    fit = fitted(bars)
    before = pickle.dumps(fit.solution.maximum)
    first = fit.solution.engine.evaluate(fit.solution.params + 1, fit.solution.state)
    assert str(fit.summary()) and str(pm.diagnose(fit)) and pm.bootstrap(fit, 3, seed=0)
    assert not bars or len(fit.random_effects_frame()) >= 48
    assert pickle.dumps(fit.solution.maximum) == before
    assert (
        fit.solution.engine.evaluate(fit.solution.params + 1, fit.solution.state).value
        == first.value
    )
