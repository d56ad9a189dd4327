"""pm.glm, against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probitmarg as pm
from tests.support import LINKS, assert_same, linear_cr2, panel, planted

pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
DATA = panel(1).assign(n=lambda d: d["w"] + 1, s=lambda d: d["y"] + d["flag"])
FORMULA = "x * arm + kind"


def theirs(link, left="y", data=DATA, fit=None, **options):
    family = sm.families.Binomial(
        getattr(sm.families.links, {"cloglog": "CLogLog"}.get(link, link.title()))()
    )
    model = smf.glm(f"{left} ~ {FORMULA}", data, family=family, **options)
    return model.fit(method="newton", tol=1e-12, **fit or {})


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("ours", "left", "options"),
    [
        ("y", "y", {}),
        ("y", "y", {"offset": DATA["dose"]}),
        ("y", "y", {"freq_weights": DATA["w"]}),
        ("s / n", "s + I(n - s)", {}),
    ],
)
def test_it_is_statsmodels_fit(link, ours, left, options):
    fit = pm.glm(f"{ours} ~ {FORMULA}", DATA, link=link, **options).fit(cov_type="nonrobust")
    result = theirs(link, left, **options)
    assert_allclose([fit.params, fit.bse], [result.params, result.bse], rtol=2e-5)
    assert_allclose(fit.conf_int(0.1), result.conf_int(0.1), atol=2e-5)
    assert_allclose([fit.tvalues, fit.pvalues], [result.tvalues, result.pvalues], rtol=2e-4)
    assert_allclose([fit.llf, fit.aic], [result.llf, result.aic])
    assert fit.bic == pytest.approx(-2 * result.llf + 6 * np.log(result.model.wnobs))
    assert_same(fit.average_marginal_effects(), pm.wrap(result).average_marginal_effects(), 2e-5)


def test_its_sandwiches():
    model = pm.glm(f"y ~ {FORMULA}", DATA, link="logit", cluster="site")
    result = theirs("logit", fit={"cov_type": "cluster", "cov_kwds": {"groups": DATA["site"]}})
    assert_allclose(model.fit(cov_type="cluster").bse, result.bse * np.sqrt(354 / 359), rtol=1e-6)
    spread = np.sqrt(result.fittedvalues * (1 - result.fittedvalues)).to_numpy()
    x, y = result.model.exog * spread[:, None], result.resid_response.to_numpy() / spread
    for fit, units in {
        model.fit(): DATA["site"].to_numpy(),
        pm.glm(f"y ~ {FORMULA}", DATA, link="logit").fit(): np.arange(360),
    }.items():
        errors, df = linear_cr2(x, y, units, np.eye(6))
        assert_allclose(fit.bse, errors, rtol=1e-4)
        assert_allclose(fit.conditional_coefs().df, df, rtol=0.01)


def test_arrays_and_cluster_means():
    with_means = DATA.assign(one=1, m=DATA.groupby("g")["x"].transform("mean"))
    by_hand = pm.GLM(DATA["y"], with_means[["one", "x", "m"]], cluster=DATA["g"]).fit()
    fit = pickle.loads(pickle.dumps(pm.glm("y ~ x", DATA, cluster="g", cluster_means="x").fit()))
    assert_same(fit.marginal_coefs(), by_hand.marginal_coefs())
    assert "60 (g)" in str(fit.summary())


def test_likelihood_ratios_between_all_our_fits():
    small, large = (pm.glm(f"y ~ {terms}", DATA).fit() for terms in ("x", "x + kind"))
    assert large.lr_test(small).pvalue == pytest.approx(
        stats.chi2.sf(2 * (large.llf - small.llf), 2)
    )
    mixed = pm.glmm("y ~ x", DATA, "g").fit()
    assert mixed.lr_test(small).statistic == pytest.approx(mixed.lr_test().statistic)
    assert mixed.lr_test(small).pvalue == pytest.approx(mixed.lr_test().pvalue)
    with pytest.raises(pm.ProbitmargError, match="no random effects to test"):
        small.lr_test()


@pytest.mark.parametrize(("kind", "cov_type"), [("cluster", "robust"), ("parametric", "nonrobust")])
def test_its_bootstrap(kind, cov_type):
    fit = pm.glm("y ~ x + arm", DATA, cluster="g" if kind == "cluster" else None).fit(
        cov_type=cov_type
    )
    boot = pm.bootstrap(fit, 400, kind=kind, seed=0)
    assert isinstance(boot, pm.GLMResults)
    assert_allclose(boot.bse, fit.bse, rtol=0.1)


@pytest.mark.parametrize("cluster", [None, "site"])
def test_its_influence_is_that_of_refits(cluster):
    fit = pm.glm("y ~ x + arm", DATA, cluster=cluster).fit()
    influence, units = pm.diagnose(fit).influence, DATA.index if cluster is None else DATA[cluster]
    for unit in influence["cooks_distance"].nlargest(3).index:
        change = fit.params - pm.glm("y ~ x + arm", DATA[units != unit]).fit().params
        assert_allclose(influence.loc[unit][:3], change, atol=0.03 * fit.bse.min())
        cov = fit.model.fit(cov_type="nonrobust").cov_params()
        assert influence["cooks_distance"][unit] == pytest.approx(
            change @ np.linalg.solve(cov, change) / 3, rel=0.1
        )


def test_its_checks():
    diagnosis = pm.diagnose(
        pm.glm("y ~ x", planted("curve"), cluster="g").fit(cov_type="nonrobust")
    )
    text = " ".join(str(diagnosis).split())
    assert "Try a spline" in text
    assert "The trials are not independent" in text
    assert diagnosis.plot().shape == (1, 3)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | g)", {}, "Use pm.glmm"),
        ("y ~ x", {"cluster_means": "x"}, "needs clusters"),
        ("I(x > 0) ~ x", {}, "separation"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.glm(formula, DATA, **options)


def test_a_two_by_two_table_gets_woolfs_interval():
    table = pd.DataFrame({"arm": [0, 1], "events": [30, 15], "n": [100, 90]})
    fit = pm.glm("events / n ~ arm", table, link="logit").fit()
    margin = 1.959964 * np.sqrt(1 / 30 + 1 / 70 + 1 / 15 + 1 / 75)
    assert_allclose(
        fit.conf_int().loc["arm"],
        np.log(15 / 75 * 70 / 30) + np.array([-margin, margin]),
        atol=1e-6,
    )
    margin = 1.959964 * np.sqrt(0.3 * 0.7 / 100 + 5 / 36 / 90)
    ends = fit.average_marginal_effects().summary_frame()[["conf_low", "conf_high"]]
    assert_allclose(ends.iloc[0], 1 / 6 - 0.3 + np.array([-margin, margin]), atol=1e-6)
    assert "beyond chance" not in str(fit.summary()) + str(pm.diagnose(fit).summary())


def test_the_influence_of_a_repeated_row_is_that_of_one_copy():
    rows = panel()[["y", "arm", "kind"]]
    cells = rows.value_counts().reset_index()
    found = pm.diagnose(pm.glm("y ~ arm + kind", cells, freq_weights="count").fit()).influence
    each = pm.diagnose(pm.glm("y ~ arm + kind", rows).fit()).influence
    expected = each.groupby([rows[name] for name in rows]).mean().loc[rows.value_counts().index]
    assert_allclose(found, expected, atol=0.05 * expected.abs().max().max())


@pytest.mark.parametrize("groups", [None, "g"])
def test_links_are_compared_with_errors_for_larger_units(groups):
    data = panel()
    table = pm.compare_links("y ~ x", data, groups, cluster="site").to_frame()
    model = (
        pm.glmm("y ~ x", data, "g", cluster="site")
        if groups
        else pm.glm("y ~ x", data, cluster="site")
    )
    expected = model.fit().average_marginal_effects().std_error[0]
    assert table.loc[("x", "dy/dx", "std_error"), "probit"] == pytest.approx(expected)
    assert table.loc[("x", "dy/dx", "std_error"), "lpm"] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("size", range(3, 8))
def test_a_saturated_table_has_binomial_errors(size, link):
    table = pd.DataFrame({"cell": range(size), "events": np.arange(size) ** 2 + 7, "n": 90})
    fit = pm.glm("events / n ~ C(cell)", table, link=link).fit()
    risk = table["events"].to_numpy() / 90
    variance = risk * (1 - risk) / 90
    z = (risk[1:] - risk[0]) / np.sqrt(variance[1:] + variance[0])
    assert_allclose(
        fit.average_marginal_effects().summary_frame()["p_value"], 2 * stats.norm.sf(z), rtol=1e-4
    )
    assert np.isinf(fit.conditional_coefs().df).all()
    assert "chi-square" in fit.conditional_coefs().joint_test().method
