"""What the quadrature leaves out to save time changes no answer."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import probitmarg as pm
from probitmarg.engines.base import Weighted
from probitmarg.engines.quadrature import copies, likelihood, straightening
from probitmarg.engines.quadrature.engine import State
from tests.support import assert_same, brute_nested_llf, jacobian, panel

DISCRETE = panel(0, 1500, 3, 1.2, 0.5).assign(
    x=lambda d: 1 * (d["x"] > 0), wt=lambda d: 1 + d["site"] % 3, grade=lambda d: d["y"] * d["w"]
)


def twice(setting, value, work):
    first = work()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*setting, value)
        return first, work()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + arm + (1 | g)", {}),
        ("y ~ x + (1 + x | g)", {"link": "logit", "cluster": "site"}),
        ("y ~ x + (1 | g)", {"freq_weights": "w"}),
        ("y ~ arm + (1 | g)", {"offset": "x"}),
        ("y ~ x + (1 | g)", {"survey": pm.Survey("wt")}),
        ("grade ~ x + (1 | g)", {"ordinal": True}),
    ],
)
def test_identical_clusters_are_integrated_once(formula, options):
    data = DISCRETE.sample(frac=0.9, random_state=0)
    once, each = twice((copies, "_FEW_ROWS"), np.inf, pm.glmm(formula, data, **options).fit)
    assert len(once.solution.state.adaptations[0].level) < 0.3 * each.n_groups
    assert once.llf == pytest.approx(each.llf, abs=1e-3)
    assert once.solution.lr_statistic == pytest.approx(each.solution.lr_statistic, abs=2e-3)
    assert_same(once.average_marginal_effects(), each.average_marginal_effects(), 1e-3)
    assert_allclose(once.random_effects_frame(), each.random_effects_frame(), atol=1e-3)
    assert_allclose(*(pm.bootstrap(fit, 2, seed=0).draws for fit in (once, each)), atol=2e-3)


def test_the_checks_count_every_copy():
    fits = twice((copies, "_FEW_ROWS"), np.inf, pm.glmm("y ~ x + arm", DISCRETE, "g").fit)
    assert_allclose(*(pm.diagnose(fit).gradient_function() for fit in fits), atol=1e-4)
    engines, params = [fit.solution.engine for fit in fits], fits[0].solution.params
    coarse = (x.evaluate(params, State(x._likelihood.initial_adaptations(1))) for x in engines)
    assert_allclose(*(each.error for each in coarse), rtol=0.2)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_clusters_are_of_one_kind_only_if_their_rows_are_the_same(seed):
    data = panel(seed, 600, 2).sample(frac=1, random_state=seed)
    columns = data[["days", "y"]].to_numpy().T * [[-0.5], [1]]
    grouping = pm.glmm("y ~ 1", data, "g").problem.random.innermost
    kinds = copies.Copies.find(list(columns), grouping).kinds
    contents = (
        data.assign(row=2 * data["days"] + data["y"])
        .groupby("g")["row"]
        .agg(lambda rows: str(sorted(rows)))
    )
    assert (contents.factorize()[0] == kinds).all()


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_pruned_rules_give_the_full_ones_answers(link):
    model = pm.glmm("y ~ x + (1 + x | g)", panel(1, 30, 12, 4, 4, link=link), link=link)
    pruned = model.fit(cov_type="nonrobust", n_points=70)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(likelihood, "_MANY_NODES", np.inf)
        full = model.fit(cov_type="nonrobust", n_points=70)
    assert 0 < abs(pruned.llf - full.llf) < 1e-5
    assert_allclose([pruned.params, pruned.bse], [full.params, full.bse], rtol=2e-4)


def test_a_profile_stays_accurate_where_the_posteriors_are_cliffs():
    rng, g = np.random.default_rng(2), np.arange(32).repeat(4)
    x = rng.normal(size=128)
    y = 0.5 * x + 4 * rng.normal(size=32)[g] + 3 * rng.normal(size=8)[g // 4] > rng.normal(size=128)
    data = pd.DataFrame({"y": y, "x": x, "g": g, "site": g // 4})
    solution = pm.glmm("y ~ x + (1 | site/g)", data, link="cloglog").fit().solution
    far = solution.params * 20 / np.abs(solution.theta).max()
    point = solution.engine.maximize(far, solution.state, tolerance=1e-2, fixed=3)
    intercept, slope = point.params[:2] @ solution.problem.transform
    brute = brute_nested_llf("cloglog", y, intercept + slope * x, point.params[2:], g // 4, g, 0.02)
    assert point.value == pytest.approx(brute, abs=1e-3)
    last = point.last
    for move in rng.normal(0, 2, (8, 4)):  # the modes move on and off the cliffs
        away = solution.engine.evaluate(point.params + move, last.state)
        last = solution.engine.evaluate(point.params, away.state)
        assert last.value == pytest.approx(brute, abs=1e-3)


@pytest.mark.parametrize(("tau", "link"), [(0, "probit"), (1.5, "logit"), (4, "cloglog")])
def test_straight_coordinates_reach_the_same_maximum(tau, link):
    model = pm.glmm("y ~ x + arm", panel(0, 4000, 3, tau, link=link), "g", link=link)
    straight, plain = twice((straightening, "_LARGE_CLUSTER"), 0, model.fit)
    assert straight.llf == pytest.approx(plain.llf, abs=plain.quadrature.bound)
    assert_same(straight.conditional_coefs(), plain.conditional_coefs(), 5e-4)


def test_straight_coordinates_have_the_derivatives_of_their_values():
    solution = pm.glmm("y ~ x", panel(), "g").fit(n_points=40).solution
    straight = straightening._Straight(Weighted(solution.engine), 1.3, 0.7)

    def at(point):
        return straight.evaluate(point, solution.maximum.last)

    point = np.array([0.2, 0.9, 0.5])
    assert_allclose(at(point).gradient, jacobian(lambda x: at(x).value, point), rtol=1e-5)
    assert_allclose(at(point).hessian, jacobian(lambda x: at(x).gradient, point), rtol=1e-4)
