"""The figures that a mixed fit reports about itself, each against its definition."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

import probitmarg as pm
from probitmarg.inference.likelihood_ratio import deviance
from probitmarg.numerics import hermite
from tests.support import LINKS, brute_llf, jacobian, normal_grid, panel, row_probability

DATA = panel(1, 64, 8, 1.0, 0.8, 0.8)
LATENT = {"probit": 1, "logit": stats.logistic.var(), "cloglog": stats.gumbel_l.var()}


@pytest.mark.parametrize(("bars", "size"), [("(1 | g)", 3), ("(x | g)", 5), ("(1 | site/g)", 4)])
def test_information_criteria_count_every_parameter(bars, size):
    fit = pm.glmm(f"y ~ x + {bars}", DATA).fit()
    expected = -2 * fit.llf + size * np.array([2, np.log(512)])
    assert_allclose([fit.aic, fit.bic], expected)
    assert f"AIC: {expected[0]:.2f} " in " ".join(str(fit.summary()).split())


@pytest.mark.parametrize("link", LINKS)
def test_nested_intraclass_correlations(link):
    fit = pm.glmm("y ~ x + (1 | site/g)", DATA, link=link).fit()

    def shares(variances):
        return np.cumsum(variances) / (variances.sum() + LATENT[link])

    variances, icc = fit.params.to_numpy()[2:], fit.intraclass_correlation()
    slopes = jacobian(shares, variances)
    assert list(icc.labels["term"]) == ["icc(site)", "icc(site:g)"]
    assert_allclose([*icc.estimate, fit.icc], shares(variances)[[0, 1, 1]])
    assert_allclose(icc.cov(), slopes @ fit.cov_params().to_numpy()[2:, 2:] @ slopes.T, rtol=1e-6)
    share, error = icc.estimate[1], icc.std_error[1]
    margin = stats.t.isf(0.025, icc.df[1]) * error / share / (1 - share)
    ends = special.expit(special.logit(share) + np.array([-margin, margin]))
    assert_allclose(icc.conf_int().iloc[1, 1:].astype(float), ends)


def test_intervals_of_correlated_variances():
    fit = pm.glmm("y ~ x + (x | g)", DATA).fit(cov_type="nonrobust", use_t=False)
    value, margin = fit.params[2:].to_numpy(), stats.norm.isf(0.05) * fit.bse[2:].to_numpy()
    expected = value[:, None] * np.exp(np.outer(margin / value, [-1, 1]))
    expected[1] = value[1] - margin[1], value[1] + margin[1]
    assert_allclose(fit.conf_int(0.1)[2:], expected)
    assert_allclose(fit.cov_re.to_numpy()[[0, 1, 1], [0, 0, 1]], value)
    correlation = value[1] / np.sqrt(value[0] * value[2])
    row = next(x for x in str(fit.summary()).splitlines() if x.startswith("cov(Intercept, x)"))
    assert row.endswith(f"{correlation:.4f}")
    assert fit.intraclass_correlation().estimate == pytest.approx(value[0] / (1 + value[0]))


@pytest.mark.parametrize("bars", ["(x | g)", "(1 | site/g)"])
def test_posterior_means_and_deviations(bars):
    fit = pm.glmm(f"y ~ x + {bars}", DATA).fit()
    nodes, weights = normal_grid(0.1)
    grid, prior = np.reshape(np.meshgrid(nodes, nodes), (2, -1)), np.outer(weights, weights).ravel()
    effects = np.linalg.cholesky(fit.cov_re) @ grid

    def likelihood(rows):
        second = rows["x"] if "x" in bars else np.ones(len(rows))
        eta = fit.params["Intercept"] + fit.params["x"] * rows["x"].to_numpy()
        shifts = effects[0] + np.outer(second, effects[1])
        return row_probability("probit", rows["y"].to_numpy(), eta[:, None] + shifts).prod(0)

    mass = prior * likelihood(DATA[DATA["g"] == 5])
    for sibling in (4, 6, 7) if "site" in bars else ():
        given_outer = weights @ likelihood(DATA[DATA["g"] == sibling]).reshape(len(nodes), -1)
        mass *= np.tile(given_outer, len(nodes))
    mean = effects @ mass / mass.sum()
    deviation = np.sqrt(effects**2 @ mass / mass.sum() - mean**2)
    assert_allclose(fit.random_effects_frame().iloc[5], [*mean, *deviation], atol=1e-4)
    own = fit.random_effects[1][["site", "site:g[5]"]] if "site" in bars else fit.random_effects[5]
    assert_allclose(own, mean, atol=1e-4)


def test_satterthwaites_degrees_of_freedom():
    data = panel(3, 14, 12).assign(x=lambda d: d["x"] + d["g"] / 4)
    fit = pm.glmm("y ~ x", data, "g").fit(cov_type="nonrobust")
    x, y = data["x"].to_numpy(), data["y"].to_numpy()

    def hessian(point):
        def llf(p):
            return brute_llf("probit", y, p[0] + p[1] * x, np.full((168, 1), p[2]), data["g"])

        return jacobian(lambda p: jacobian(llf, p, 1e-3), point, 1e-3)

    point = np.append(fit.fe_params, np.sqrt(fit.tau2))
    cov = np.linalg.inv(-hessian(point))
    ridge = 0.01 * cov[2] / np.sqrt(cov[2, 2])
    drift = (hessian(point + ridge) - hessian(point - ridge))[:2, :2] / 0.02
    expected = 2 * cov[1, 1] ** 2 / (cov[1, :2] @ drift @ cov[1, :2]) ** 2
    assert 14 < expected < 160
    assert fit.conditional_coefs().df[1] == pytest.approx(expected, rel=0.05)


def test_a_bound_that_had_to_be_relaxed_is_reported(monkeypatch):
    model = pm.glmm("severe ~ month", pm.datasets.toenail(), "patient")
    exact = model.fit()
    assert exact.quadrature.error < exact.quadrature.bound == pytest.approx(294 * 2e-7)
    assert "finest rule" not in str(exact.summary())
    monkeypatch.setitem(hermite.TOP_LEVEL, 1, 10)
    fit = model.fit()
    assert exact.quadrature.bound < fit.quadrature.error < fit.quadrature.bound == 5e-4
    assert abs(fit.llf - exact.llf) < 5e-4
    assert "finest rule" in str(fit.summary())


def test_a_variances_statistic_is_the_root_of_its_likelihood_ratio():
    fit, plain = pm.glmm("y ~ x", DATA, "g").fit(), smf.probit("y ~ x", DATA).fit(disp=0)
    assert fit.tvalues["tau2"] == pytest.approx(np.sqrt(2 * (fit.llf - plain.llf)))


@pytest.mark.parametrize(
    ("ratio", "alarm"), [(0.89, True), (0.93, False), (1.08, False), (1.12, True)]
)
def test_errors_that_differ_by_under_a_tenth_raise_no_alarm(monkeypatch, ratio, alarm):
    certain = pm.Test(99.0, 1, 1e-9, "", ""), np.ones(2), np.array([1, ratio])
    monkeypatch.setattr("probitmarg.results.summary.sandwich_test", lambda *_: certain)
    text = " ".join(str(pm.glmm("y ~ x", DATA, "g").fit().summary()).split())
    assert ("disagree beyond chance" in text) == alarm


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_an_offset_in_the_span_of_the_design_shrinks_as_under_the_probit_link(link):
    fit = pm.glmm("y ~ x", DATA, "g", link=link).fit()
    moved = pm.glmm("y ~ x", DATA, "g", link=link, offset=0.3 * DATA["x"]).fit()

    def share(params):
        return np.array([0, 0.3]) / np.sqrt(1 + params[2] / LATENT[link])

    params, plain, coefs = fit.params.to_numpy(), fit.marginal_coefs(), moved.marginal_coefs()
    assert_allclose(coefs.estimate, plain.estimate - share(params), atol=1e-5)

    def marginal(p):
        given = pm.from_estimates("~ x", DATA, p[:2], tau2=p[2], link=link)
        return given.marginal_coefs().estimate - share(p)

    slopes = jacobian(marginal, params, 1e-4)
    assert_allclose(coefs.cov(), slopes @ fit.cov_params().to_numpy() @ slopes.T, rtol=2e-3)


def test_a_gain_within_the_error_of_both_fits_is_none():
    small = pm.glmm("y ~ x", DATA, "g").fit().solution
    error = small.maximum.last.error
    gains = [replace(small.maximum, value=small.maximum.value + x * error) for x in (1.5, 3)]
    within, beyond = (deviance(replace(small, maximum=each), small) for each in gains)
    assert within == 0
    assert beyond == pytest.approx(6 * error, rel=1e-4)
