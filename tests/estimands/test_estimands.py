"""Every model, link and estimand, against plain loops over rebuilt designs."""

from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probitmarg as pm
from tests.support import LINKS, assert_same, brute_mean, jacobian, panel

DATA = panel(1, 64, 8, 1.0, 0.8, 0.8)
TERMS = "x * kind + I(x**2) + np.log(income) + arm + flag + I(days > 5)"
BARS = {"intercept": "(1 | g)", "slope": "(1 + x | g)", "nested": "(1 | site/g)"}
QUESTIONS = {
    "coefficients": lambda fit: fit.marginal_coefs(),
    "rows": lambda fit: fit.pa_predict(DATA[:4]),
    "scenarios": lambda fit: fit.pa_predict(at={"x": [-1, 1]}, by="arm", weights="income"),
    "effects": lambda fit: fit.average_marginal_effects(by="flag"),
    "at means": lambda fit: fit.average_marginal_effects(at="means"),
    "derivatives": lambda fit: fit.average_marginal_effects(discrete=False),
    "ratio": lambda fit: fit.average_marginal_effects({"x": (0, 1), "kind": None}, scale="ratio"),
    "odds ratio": lambda fit: fit.average_marginal_effects("arm", scale="odds_ratio"),
    "elasticity": lambda fit: fit.average_marginal_effects(["x", "income"], scale="elasticity"),
}


@cache
def fitted(kind, link):
    return pm.glmm(
        f"y ~ {TERMS} + {BARS[kind]}", DATA, link=link, offset="dose", freq_weights="w"
    ).fit(cov_type="cluster")


def probabilities(fit, link, **changes):
    data = DATA.assign(**changes)
    (design,) = patsy.build_design_matrices([patsy.dmatrix(TERMS, DATA).design_info], data)
    z = np.column_stack(
        [np.ones(len(data)), data["x"] if "x" in fit.cov_re else np.ones(len(data))]
    )
    z = z[:, : len(fit.cov_re)]
    return brute_mean(
        link,
        design @ fit.fe_params.to_numpy() + data["dose"],
        (z @ fit.cov_re.to_numpy() * z).sum(1),
    )


def with_params(fit, params):
    other = copy(fit)
    other.record = replace(fit.record, params=params)
    return other


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("kind", BARS)
def test_covariance_is_the_delta_method_over_all_parameters(kind, link, question):
    fit, ask = fitted(kind, link), QUESTIONS[question]
    slopes = jacobian(
        lambda params: ask(with_params(fit, params)).estimate, fit.record.params, 1e-4
    )
    expected = slopes @ fit.cov_params().to_numpy() @ slopes.T
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    assert_allclose(ask(fit).cov() / scale, expected / scale, atol=2e-5)


AVERAGES = {
    "risks": lambda fit, **x: fit.pa_predict(at={"x": [-1, 1]}, by="flag", **x),
    "effects": lambda fit, **x: fit.average_marginal_effects(["x", "income", "kind"], **x),
    "linear term": lambda fit, **x: fit.average_marginal_effects("arm", discrete=False, **x),
    "ratio": lambda fit, **x: fit.average_marginal_effects("arm", by="kind", scale="ratio", **x),
    "elasticity": lambda fit, **x: fit.average_marginal_effects("x", scale="elasticity", **x),
    "balanced": lambda fit, **x: fit.pa_predict(by="arm", balance="factors", **x),
}


@pytest.mark.parametrize("question", AVERAGES)
@pytest.mark.parametrize(("kind", "link"), [("slope", "logit"), ("nested", "probit")])
def test_sampled_covariates_add_each_clusters_pull_on_the_average(kind, link, question):
    fit, ask = fitted(kind, link), AVERAGES[question]
    clusters, size = DATA["site" if kind == "nested" else "g"].to_numpy(), fit.n_groups
    slopes = jacobian(lambda x: ask(with_params(fit, x)).estimate, fit.record.params, 1e-4)
    pulls = jacobian(lambda x: ask(fit, weights=DATA["w"] * x[clusters]).estimate, np.ones(size))
    errors = fit.record.uncertainty
    influence = slopes @ errors.root @ errors.scores + pulls * np.sqrt(size / (size - 1))
    sampled = ask(fit, covariates="sampled")
    assert_allclose(sampled.std_error, np.linalg.norm(influence, axis=1), rtol=2e-5)
    assert_allclose(
        sampled.cov(), influence @ influence.T, atol=4e-5 * sampled.std_error.min() ** 2
    )
    total = sampled.contrast(np.ones(len(sampled)))
    assert total.std_error[0] == pytest.approx(np.linalg.norm(influence.sum(0)), rel=2e-5)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("kind", BARS)
def test_values_match_rebuilt_designs(kind, link):
    fit = fitted(kind, link)

    def mean(**changes):
        return np.average(probabilities(fit, link, **changes), weights=DATA["w"])

    expected = {
        ("x", "dy/dx"): (mean(x=DATA["x"] + 1e-4) - mean(x=DATA["x"] - 1e-4)) / 2e-4,
        ("kind", "beta - alpha"): mean(kind="beta") - mean(kind="alpha"),
        ("kind", "gamma - alpha"): mean(kind="gamma") - mean(kind="alpha"),
        ("income", "dy/dx"): (
            mean(income=DATA["income"] + 1e-6) - mean(income=DATA["income"] - 1e-6)
        )
        / 2e-6,
        ("arm", "1 - 0"): mean(arm=1) - mean(arm=0),
        ("flag", "True - False"): mean(flag=True) - mean(flag=False),
        ("days", "True - False"): mean(days=9) - mean(days=0),
    }
    effects = fit.average_marginal_effects()
    assert list(effects.labels.itertuples(index=False)) == list(expected)
    assert_allclose(effects.estimate, list(expected.values()), atol=1e-7)
    p = probabilities(fit, link)
    assert_allclose(fit.pa_predict().estimate, p, atol=1e-9)
    high, low = mean(arm=1), mean(arm=0)
    for scale, value in {
        "ratio": high / low,
        "odds_ratio": high / low * (1 - low) / (1 - high),
    }.items():
        assert fit.average_marginal_effects("arm", scale=scale).estimate[0] == pytest.approx(value)
    up, down = (probabilities(fit, link, x=DATA["x"] * factor) for factor in (1.0001, 0.9999))
    elasticity = np.average((up - down) / 2e-4 / p, weights=DATA["w"])
    assert fit.average_marginal_effects("x", scale="elasticity").estimate[0] == pytest.approx(
        elasticity, abs=1e-6
    )
    density = (
        probabilities(fit, link, dose=DATA["dose"] + 1e-4)
        - probabilities(fit, link, dose=DATA["dose"] - 1e-4)
    ) / 2e-4
    assert fit.standardization_factor() == pytest.approx(np.average(density, weights=DATA["w"]))
    assert_allclose(fit.mills_ratios(), np.transpose([density / p, density / (1 - p)]), rtol=1e-5)
    target = {"probit": stats.norm, "logit": stats.logistic, "cloglog": stats.gumbel_l}[link].ppf(p)
    projection = smf.wls(
        f"target ~ {TERMS} + dose", DATA.assign(target=target), weights=DATA["w"]
    ).fit()
    assert_allclose(
        fit.marginal_coefs().estimate, projection.params[fit.fe_params.index], atol=1e-6
    )


def hinge(values):
    return np.maximum(values - 0.3, 0)


@pytest.mark.parametrize(
    "term",
    [
        "bs(x, df=5)",
        "cr(x, df=4, constraints='center')",
        "center(x) + I(center(x)**2)",
        "standardize(x):kind",
        "x + hinge(x)",
        "hinge(x)",
        "I(x * (kind == 'beta'))",
        "np.log(x + 4) * Q('dose')",
        "I(x * income) + x:C(arm, Sum)",
        "np.clip(x, 0.1, 0.2)",
    ],
)
def test_slopes_through_any_term(term):
    result = smf.probit(f"y ~ {term}", DATA).fit(disp=0)
    x = DATA["x"]
    up, down = (x + 1e-7).clip(upper=x.max()), (x - 1e-7).clip(lower=x.min())
    expected = (
        (result.predict(DATA.assign(x=up)) - result.predict(DATA.assign(x=down))) / (up - down)
    ).mean()
    effect = pm.wrap(result).average_marginal_effects("x")
    assert effect.estimate[0] == pytest.approx(expected, rel=1e-6)
    ours = pm.glmm(f"y ~ {term}", DATA, "g").fit()
    assert list(ours.fe_params.index) == list(result.params.index)
    by_arrays = pm.GLMM(DATA["y"], result.model.exog, DATA["g"]).fit()
    assert_same(ours.pa_predict(DATA), by_arrays.pa_predict())


def test_slope_of_a_log_that_spans_many_orders():
    data = DATA.assign(z=np.exp(4 * DATA["x"]))
    result = smf.probit("y ~ np.log(z)", data).fit(disp=0)
    expected = (stats.norm.pdf(result.fittedvalues) * result.params.iloc[1] / data["z"]).mean()
    assert pm.wrap(result).average_marginal_effects().estimate[0] == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize(
    ("term", "contrasts", "values"),
    [
        ("I((days > 5) * 1.0)", ["1 - 0"], [0, 9]),
        ("np.where(days > 5, 'late', 'early')", ["late - early"], [0, 9]),
        (
            "I(days > 3) + I(days > 6)",
            ["(True, False) - (False, False)", "(True, True) - (False, False)"],
            [0, 5, 9],
        ),
        ("pd.cut(days, [-1, 5, 10])", ["(5, 10] - (-1, 5]"], [0, 9]),
    ],
)
def test_steps(term, contrasts, values):
    fit = pm.glmm(f"y ~ {term}", DATA, "g").fit()
    effects = fit.average_marginal_effects()
    assert list(effects.labels["contrast"]) == contrasts
    assert_same(effects, fit.average_marginal_effects({"days": values}))


@pytest.mark.parametrize(
    "jump", ["I(days > 5)", "I((days > 5) * 1.0)", "I((days >= 5) * 1.0)", "I((days > 0) * 1.0)"]
)
def test_a_jump_adds_nothing_to_a_slope(jump):
    fit = pm.glmm(f"y ~ days + {jump}", DATA, "g").fit()
    expected = fit.params["days"] * fit.standardization_factor()
    assert fit.average_marginal_effects().estimate[0] == pytest.approx(expected)


def test_an_infinite_slope_is_refused():
    fit = pm.glmm("y ~ np.sqrt(days)", DATA, "g").fit()
    with pytest.raises(pm.ProbitmargError, match="infinite slope where days is 0"):
        fit.average_marginal_effects()
    assert np.isfinite(fit.average_marginal_effects(at={"days": 4}).estimate).all()


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I((x - np.mean(x)) / np.std(x))",
        "I(x / x.max())",
        "I(x > np.percentile(x, 50))",
        "I(x.rank())",
        "I(x - x.groupby(g).transform('mean'))",
        "pd.qcut(x, 3)",
        "DATA.x",
    ],
)
def test_terms_that_change_with_the_rows_are_refused(term):
    for fit in (
        pm.glmm(f"y ~ {term}", DATA, "g").fit(),
        pm.wrap(smf.probit(f"y ~ {term}", DATA).fit(disp=0)),
    ):
        assert np.isfinite(fit.pa_predict().estimate).all()
        with pytest.raises(pm.ProbitmargError, match=r"center\(x\)"):
            fit.average_marginal_effects()
        with pytest.raises(pm.ProbitmargError, match=r"center\(x\)"):
            fit.pa_predict(DATA[:5])


def test_the_reference_level_is_the_formulas():
    fit = pm.glmm("y ~ C(kind, Treatment('beta')) + C(w)", DATA, "g").fit()
    contrasts = list(fit.average_marginal_effects().labels["contrast"])
    assert contrasts == ["alpha - beta", "gamma - beta", "2 - 1", "3 - 1"]


def test_at_means_uses_means_and_shares():
    result = smf.probit("y ~ kind + x + I(x**2)", DATA).fit(disp=0)
    fit = pm.wrap(result)
    expected = []
    for _, rows in DATA.groupby("arm"):
        point = result.model.exog[rows.index].mean(0)
        expected.append(stats.norm.cdf(result.params @ [*point[:4], point[3] ** 2]))
    assert_allclose(fit.pa_predict(at="means", by="arm").estimate, expected)


def test_at_and_by_are_labelled_and_ordered():
    fit = fitted("intercept", "probit")
    frame = fit.pa_predict(at={"x": [0, 1], "kind": ["BETA "]}, by=["arm", "flag"]).summary_frame()
    assert list(frame)[:5] == ["x", "kind", "arm", "flag", "estimate"]
    for row in frame.itertuples():
        rows = (DATA["arm"] == row.arm) & (DATA["flag"] == row.flag)
        p = probabilities(fit, "probit", x=row.x, kind=row.kind)
        assert row.estimate == pytest.approx(np.average(p[rows], weights=DATA["w"][rows]))
    effects = fit.average_marginal_effects(
        ["kind", "x"], at={"income": [1, 2]}, by="arm"
    ).summary_frame()
    for row in effects.itertuples():
        alone = fit.average_marginal_effects(
            row.term, data=DATA[DATA["arm"] == row.arm], at={"income": row.income}
        )
        assert row.estimate == pytest.approx(
            alone.estimate[list(alone.labels["contrast"]).index(row.contrast)]
        )


def test_new_data_keep_their_index_and_their_gaps():
    fit = fitted("intercept", "logit")
    new = DATA[:3].set_axis(list("cab")).assign(x=[0.0, np.nan, 1.0])
    frame = fit.pa_predict(new).summary_frame()
    assert list(frame.index) == list("cab")
    assert list(frame["estimate"].isna()) == [False, True, False]
    assert fit.pa_predict(new.drop(columns="x"), at={"x": 0}).estimate.shape == (1,)
    assert pd.Index.equals(fit.pa_predict().summary_frame().index, DATA.index)


@pytest.mark.parametrize("jump", ["+ np.ceil(x)", "- 3 * np.ceil(x)", "- 3 * np.floor(x)"])
def test_a_jump_adds_nothing_to_the_slope_of_rows_that_lie_on_it(jump):
    data = DATA.assign(x=DATA["x"].round(1))
    result = smf.ols(f"y ~ I(x {jump})", data).fit()
    effect = pm.wrap(result).average_marginal_effects("x")
    assert effect.estimate[0] == pytest.approx(result.params.iloc[1], rel=1e-6)
