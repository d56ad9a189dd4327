"""The default errors: the corrected sandwich, its degrees of freedom, and tests made with it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import probitmarg as pm
from probitmarg.data.units import Units
from probitmarg.inference.influence import Influence, Information, corrected_sandwich
from probitmarg.inference.spread import Spread
from tests.support import (
    LINKS,
    assert_same,
    brute_llf,
    cr2_blocks,
    jacobian,
    linear_cr2,
    load,
    panel,
)


def least_squares(seed, n_clusters, n_columns, largest=12):
    rng = np.random.default_rng(seed)
    g = np.repeat(range(n_clusters), rng.integers(1, largest + 1, n_clusters))
    x = np.column_stack([np.ones(len(g)), g % 2, rng.normal(size=(len(g), n_columns - 2))])
    return x, rng.normal(size=len(g)), g


def spread_of(x, y, g, contrasts, model_df=np.inf):
    root = np.linalg.cholesky(np.linalg.inv(x.T @ x))
    residual = y - x @ np.linalg.lstsq(x, y, rcond=None)[0]
    scores = pd.DataFrame(x @ root * residual[:, None]).groupby(g).sum().to_numpy().T
    influence = Influence(root, scores, Units("g", g, g.max() + 1))
    return Spread.delta(
        corrected_sandwich(influence, Information(x @ root, g, model_df)), contrasts
    )


@given(
    seed=st.integers(0, 10**6), n_clusters=st.integers(12, 150), largest=st.sampled_from([1, 6, 30])
)
def test_errors_and_degrees_of_freedom_are_bell_and_mccaffreys(seed, n_clusters, largest):
    x, y, g = least_squares(seed, n_clusters, 3, largest)
    contrasts = np.random.default_rng(seed).normal(size=(4, 3))
    ours, (errors, df) = spread_of(x, y, g, contrasts), linear_cr2(x, y, g, contrasts)
    assert_allclose(ours.std_error, errors, rtol=1e-3)
    assert_allclose(ours.df, df, rtol=0.03)


def test_wide_designs_get_a_lower_bound_on_the_degrees_of_freedom():
    x, y, g = least_squares(0, 40, 20, 40)
    ratio = spread_of(x, y, g, np.eye(20)).df / linear_cr2(x, y, g, np.eye(20))[1]
    assert ratio.max() <= 1.001
    assert ratio.min() > 0.95


@pytest.mark.parametrize("n_clusters", [14, 40])
def test_a_joint_test_is_pustejovsky_and_tiptons(n_clusters):
    x, y, g = least_squares(1, n_clusters, 5)
    contrasts = np.eye(5)[1:4]
    standard = np.linalg.solve(
        np.linalg.cholesky(contrasts @ np.linalg.inv(x.T @ x) @ contrasts.T), contrasts
    )
    weights, omega = cr2_blocks(x, g, standard)
    eta = 12 / (np.einsum("ghst,ghts", omega, omega) + np.einsum("ghss,ghtt", omega, omega))
    beta = np.linalg.lstsq(x, y, rcond=None)[0]
    statistic = standard @ beta @ np.linalg.solve((weights @ y).T @ (weights @ y), standard @ beta)
    test = spread_of(x, y, g, contrasts).joint_test(contrasts @ beta, "")
    assert test.statistic == pytest.approx(statistic, rel=1e-3)
    expected = stats.f.sf(statistic * (eta - 2) / (3 * eta), 3, eta - 2)
    assert test.pvalue == pytest.approx(expected, rel=2e-3)


def test_the_model_supplies_the_variance_that_one_cluster_decides():
    g = np.repeat(range(8), 3)
    x, y = np.column_stack([g > 0, g == 0]) * 1.0, np.random.default_rng(0).normal(size=24)
    spread = spread_of(x, y, g, np.eye(2), model_df=5)
    assert_allclose(spread.std_error, [stats.sem(y.reshape(8, 3).mean(1)[1:]), 3**-0.5])
    assert_allclose(spread.df, [6, 5])


@pytest.mark.parametrize("link", LINKS)
def test_a_mixed_fit_is_corrected_by_each_clusters_own_information(link):
    data = panel(4, 10, 14, link=link).query("days > g / 2")
    fit = pm.glmm("y ~ x + arm", data, "g", link=link).fit()

    def derivatives(rows):
        def llf(params):
            eta = params[0] + rows[["x", "arm"]].to_numpy() @ params[1:3]
            loadings = np.full((len(rows), 1), params[3])
            return brute_llf(link, rows["y"].to_numpy(), eta, loadings, rows["g"])

        point = np.append(fit.fe_params, np.sqrt(fit.tau2))
        return jacobian(llf, point), -jacobian(lambda x: jacobian(llf, x, 1e-3), point, 1e-3)

    scores, informations = zip(*(derivatives(rows) for _, rows in data.groupby("g")), strict=True)
    root = np.linalg.inv(np.linalg.cholesky(sum(informations))).T
    corrected, c, a, u = np.array(scores) @ root * np.sqrt(10 / 9), root[:3, :3], [], []
    for g, information in enumerate(informations):
        values, axes = np.linalg.eigh(leverage := (root.T @ information @ root)[:3, :3])
        adjustment = axes / np.sqrt(1 - values) @ axes.T
        corrected[g, :3] = adjustment @ (scores[g] @ root)[:3]
        a.append(c @ adjustment)
        u.append(c @ adjustment @ leverage)
    omega = np.einsum("gkp,gkp,gh->kgh", a, u, np.eye(10)) - np.einsum("gkp,hkp->kgh", u, u)
    # Our leverage is that of the linearised model, so it is near this one and not equal to it.
    assert_allclose(fit.bse_fe, np.linalg.norm(corrected @ root.T, axis=0)[:3], rtol=0.01)
    df = np.einsum("kgg->k", omega) ** 2 / (omega**2).sum((1, 2))
    assert_allclose(fit.conditional_coefs().df, df, rtol=0.1)


def test_toenail_has_no_significant_difference_at_month_12():
    fit = pm.glmm("severe ~ treatment * month", pm.datasets.toenail(), "patient").fit()
    row = fit.average_marginal_effects("treatment", at={"month": 12}).summary_frame().iloc[0]
    assert row["std_error"] == pytest.approx(0.0305, abs=2e-4)
    assert row["conf_low"] < 0 < row["conf_high"]


def test_a_rare_level_keeps_its_few_degrees_of_freedom_in_large_data():
    data = panel(0, 6000, 8).assign(rare=lambda d: d["g"] < 5)
    usual, rare = (pm.glmm(f, data, "g") for f in ("y ~ x", "y ~ x + rare"))
    assert_allclose(usual.fit().bse, usual.fit(cov_type="cluster").bse)
    assert 3 < rare.fit().conditional_coefs().df[1] < 4.1


@pytest.mark.parametrize("n_clusters", [6, 20])
def test_intervals_cover_when_the_treatment_effect_varies_unmodelled(n_clusters):
    rng, g, covered = np.random.default_rng(0), np.repeat(range(n_clusters), 40), []
    treated = np.resize([0, 1], len(g))
    truth = np.diff(special.ndtr(np.array([-0.3, 0.2]) / np.sqrt(1 + 0.25 + 0.2)))[0]
    for _ in range(150):
        b = rng.normal(size=(2, n_clusters))[:, g]
        eta = -0.3 + 0.5 * treated + 0.5 * b[0] + np.sqrt(0.8) * b[1] * (treated - 0.5)
        fit = pm.GLMM(eta > rng.normal(size=len(g)), np.column_stack([g * 0 + 1, treated]), g).fit()
        figures = fit.average_marginal_effects().figures()
        covered.append(figures["conf_low"][0] < truth < figures["conf_high"][0])
    assert 0.9 < np.mean(covered) < 0.99


def test_larger_units_take_the_place_of_the_clusters():
    data = panel(1, 120, outer_sd=0.8)
    model = pm.glmm("y ~ x + arm", data, "g", cluster="site")
    fit = model.fit()
    assert (fit.n_groups, list(fit.params)) == (
        120,
        list(pm.glmm("y ~ x + arm", data, "g").fit().params),
    )
    left_out = [
        pm.glmm("y ~ x + arm", data[data["site"] != at], "g").fit().fe_params for at in range(30)
    ]
    jackknife = np.sqrt(29 * np.var(left_out, axis=0))
    assert_allclose(fit.bse_fe, jackknife, rtol=0.04)
    assert_allclose(pm.bootstrap(fit, 300, seed=0).bse_fe, jackknife, rtol=0.15)
    assert_allclose(model.fit(cov_type="cluster").conditional_coefs().df, 29)
    assert "30 units (site)" in str(fit.summary())
    frame = pm.compare_gee(fit).summary_frame()
    assert_allclose(frame["gee_se"], frame["marginal_se"], rtol=0.05)


@pytest.mark.parametrize(
    ("cluster", "message"), [("kind", "must contain"), ([1] * 360, "one unit")]
)
def test_units_that_are_none_are_refused(cluster, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.glmm("y ~ x", panel(), "g", cluster=cluster)


@pytest.mark.parametrize("use_t", [True, False])
@pytest.mark.parametrize("cov_type", ["robust", "cluster"])
def test_a_joint_test_needs_more_clusters_than_restrictions(cov_type, use_t):
    fit = pm.glmm("y ~ C(days)", panel(0, 8, 60), "g").fit(cov_type=cov_type, use_t=use_t)
    with pytest.raises(pm.ProbitmargError, match="too few clusters for a joint test of 10"):
        fit.average_marginal_effects().joint_test()


def test_a_plain_sandwich_gets_hotellings_scaling():
    data = panel(0, 9, 40)
    wrapped = smf.logit("y ~ kind + x", data).fit(
        cov_type="cluster", cov_kwds={"groups": data["g"]}
    )
    for fit in (pm.wrap(wrapped), pm.glmm("y ~ kind + x", data, "g").fit(cov_type="cluster")):
        effects = fit.average_marginal_effects()
        statistic = effects.estimate @ np.linalg.solve(effects.cov(), effects.estimate)
        assert effects.joint_test().pvalue == pytest.approx(stats.f.sf(statistic * 6 / 24, 3, 6))


@pytest.mark.parametrize("bars", ["(1 | g)", "(1 + x | g)", "(1 | g/half)"])
@pytest.mark.parametrize("cov_type", ["robust", "nonrobust", "cluster"])
def test_a_variance_of_zero_keeps_the_degrees_of_freedom_between_clusters(cov_type, bars):
    data = (
        panel(3, 8, 40, tau=0)
        .sort_values(["y", "x"])
        .assign(g=np.resize([*range(8), *range(7, -1, -1)], 320))
    )
    data = data.assign(arm=data["g"] % 2, half=np.arange(320) // 16 % 2)
    fit = pm.glmm(f"y ~ x + arm + {bars}", data).fit(cov_type=cov_type)
    df = fit.conditional_coefs().df
    assert fit.cov_re.iloc[0, 0] == 0
    assert 5 < df[2] <= 7
    if (cov_type, bars) == ("nonrobust", "(1 | g)"):
        assert df[1] > 100


@pytest.mark.parametrize("cov_type", ["robust", "nonrobust", "cluster", "bootstrap"])
def test_one_variance_has_one_test_and_one_interval(cov_type):
    model = pm.glmm("y ~ x", panel(5, 25, tau=0.5), "g")
    fit = (
        pm.bootstrap(model.fit(), 30, seed=0)
        if cov_type == "bootstrap"
        else model.fit(cov_type=cov_type)
    )
    components, icc, test = fit.variance_components(), fit.intraclass_correlation(), fit.lr_test()
    for each in (components, components.contrast([1]), icc):
        assert each.joint_test() == test
        assert each.summary_frame()["p_value"][0] == test.pvalue == fit.pvalues["tau2"]
    assert fit.tvalues["tau2"] ** 2 == pytest.approx(test.statistic)
    for each in (components, components.contrast([1])):
        assert_allclose(each.conf_int().iloc[0, 1:].astype(float), fit.conf_int().loc["tau2"])


@pytest.mark.parametrize(
    ("bars", "without"),
    [
        ("(1 + x | g)", {0: "(0 + x | g)", 2: "(1 | g)"}),
        ("(1 + x || g)", {0: "(0 + x | g)", 1: "(1 | g)"}),
        ("(1 | site/g)", {0: "(1 | g)", 1: "(1 | site)"}),
    ],
)
def test_each_of_several_variances_has_the_test_of_dropping_its_effect(bars, without):
    data = panel(2, 60, 8, 0.7, 0.35, 0.4)
    fit = pm.glmm(f"y ~ x + {bars}", data).fit()
    frame = fit.variance_components().summary_frame()
    assert fit.variance_components().joint_test() == fit.lr_test()
    for row, smaller in without.items():
        test = fit.lr_test(pm.glmm(f"y ~ x + {smaller}", data).fit())
        assert frame["p_value"][row] == pytest.approx(test.pvalue, rel=2e-3)
        assert (frame["conf_low"][row] == 0) == (test.pvalue >= 0.025)
        assert frame["conf_low"][row] <= frame["estimate"][row] < frame["conf_high"][row]


def test_the_summary_has_both_kinds_of_error():
    model = pm.glmm("incidence ~ C(period)", load("cbpp"), "herd", trials="size")
    table = model.fit().summary().tables[1]
    for column, cov_type in {"std_error": "robust", "model_se": "nonrobust"}.items():
        shown = [float(row[table.header.index(column)]) for row in table.rows]
        assert_allclose(shown, model.fit(cov_type=cov_type).bse_fe, atol=1e-4)


def test_a_gee_gets_the_same_correction():
    data = panel(2, 10, 12).query("days > g / 2")
    comparison = pm.compare_gee(pm.glmm("y ~ x + arm", data, "g").fit())
    result, rho = comparison.gee, comparison.working_correlation
    mean, g = result.fittedvalues.to_numpy(), np.asarray(result.model.groups)
    working = np.where(g[:, None] == g, rho + (1 - rho) * np.eye(len(g)), 0)
    whiten = np.linalg.inv(np.linalg.cholesky(working)) / np.sqrt(mean * (1 - mean))
    slopes = stats.norm.pdf(stats.norm.ppf(mean))[:, None] * result.model.exog
    errors, df = linear_cr2(whiten @ slopes, whiten @ (result.model.endog - mean), g, np.eye(3))
    ours = comparison.gee_fit.marginal_coefs()
    assert_allclose([ours.std_error, ours.df], [errors, df], rtol=1e-3)


def test_plain_models_take_rows_as_units_and_weights_as_copies():
    data = panel(1, 10)
    expanded = data.loc[data.index.repeat(data["w"])]
    weighted = pm.compare_links("y ~ x + arm", data, freq_weights="w").estimates
    for name, each in pm.compare_links("y ~ x + arm", expanded).estimates.items():
        assert_same(weighted[name], each)
        assert_allclose(weighted[name].df, each.df)
    linear = pm.compare_links("y ~ x + arm", data, links="lpm").estimates["lpm"]
    assert_allclose(linear.std_error, smf.ols("y ~ x + arm", data).fit(cov_type="HC2").bse[1:])


@pytest.mark.parametrize("kind", ["gee", "cluster", "weights"])
def test_the_sampled_prevalence_of_a_wrapped_logit_is_the_sample_mean(kind):
    data, family = panel(2), sm.families.Binomial()
    units, y = data["g"], data["y"]
    if kind == "gee":
        result = smf.gee("y ~ x", "g", data, family=family).fit()
    elif kind == "cluster":
        result = smf.logit("y ~ x", data).fit(cov_type="cluster", cov_kwds={"groups": units})
    else:
        result = smf.glm("y ~ x", data, family=family, freq_weights=data["w"]).fit()
        y = y.repeat(data["w"]).reset_index(drop=True)
        units = y.index
    risk = pm.wrap(result).pa_predict(average=True, covariates="sampled")
    assert risk.std_error[0] == pytest.approx(y.groupby(units).mean().sem(), rel=1e-5)


def test_a_large_sample_joint_test_needs_a_cluster_more_than_its_restrictions():
    fit = pm.glmm("y ~ x + income + days + flag", panel(0, 5, 60), "g")
    coefs = fit.fit(cov_type="cluster", use_t=False).conditional_coefs()
    assert coefs.contrast(np.eye(5)[:4]).joint_test().df == 4
    with pytest.raises(pm.ProbitmargError, match="too few clusters"):
        coefs.joint_test()
    # Rounding can give the sandwich a fifth direction, so the count of clusters decides too.
    with pytest.raises(pm.ProbitmargError, match="too few clusters"):
        coefs.spread.freedom.jointly(np.eye(5))


def test_the_roughest_bound_on_the_degrees_of_freedom_is_still_a_bound(monkeypatch):
    monkeypatch.setattr("probitmarg.inference.leverage._MOST_PRODUCTS", 0)
    x, y, g = least_squares(0, 40, 20, 40)
    ratio = spread_of(x, y, g, np.eye(20)).df / linear_cr2(x, y, g, np.eye(20))[1]
    assert ratio.max() <= 1.001
    assert np.median(ratio) > 0.5
