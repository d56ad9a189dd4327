"""Firth's penalty, against closed forms and direct maximisation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import probitmarg as pm
from probitmarg.engines import penalty
from probitmarg.engines.quadrature.engine import QuadratureEngine
from tests.support import CDF, LINKS, assert_same, brute_llf, jacobian, panel

LATENT = {"probit": 1, "logit": np.pi**2 / 3, "cloglog": np.pi**2 / 6}


def empty_arm(seed=0, **options):
    data = panel(seed, 30, **options)
    return data.assign(y=data["y"] * (1 - data["arm"]))


def jeffreys(link, x, eta):
    p, density = CDF[link](eta), (CDF[link](eta + 1e-4) - CDF[link](eta - 1e-4)) / 2e-4
    return np.linalg.slogdet((x.T * density**2 / (p * (1 - p))) @ x)[1] / 2


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 40)), min_size=2, max_size=5))
def test_a_saturated_logit_adds_a_half_to_each_cell(cells):
    events, others = np.transpose([*cells, (1, 0)])
    data = pd.DataFrame({"k": range(len(events)), "s": events, "n": events + others})
    fit = pm.glm("s / n ~ 0 + C(k)", data, link="logit", penalty="firth").fit(cov_type="nonrobust")
    p = (events + 0.5) / (data["n"] + 1)
    assert_allclose(fit.params, special.logit(p), atol=1e-8)
    assert_allclose(fit.bse, (data["n"] * p * (1 - p)) ** -0.5, rtol=1e-6)


@pytest.mark.parametrize("exact_hessian", [True, False])
def test_the_logit_solves_firths_equations(exact_hessian, monkeypatch):
    monkeypatch.setattr(penalty, "_MOST_PRODUCTS", 1e9 * exact_hessian)
    monkeypatch.setattr(penalty, "_FEW_ROWS", 0)
    data = panel(0, 6).assign(y=lambda rows: rows["x"] > 0)
    fit = pm.glm("y ~ x + arm", data, link="logit", offset="dose", penalty="firth").fit()
    x = np.column_stack([np.ones(len(data)), data["x"], data["arm"]])
    p = special.expit(x @ fit.params + data["dose"].to_numpy())
    leverage = p * (1 - p) * np.diag(x @ np.linalg.inv((x.T * p * (1 - p)) @ x) @ x.T)
    assert_allclose(x.T @ (data["y"] - p + leverage * (0.5 - p)), 0, atol=1e-6)
    assert_allclose(fit.llf, np.log(np.where(data["y"], p, 1 - p)).sum())


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("bars", ["(1 | g)", "(1 + x || g)"])
def test_a_mixed_fit_maximises_the_stated_objective(link, bars):
    data = empty_arm(3, size=10, slope_sd=1)
    model = pm.glmm(f"y ~ arm + x + {bars}", data, link=link, offset="dose", penalty="firth")
    fit = model.fit(cov_type="nonrobust")
    x = np.column_stack([np.ones(len(data)), data["arm"], data["x"]])
    z = x[:, [0, 2][: len(fit.params) - 3]]

    def likelihood(params):
        eta = x @ params[:3] + data["dose"].to_numpy()
        return brute_llf(link, data["y"].to_numpy(), eta, z * np.sqrt(params[3:]), data["g"], 0.25)

    def objective(params):
        s = (1 + (z**2 @ params[3:]).mean() / LATENT[link]) ** -0.5
        eta = x @ params[:3] + data["dose"].to_numpy()
        return likelihood(params) + jeffreys(link, x, s * eta) + np.log(s)

    params, root = fit.params.to_numpy(), np.linalg.cholesky(fit.cov_params())
    assert_allclose(jacobian(objective, params, 1e-3) @ root, 0, atol=0.01)
    assert_allclose(fit.llf, likelihood(params), atol=3e-3)
    for step in 0.02 * root.T:  # the penalised curvature is 1 along each
        bend = objective(params + step) + objective(params - step) - 2 * objective(params)
        assert_allclose(bend / 0.02**2, -1, rtol=0.02)


def test_an_ordinal_fit_has_the_penalty_of_its_splits():
    data = panel(1, 12).assign(grade=lambda x: (x["y"] + (x["x"] > 0)) * (1 - x["arm"]))
    with pytest.raises(pm.SeparationError, match="firth"):
        pm.glm("grade ~ arm + dose", data, ordinal=True)
    fit = pm.glm("grade ~ arm + dose", data, ordinal=True, penalty="firth").fit()
    x, grade = data[["arm", "dose"]].to_numpy(), data["grade"].to_numpy()
    splits = np.column_stack([np.tile(x, (2, 1)), -np.eye(2).repeat(len(x), 0)])

    def objective(params):
        cuts, eta = np.r_[-np.inf, params[2:], np.inf], x @ params[:2]
        chances = special.ndtr(eta - cuts[grade]) - special.ndtr(eta - cuts[grade + 1])
        return np.log(chances).sum() + jeffreys("probit", splits, splits @ params)

    assert_allclose(jacobian(objective, fit.params.to_numpy(), 1e-4), 0, atol=1e-4)


@given(st.floats(-6, 6), st.floats(-1e3, 1e3), st.sampled_from(LINKS))
def test_units_and_origins_change_nothing(power, origin, link):
    data = empty_arm()
    other = data.assign(x=(data["x"] + origin) * 10**power, arm=1 - data["arm"]).iloc[::-1]
    fits = (pm.glmm("y ~ arm + x", x, "g", link=link, penalty="firth").fit() for x in (data, other))
    assert_same(*(fit.pa_predict(by="kind") for fit in fits), 1e-3)


def test_both_engines_have_the_same_penalty(monkeypatch):
    model = pm.glmm("y ~ arm + x + (1 + x | g)", empty_arm(3, size=14, slope_sd=1), penalty="firth")
    exact = model.fit(cov_type="nonrobust")
    monkeypatch.setattr(QuadratureEngine, "takes", lambda random: False)
    other = model.fit(cov_type="nonrobust")
    assert_same(other.conditional_coefs(), exact.conditional_coefs(), 0.04)
    assert_allclose(other.llf, exact.llf, atol=0.05)


@pytest.mark.parametrize("bars", ["(1 | g)", "(1 | site/g)", "(1 | g) + (1 | days)"])
@pytest.mark.parametrize("cause", ["arm", "x"])
def test_separation_is_refused_with_the_remedy_and_the_remedy_works(bars, cause):
    data = empty_arm() if cause == "arm" else panel(0, 30).assign(y=lambda rows: rows["x"] > 0)
    with pytest.raises(pm.SeparationError, match='penalty="firth"') as refusal:
        pm.glmm(f"y ~ arm + x + {bars}", data)
    assert "remove" not in str(refusal.value).lower()
    fit = pm.glmm(f"y ~ arm + x + {bars}", data, penalty="firth").fit()
    low, high = fit.average_marginal_effects(cause).conf_int().iloc[0, -2:]
    assert -1 < low < high < 0 if cause == "arm" else 0 < low < high < 1
    assert "Firth" in str(fit.summary())


def test_a_sandwich_does_not_take_an_empty_arm_for_certain():
    model = pm.glm("y ~ arm + x", empty_arm(), penalty="firth")
    for cov_type in ("robust", "cluster"):
        assert (
            model.fit(cov_type=cov_type).bse >= 0.999999 * model.fit(cov_type="nonrobust").bse
        ).all()


def test_what_the_penalty_cannot_mend_is_refused():
    data = empty_arm()
    fit = pm.glmm("y ~ arm + x", data, "g", penalty="firth").fit()
    for call in (pm.bootstrap, pm.compare_gee):
        with pytest.raises(pm.SeparationError, match="whatever the penalty"):
            call(fit)
    with pytest.raises(pm.ProbitmargError, match="penalty depends"):
        fit.lr_test(pm.glmm("y ~ arm", data, "g", penalty="firth").fit())
    plain = pm.glm("y ~ arm + x", data, penalty="firth").fit()
    assert_allclose(fit.lr_test(plain).statistic, fit.lr_test().statistic, atol=1e-5)
    with pytest.raises(pm.ProbitmargError, match="Choose from 'firth'"):
        pm.glm("y ~ x", data, penalty="ridge")
    assert pm.bootstrap(fit, 20, kind="parametric", seed=0).n_failed == 0
