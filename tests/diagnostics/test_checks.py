"""Each check, on clean data and on data with its fault planted."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import load, panel, planted

ALARMS = {
    "curve": "Try a spline",
    "dependent": "cluster_means=['x']",
    "skewed": "do not look normal",
    "two peaks": "do not look normal",
    "slopes": "do not capture all the dependence",
}


def findings(fit):
    return " ".join(str(pm.diagnose(fit).summary()).split())


@pytest.mark.parametrize("fault", ALARMS)
def test_a_planted_fault_is_found(fault):
    assert ALARMS[fault] in findings(pm.glmm("y ~ x", planted(fault), "g").fit())


def test_clean_data_rarely_raise_an_alarm():
    texts = [
        findings(pm.glmm("y ~ x", planted(None, seed, 150, 6), "g").fit()) for seed in range(60)
    ]
    for alarm in ALARMS.values():
        assert sum(alarm in text for text in texts) <= 7


def test_cluster_means_are_the_remedy():
    data = planted("dependent")
    remedied = pm.glmm("y ~ x", data, "g", cluster_means=["x"]).fit()
    assert abs(remedied.params["x"] - 0.5) < 2 * remedied.bse["x"]
    assert np.isnan(pm.diagnose(remedied).exogeneity_test.pvalue)
    for cov_type, factor in {"robust": 1, "nonrobust": 498 / 500}.items():
        test = pm.diagnose(pm.glmm("y ~ x", data, "g").fit(cov_type=cov_type)).exogeneity_test
        wider = remedied.model.fit(cov_type=cov_type)
        assert test.statistic == pytest.approx(wider.tvalues["mean(x)"] ** 2 * factor, rel=0.02)


@pytest.mark.parametrize(
    ("formula", "data", "outer"),
    [
        ("y ~ x + arm + (1 | g)", panel(1, 80), "g"),
        ("y ~ x + arm + (1 | g)", load("lopsided_clusters"), "g"),
        ("y ~ x + (1 | site/g)", panel(1, 160, outer_sd=1), "site"),
    ],
)
def test_influence_matches_real_refits(formula, data, outer):
    def estimates(rows):
        fit = pm.glmm(formula, rows).fit()
        parts = fit.variance_components(), fit.marginal_coefs()
        return np.hstack([[part.estimate, part.std_error] for part in parts])

    influence = pm.diagnose(pm.glmm(formula, data).fit()).influence
    whole, errors = estimates(data)
    for cluster in [*influence.index[:8], *influence["cooks_distance"].nlargest(4).index]:
        actual = whole - estimates(data[data[outer] != cluster])[0]
        assert_allclose(influence.loc[cluster][:-1] / errors, actual / errors, atol=0.04, rtol=0.1)


def test_an_outlying_cluster_is_named():
    data = planted(None, 1, 60)
    data.loc[data["g"] == 17, ["x", "y"]] = [4.0, False]
    data.loc[170:173, ["x", "y"]] = [-4.0, True]
    assert "leaving out g 17 moves x" in findings(pm.glmm("y ~ x", data, "g").fit())


@pytest.mark.parametrize("by", [None, "x"])
def test_calibration_errors_match_the_sampling_spread(by):
    tables = [
        pm.diagnose(pm.glmm("y ~ x", planted(None, seed, 100), "g").fit()).calibration(by, 4)
        for seed in range(150)
    ]
    spread = np.std([table["difference"] for table in tables], axis=0)
    assert_allclose(np.mean([table["std_error"] for table in tables], axis=0), spread, rtol=0.15)


@pytest.mark.parametrize("bars", ["(1 | g)", "(1 + x | g)", "(1 | site/g)"])
def test_calibration_by_cluster_has_unit_scatter(bars):
    data = panel(2, 800, 6, 1.0, 0.7 * ("x" in bars), 0.8 * ("site" in bars))
    diagnosis = pm.diagnose(pm.glmm(f"y ~ x + {bars}", data).fit())
    table = diagnosis.calibration("cluster")
    assert_allclose(table["observed"], data.groupby(table.columns[0])["y"].mean())
    assert (table["difference"] / table["std_error"]).std() == pytest.approx(1, abs=0.06)
    assert diagnosis.normality_test.pvalue > 0.01
    assert diagnosis.plot().shape == (2, 2)


def test_the_gradient_function_dips_between_two_peaks():
    clean, peaks = (
        pm.diagnose(pm.glmm("y ~ x", planted(f), "g").fit()).gradient_function()
        for f in (None, "two peaks")
    )
    assert_allclose(clean["estimate"][10:31], 1, atol=0.15)
    assert peaks["conf_high"][20] < 0.8


def test_toenail_sandwich_changes_the_month_12_conclusion():
    model = pm.glmm("severe ~ treatment * month", pm.datasets.toenail(), "patient")
    fits = [model.fit(cov_type=kind) for kind in ("nonrobust", "cluster")]
    frames = [
        fit.average_marginal_effects("treatment", at={"month": 12}).summary_frame() for fit in fits
    ]
    assert [round(frame["p_value"][0], 2) for frame in frames] == [0.04, 0.14]
    assert ["Report the default" in findings(fit) for fit in fits] == [True, False]


@pytest.mark.parametrize("predicted", ["nothing", "outcome", "effects"])
def test_cluster_size_is_checked(predicted):
    rng = np.random.default_rng(1)
    sizes = rng.integers(2, 16, 400)
    g, log_size = np.repeat(range(400), sizes), np.repeat(np.log(sizes / 7), sizes)
    x = rng.normal(size=len(g))
    eta = 0.5 * x + rng.normal(size=400)[g]
    eta += log_size * {"nothing": 0, "outcome": 0.6, "effects": 0.4 * x}[predicted]
    data = {"y": eta > rng.normal(size=len(g)), "x": x, "g": g, "size": log_size}
    diagnosis = pm.diagnose(pm.glmm("y ~ x", data, "g").fit())
    expected = "no sign" if predicted == "nothing" else f"it predicts the {predicted}"
    assert f"Cluster size: {expected}" in findings(diagnosis.fit)
    for formula, term, test in [
        ("y ~ x + size", "size", diagnosis.cluster_size_test),
        ("y ~ x * size", "x:size", diagnosis.cluster_size_effects_test),
    ]:
        by_hand = pm.glmm(formula, data, "g").fit().tvalues[term] ** 2
        assert test.statistic == pytest.approx(by_hand, rel=0.03)


def dynamic(seed, n_clusters, length):
    rng = np.random.default_rng(seed)
    b, x = rng.normal(size=n_clusters), rng.normal(size=(length + 1, n_clusters))
    y = rng.random((length + 1, n_clusters)) < 0.4
    for t in range(1, length + 1):
        y[t] = -0.8 + 0.9 * y[t - 1] + 0.4 * x[t] + b > rng.normal(size=n_clusters)
    rows = {"g": np.tile(range(n_clusters), length), "y": y[1:], "before": y[:-1], "x": x[1:]}
    return pd.DataFrame({name: np.ravel(each) for name, each in rows.items()}).sample(
        frac=1, random_state=0
    )


@pytest.mark.parametrize(("n_clusters", "length"), [(400, 7), (600, 3), (15, 80)])
@pytest.mark.parametrize("coding", [(0, 1), ("well", "ill"), (2, 1)])
def test_a_lagged_outcome_raises_no_alarm(n_clusters, length, coding):
    data = dynamic(0, n_clusters, length)
    data = data.assign(before=np.take(coding, data["before"]))[10:]
    fit = pm.glmm("y ~ before + x", data, "g").fit()
    text = findings(fit)
    assert "'before' is an earlier outcome" in text
    assert "cluster_means=" not in text and "Try a spline" not in text
    assert pm.diagnose(fit).exogeneity_test.df == 1
    assert "earlier outcome" in " ".join(str(pm.compare_gee(fit, "independence")).split())


def test_other_indicators_are_not_taken_for_lags():
    for seed in range(20):
        data = panel(seed, 300, 2 + seed % 4, tau=0.1).assign(late=lambda d: d.index % 2)
        data["close"] = data["y"] ^ (data["dose"] > 0.3)
        assert "earlier outcome" not in findings(
            pm.glmm("y ~ late + flag + close", data, "g").fit()
        )


def test_a_transformed_covariate_keeps_the_size_of_mundlaks_test():
    data = planted(None).assign(wage=lambda d: np.exp(d["x"]))
    tests = [
        pm.diagnose(pm.glmm(f"y ~ {x}", data, "g").fit()).exogeneity_test
        for x in ("x", "np.log(wage)")
    ]
    assert tests[0].statistic == pytest.approx(tests[1].statistic)


def test_checks_without_a_meaning_say_so():
    plain = pm.diagnose(smf.probit("y ~ x", planted("curve").astype({"y": int})).fit(disp=0))
    assert "Try a spline" in findings(plain.fit)
    assert "no random effects" in repr(plain.normality_test)
    slopes = pm.diagnose(pm.glmm("y ~ x + (x | g)", planted("slopes", 0, 60)).fit())
    with pytest.raises(pm.ProbitmargError, match="needs one random effect"):
        slopes.gradient_function()


def test_a_lag_is_recognised_in_series_with_gaps():
    data = dynamic(0, 200, 10).sample(frac=0.95, random_state=0)
    assert "'before' is an earlier outcome" in findings(pm.glmm("y ~ before + x", data, "g").fit())
