"""The random-intercept fit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import probitmarg as pm
from probitmarg.numerics import runtime
from tests.support import CDF, LINKS, assert_same, brute_llf, jacobian, panel


def log_likelihood(data, link):
    def at(params):
        eta = params[0] + params[1] * data["x"].to_numpy()
        loadings = np.full((len(data), 1), np.sqrt(params[2]))
        return brute_llf(link, data["y"].to_numpy(), eta, loadings, data["g"], step=0.02)

    return at


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("tau", "size"), [(0.7, 20), (2.0, 3), (4.0, 8)])
def test_maximum_and_information_match_brute_force(link, tau, size):
    data = panel(1, 50, size, tau, link=link)
    fit, brute = (
        pm.glmm("y ~ x", data, "g", link=link).fit(cov_type="nonrobust"),
        log_likelihood(data, link),
    )
    params = fit.params.to_numpy()
    assert abs(fit.llf - brute(params)) < 5e-5
    assert np.abs(jacobian(brute, params) * fit.bse).max() < 1e-3
    hessian = jacobian(lambda point: jacobian(brute, point, 1e-3), params, 1e-3)
    assert_allclose(fit.bse, np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-3)


@pytest.mark.parametrize("link", LINKS)
@given(seed=st.integers(0, 10**6), scale=st.sampled_from([1e-6, 1e3, 1e7]))
def test_order_labels_and_units_change_nothing(link, seed, scale):
    data = panel(seed, 30, link=link)
    other = data.sample(frac=1, random_state=seed).assign(
        g=lambda d: "id" + (d["g"] * 7 % 30).astype(str), x=lambda d: (d["x"] + 50) * scale
    )
    fits = [pm.glmm("y ~ x + I(x**2) + kind", each, "g", link=link).fit() for each in (data, other)]
    assert fits[0].llf == pytest.approx(fits[1].llf, abs=1e-5)
    first, second = (fit.average_marginal_effects().summary_frame() for fit in fits)
    assert_allclose(first[["statistic", "p_value"]], second[["statistic", "p_value"]], atol=2e-4)


@pytest.mark.parametrize("link", LINKS)
def test_a_maximum_at_zero_is_the_plain_model(link):
    data = panel(3, tau=0).sort_values(["y", "x"]).assign(g=np.tile(np.arange(60), 6))
    fit = pm.glmm("y ~ x + arm", data, "g", link=link).fit(cov_type="nonrobust", use_t=False)
    family = sm.families.Binomial(
        getattr(sm.families.links, {"cloglog": "CLogLog"}.get(link, link.title()))()
    )
    result = smf.glm("y ~ x + arm", data, family=family).fit(method="newton", tol=1e-12)
    assert (fit.tau2, fit.icc, fit.converged, fit.lr_test().pvalue) == (0, 0, True, 1)
    assert fit.llf == pytest.approx(result.llf, abs=1e-7)
    for question in ("marginal_coefs", "pa_predict", "average_marginal_effects"):
        assert_same(getattr(fit, question)(), getattr(pm.wrap(result), question)(), 2e-5)
    assert_allclose(fit.pvalues[:3], result.pvalues, rtol=1e-3)
    assert "on the boundary" in str(fit.summary())
    low, high = fit.conf_int().loc["tau2"]
    assert low == 0 < high


@pytest.mark.parametrize(("seed", "tau"), [(0, 1.0), (5, 0.2), (2, 3.0)])
def test_profile_interval_ends_where_the_deviance_says(seed, tau):
    data = panel(seed, 25, tau=tau)
    fit, brute = pm.glmm("y ~ x", data, "g").fit(), log_likelihood(data, "probit")
    low, high = fit.variance_components().summary_frame().loc[0, ["conf_low", "conf_high"]]
    for end in (low, high):
        deviance = 2 * (
            fit.llf + optimize.minimize(lambda b, v=end: -brute([*b, v]), fit.fe_params).fun
        )
        assert deviance < 3.8415 if end == 0 else deviance == pytest.approx(3.8415, abs=2e-3)
    icc = fit.intraclass_correlation().conf_int()
    assert_allclose(icc.iloc[0, 1:].astype(float), [low / (1 + low), high / (1 + high)])


def test_trials_and_frequency_weights_equal_the_expanded_rows():
    data = panel(4).assign(x=lambda d: d["x"].round(), w=lambda d: d["w"] - (d["days"] == 0))
    expanded = data.loc[data.index.repeat(data["w"])]
    counts = expanded.groupby(["g", "x", "arm"], as_index=False)["y"].agg(["sum", "size"])
    counts = counts.assign(
        s=counts["sum"], f=counts["size"] - counts["sum"], p=counts["sum"] / counts["size"]
    )
    whole = pm.glmm("y ~ x + arm", expanded, "g", link="logit").fit(cov_type="cluster")
    models = [
        pm.glmm("y ~ x + arm", data, "g", link="logit", freq_weights="w"),
        pm.glmm("s ~ x + arm", counts, "g", link="logit", trials="size"),
        pm.glmm("p ~ x + arm", counts, "g", link="logit", trials=counts["size"].to_numpy()),
        pm.glmm("s + f ~ x + arm", counts, "g", link="logit"),
    ]
    for model in models:
        fit = model.fit(cov_type="cluster")
        assert_same(fit.average_marginal_effects(), whole.average_marginal_effects(), 1e-4)
        assert_same(fit.marginal_coefs(), whole.marginal_coefs(), 1e-4)
    weighted = models[0].fit()
    assert (weighted.nobs, weighted.bic) == (whole.nobs, pytest.approx(whole.bic))


@pytest.mark.parametrize("link", LINKS)
def test_an_offset_in_the_design_moves_one_coefficient(link):
    data = panel(5, link=link)
    plain = pm.glmm("y ~ x + arm", data, "g", link=link).fit()
    moved = pm.glmm("y ~ x + arm", data, "g", link=link, offset=0.3 * data["x"]).fit()
    assert_allclose(plain.params - moved.params, [0, 0.3, 0, 0], atol=1e-5)
    assert_same(moved.pa_predict(), plain.pa_predict(), 1e-4)
    with pytest.raises(pm.ProbitmargError, match="new data need one too"):
        moved.pa_predict(data)


def test_arrays_give_what_the_formula_gives():
    data = panel(6)
    formula = pm.glmm("y ~ x + arm", data, "g").fit()
    for exog in (
        sm.add_constant(data[["x", "arm"]]),
        sm.add_constant(data[["x", "arm"]].to_numpy()),
    ):
        fit = pm.GLMM(data["y"].to_numpy(), exog, data["g"]).fit()
        assert_same(fit.average_marginal_effects(), formula.average_marginal_effects())
        assert_same(fit.pa_predict(exog[:4]), formula.pa_predict(data[:4]))


@pytest.mark.parametrize(
    "options",
    [
        {"n_points": 1},
        {"n_points": 60},
        {"start_params": [0, 0, 0, 0, 0]},
        {"start_params": [3, -3, 1, 1, 90]},
        {"start_params": [0] * 4},
    ],
)
def test_no_setting_changes_the_answer(options):
    model = pm.glmm("severe ~ treatment * month", pm.datasets.toenail(), "patient")
    fit = model.fit(**options)
    assert_same(fit.marginal_coefs(), model.fit().marginal_coefs(), 1e-3)
    assert fit.quadrature.min_nodes >= options.get("n_points", 1)


def test_a_large_fit_is_the_same_on_any_number_of_threads(monkeypatch):
    data, fits, tasks = panel(7, 16_000, 8, tau=1.5), [], []

    class Counting(ThreadPoolExecutor):
        def map(self, work, items):
            tasks.append((work.__qualname__, len(items)))
            return super().map(work, items)

    monkeypatch.setattr(runtime, "ThreadPoolExecutor", Counting)
    for threads in (1, 3):
        monkeypatch.setattr(runtime, "get_num_threads", lambda threads=threads: threads)
        fits.append(pm.glmm("y ~ x", data, "g").fit())
    assert max(count for name, count in tasks if "integrate" in name) >= 12
    assert fits[0].params.equals(fits[1].params)
    assert fits[0].bse.equals(fits[1].bse)
    assert fits[0].llf == pytest.approx(
        log_likelihood(data, "probit")(fits[0].params.to_numpy()), abs=1e-3
    )


def test_degrees_of_freedom_follow_the_level_of_the_covariate():
    model = pm.glmm("y ~ arm + x", panel(8, 12, 30), "g")
    with_t, with_z = (
        model.fit(cov_type="nonrobust", use_t=t).marginal_coefs() for t in (True, False)
    )
    assert_same(with_t, with_z, 1e-12)
    assert 5 < with_t.df[1] < 25 < with_t.df[2]
    frame = with_z.summary_frame()
    assert_allclose(frame["p_value"], 2 * stats.norm.sf(abs(frame["statistic"])))


def test_posterior_predictions_match_brute_force():
    data = panel(9, 20, tau=2)
    fit = pm.glmm("y ~ x", data, "g").fit()
    b = np.linspace(-9, 9, 2001) * np.sqrt(fit.tau2)
    eta = fit.params["Intercept"] + fit.params["x"] * data["x"].to_numpy()
    p = stats.norm.cdf(eta[:, None] + b)
    weights = np.where(data[["y"]], p, 1 - p).reshape(20, 6, -1).prod(1) * np.exp(
        -(b**2) / 2 / fit.tau2
    )
    weights /= weights.sum(1, keepdims=True)
    assert_allclose(fit.conditional_predict(), (p * weights[data["g"]]).sum(1), atol=1e-5)
    assert_allclose(fit.conditional_predict(data[::-7]), fit.conditional_predict()[::-7])
    assert_allclose(pd.DataFrame(fit.random_effects).iloc[0], weights @ b, atol=1e-5)
    at_means = stats.norm.cdf(eta + (weights @ b)[data["g"]])
    assert_allclose(fit.conditional_predict(random_effects=fit.random_effects), at_means, atol=1e-5)
    assert_allclose(fit.conditional_predict(random_effects=0.5), stats.norm.cdf(eta + 0.5))
    with pytest.raises(pm.ProbitmargError, match="has not seen: 99"):
        fit.conditional_predict(data.assign(g=99))


def test_summary_shows_what_a_reader_needs():
    data = pm.datasets.toenail()
    data.loc[:6, "month"] = np.nan
    text = " ".join(
        str(pm.glmm("severe ~ treatment * month", data, "patient").fit().summary()).split()
    )
    for part in (
        "severe = 1",
        "Rows dropped: 7",
        "tau2",
        "icc",
        "Test that tau2 = 0",
        "model_se",
    ):
        assert part in text


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("trials", [10**5, 10**6, 3 * 10**7])
def test_huge_counts_give_the_normal_model_of_their_quantiles(link, trials):
    rng = np.random.default_rng(0)
    effects = 0.6 * rng.normal(size=25)
    events = rng.binomial(trials, CDF[link](np.repeat(effects, 2) + np.tile([0, 0.2], 25) - 0.5))
    data = {"events": events, "g": np.repeat(range(25), 2), "x": [0, 1] * 25}
    fit = pm.glmm("events ~ x", data, "g", link=link, trials=trials).fit(cov_type="nonrobust")
    assert fit.tau2 == pytest.approx(effects.var(), rel=0.01)
    expected = [np.sqrt(fit.tau2 / 25), fit.tau2 * np.sqrt(2 / 25)]
    assert_allclose(fit.bse[["Intercept", "tau2"]], expected, rtol=5e-4)


@pytest.mark.parametrize("link", LINKS)
@given(seed=st.integers(0, 10**6), tau=st.floats(3, 7))
@example(seed=104916, tau=7.0)  # under cloglog, a finer rule lowers the value at the maximum
def test_large_variances_converge(link, seed, tau):
    data = panel(seed, 80, 8, tau, link=link)
    fit = pm.glmm("y ~ x", data, "g", link=link).fit()
    assert abs(fit.llf - log_likelihood(data, link)(fit.params.to_numpy())) < 1e-4
