"""Survey designs, against R's survey package and linearisation by hand."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import probitmarg as pm
from probitmarg.engines.quadrature.engine import QuadratureEngine
from tests.support import CDF, LINKS, assert_same, jacobian, normal_grid, panel

NHANES = pm.Survey("weight", strata="stratum", psu="psu")
DESIGN = pm.Survey("wt", strata="stratum", psu="site", cluster_weights="cw")


def surveyed(seed=0, **options):
    data, rng = panel(seed, 72, **options), np.random.default_rng(seed)
    cw = rng.integers(1, 4, 72)[data["g"]]
    grade = data["y"] + (data["x"] + rng.normal(size=len(data)) > 0.5)
    return data.assign(
        cw=cw, wt=cw * rng.lognormal(0, 0.4, len(data)), stratum=data["site"] % 4, grade=grade
    )


def design_cov(influence, strata, psu):
    totals = pd.DataFrame(influence).groupby([np.asarray(strata), np.asarray(psu)]).sum()
    return sum(len(each) * np.atleast_2d(np.cov(each.T)) for _, each in totals.groupby(level=0))


def test_nhanes_matches_r():
    data = pm.datasets.nhanes()
    fit = pm.glm("high_cholesterol ~ sex + age", data, link="logit", survey=NHANES).fit()
    names = ["Intercept", "sex[T.male]", "age[T.60+]"]
    assert_allclose(fit.params[names], [-4.6402902, -0.2056159, 3.035699], rtol=1e-5)
    assert_allclose(fit.bse[names], [0.3338219, 0.08632393, 0.3500938], rtol=1e-5)
    overall, by_sex = fit.pa_predict(average=True), fit.pa_predict(by="sex")
    assert_allclose([*overall.estimate, *overall.std_error], [0.11214296, 0.00544584], rtol=1e-5)
    assert_allclose(by_sex.estimate, [0.1230735, 0.1007248], rtol=1e-5)
    assert_allclose(by_sex.std_error, [0.006460605, 0.00683451], rtol=1e-5)
    assert_allclose([*overall.df, *by_sex.df, *fit.marginal_coefs().df], 16)
    assert "F(3, 14)" in fit.average_marginal_effects("age").joint_test().method
    assert "31 PSUs in 15 strata" in str(fit.summary())


@pytest.mark.parametrize("strata", ["stratum", None])
@pytest.mark.parametrize("psu", ["site", None])
@pytest.mark.parametrize("left_out", ["y", "wt"])
def test_a_subgroup_keeps_the_whole_design(strata, psu, left_out):
    data = surveyed()
    inside = ((data["site"] > 2) & (data["dose"] > -0.2)).to_numpy()
    shown = data.assign(
        **{left_out: data[left_out].where(inside, 0 if left_out == "wt" else np.nan)}
    )
    fit = pm.glm("y ~ x", shown, link="logit", survey=pm.Survey("wt", strata=strata, psu=psu)).fit()

    x, w = np.column_stack([np.ones(len(data)), data["x"]]), data["wt"].to_numpy() * inside
    p = special.expit(x @ fit.params)
    on_beta = (x.T * w * (data["y"].to_numpy() - p)).T @ np.linalg.inv((x.T * w * p * (1 - p)) @ x)
    assert_allclose(on_beta.sum(0), 0, atol=1e-9)
    units = data[strata] if strata else 0 * w, data[psu] if psu else data.index
    assert_allclose(fit.cov_params(), design_cov(on_beta, *units), rtol=1e-5)
    shares = np.array([w * (data["arm"] == arm) for arm in (0, 1)])
    shares /= shares.sum(1, keepdims=True)
    on_means = (shares * (p - (shares @ p)[:, None])).T + on_beta @ ((shares * p * (1 - p)) @ x).T
    risks = fit.pa_predict(by="arm")
    assert_allclose(risks.cov(), design_cov(on_means, *units), rtol=1e-5)
    assert_allclose(risks.std_error**2, np.diag(risks.cov()))
    gap = design_cov(np.diff(on_means), *units)[0]
    assert_allclose(risks.pairwise().std_error ** 2, gap, rtol=1e-5)
    assert_allclose(risks.df, len(set(units[1])) - len(set(units[0])))


@pytest.mark.parametrize("link", LINKS)
def test_the_pseudo_likelihood_matches_brute_force(link):
    data = surveyed(1)
    fit = pm.glmm("y ~ x", data, "g", link=link, survey=DESIGN).fit()
    within = (data["wt"] / data.groupby("g")["wt"].transform("mean")).to_numpy()[:, None]
    first, (nodes, mass) = data.groupby("g").first(), normal_grid(0.05)

    def of_clusters(params):
        eta = (params[0] + params[1] * data[["x"]].to_numpy() + np.sqrt(params[2]) * nodes).clip(
            -7, 7
        )
        p = CDF[link](eta).clip(1e-300, 1 - 1e-16)
        logs = within * np.log(np.where(data[["y"]], p, 1 - p))
        return first["cw"].to_numpy() * np.log(np.exp(logs.reshape(72, 6, -1).sum(1)) @ mass)

    params = fit.params.to_numpy()
    hessian = jacobian(lambda x: jacobian(of_clusters, x, 1e-4).sum(0), params, 1e-3)
    influence = jacobian(of_clusters, params) @ np.linalg.inv(-hessian)
    assert (np.abs(influence.sum(0)) < 2e-3 * fit.bse).all()
    expected = design_cov(influence, first["stratum"], first["site"])
    assert_allclose(fit.bse, np.sqrt(np.diag(expected)), rtol=2e-3)
    rows = fit.pa_predict().estimate
    assert_allclose(fit.pa_predict(average=True).estimate, np.average(rows, weights=data["wt"]))
    of_each = (rows * within[:, 0]).reshape(72, 6).mean(1)
    balanced = fit.pa_predict(average=True, balance="clusters")
    assert_allclose(balanced.estimate, np.average(of_each, weights=first["cw"]))


@pytest.mark.parametrize(
    ("formula", "tolerance"),
    [
        ("y ~ x + (1 | g)", 1e-4),
        ("y ~ x + (1 + x | g)", 3e-3),
        ("y ~ x + (1 | g/flag)", 3e-3),
        ("grade ~ x + (1 | g)", 1e-4),
        ("y ~ x + (1 + x | g) + (1 | g:flag)", 0.05),
    ],
)
def test_whole_cluster_weights_equal_repeated_clusters(formula, tolerance):
    data, ordinal = surveyed(2, slope_sd=0.6, size=10), formula.startswith("grade")
    copies = (data[data["cw"] > k].assign(g=data["g"] + 100 * k) for k in range(3))
    repeated = pm.glmm(formula, pd.concat(copies), ordinal=ordinal, cluster="site").fit(
        cov_type="cluster"
    )
    survey = pm.Survey("cw", psu="site", cluster_weights="cw")
    fit = pm.glmm(formula, data, ordinal=ordinal, survey=survey).fit()
    assert_same(fit.conditional_coefs(), repeated.conditional_coefs(), tolerance)
    effects = (x.average_marginal_effects(covariates="sampled") for x in (fit, repeated))
    assert_same(*effects, tolerance)


def test_both_engines_weight_alike(monkeypatch):
    model = pm.glmm("y ~ x + arm", surveyed(3), "g", survey=DESIGN)
    exact = model.fit()
    monkeypatch.setattr(QuadratureEngine, "takes", lambda random: False)
    assert_same(model.fit().marginal_coefs(), exact.marginal_coefs(), 0.02)


@given(st.floats(-8, 8), st.floats(-8, 8), st.integers(0, 9))
def test_the_scale_of_the_weights_and_the_order_of_rows_change_nothing(first, second, seed):
    data = surveyed(4)
    other = data.assign(wt=data["wt"] * 10**first, cw=data["cw"] * 10**second)
    other = other.sample(frac=1, random_state=seed).assign(site=lambda x: x["site"] // 4)
    fits = [pm.glmm("y ~ x + arm", each, "g", survey=DESIGN).fit() for each in (data, other)]
    assert_same(*(fit.average_marginal_effects() for fit in fits), 1e-5)
    assert_allclose(fits[0].llf, fits[1].llf)


def test_overall_weights_alone_say_what_is_assumed():
    data = surveyed()
    fit = pm.glmm("y ~ x", data, "g", survey=pm.Survey("wt")).fit()
    means = data.groupby("g")["wt"].transform("mean")
    stated = pm.glmm("y ~ x", data, "g", survey=pm.Survey("wt", cluster_weights=means)).fit()
    assert_same(fit.marginal_coefs(), stated.marginal_coefs())
    assert "assumed" in str(fit.summary())
    assert "assumed" not in str(stated.summary())
    assert_allclose(fit.marginal_coefs().df, 71)


def test_counts_equal_their_rows():
    data = surveyed().assign(wt=lambda x: x["cw"] * (1 + x["flag"]))
    keys = ["g", "site", "stratum", "cw", "wt", "flag"]
    cells = data.groupby(keys, as_index=False)["y"].agg(["sum", "size"])
    counted = pm.glmm("sum / size ~ flag", cells, "g", survey=DESIGN).fit()
    single = pm.glmm("y ~ flag", data, "g", survey=DESIGN).fit()
    assert_same(counted.pa_predict(by="flag"), single.pa_predict(by="flag"), 1e-4)
    assert (counted.simulate(data=cells, seed=0)[0] <= cells["size"]).all()


def test_the_bootstrap_follows_the_design():
    fit = pm.glm("high_cholesterol ~ sex", pm.datasets.nhanes(), survey=NHANES).fit()
    risks, boot = fit.pa_predict(by="age"), pm.bootstrap(fit, 400, seed=0)
    assert_allclose(boot.bse, fit.bse, rtol=0.12)
    assert_allclose(boot.pa_predict(by="age").std_error, risks.std_error, rtol=0.12)
    units = fit.record.problem.units
    drawn = units.redrawn(np.random.default_rng(0))
    assert_allclose(np.bincount(units.strata, drawn), np.bincount(units.strata))


@pytest.mark.parametrize(
    "formula", ["y ~ x", "grade ~ x", "y ~ x + (1 | g)", "grade ~ x + (1 + x | g)"]
)
@pytest.mark.parametrize("penalty", [None, "firth"])
def test_every_report_runs(formula, penalty):
    data = surveyed(slope_sd=0.5).assign(x=lambda rows: rows["x"].where(rows["site"] > 0))
    model, ordinal = pm.glmm if "|" in formula else pm.glm, formula.startswith("grade")
    fit = model(formula, data, survey=DESIGN, ordinal=ordinal, penalty=penalty).fit()
    text = str(fit.summary())
    assert "design-based" in text
    assert "AIC" not in text
    assert "Calibration" in str(pm.diagnose(fit))
    assert pm.diagnose(fit).plot().size == 2
    assert np.isfinite(fit.conf_int().to_numpy()).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"stratum": lambda x: np.where(x["site"] == 3, 9, 0)},
            "stratum 9 of 'stratum' has a single PSU",
        ),
        ({"wt": lambda x: x["wt"].where(x.index != 5, -1)}, "weight is negative in 1 rows"),
        ({"wt": lambda x: x["wt"].where(x.index != 5)}, "weight is missing in 1 rows"),
        ({"cw": lambda x: x["cw"].where(x.index != 5)}, "cluster weight is missing"),
        ({"cw": lambda x: x["cw"].where(x.index != 5, 7)}, "varies within g 0"),
        ({"site": lambda x: x["site"].where(x.index != 5)}, "'site' is missing in 1 rows"),
        ({"site": lambda x: x["site"].where(x.index != 5, 4)}, "cluster 0 of 'g' spans"),
        ({"wt": 0}, "0 in every row"),
    ],
)
def test_a_broken_design_is_named(changes, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.glmm("y ~ x", surveyed().assign(**changes), "g", survey=DESIGN)


def test_empty_rows_are_no_part_of_the_design():
    data = surveyed()
    fits = (
        pm.glm("y ~ x", each, survey=pm.Survey("wt", strata="stratum")).fit()
        for each in (data, data.reindex(range(-3, len(data))))
    )
    assert_same(*(fit.pa_predict(average=True) for fit in fits))


def test_what_has_no_meaning_is_refused():
    data = surveyed()
    model = pm.glmm("y ~ x", data, "g", survey=DESIGN)
    fit = model.fit()
    for call in (
        fit.lr_test,
        lambda: pm.glm("y ~ 1", data).fit().lr_test(fit),
        lambda: fit.aic,
        lambda: fit.bic,
        lambda: model.fit(cov_type="nonrobust"),
        lambda: pm.compare_gee(fit),
        lambda: pm.bootstrap(fit, 9, kind="parametric"),
        lambda: pm.glmm("y ~ x + (1 | g) + (1 | days)", data, survey=DESIGN),
        lambda: pm.glm("y ~ x", data, survey=DESIGN, freq_weights="w"),
        lambda: pm.glm("y ~ x", data, survey=DESIGN, cluster="g"),
        lambda: pm.glm("y ~ x", data, survey="wt"),
    ):
        with pytest.raises(pm.ProbitmargError, match="urvey"):
            call()
    assert np.isnan(fit.pvalues["tau2"])
