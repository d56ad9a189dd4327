import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import probitmarg as pm
from tests.support import assert_same, jacobian, panel

DATA = panel(3)
FORMULAS = {"a": "y ~ x", "b": "y ~ x + arm + kind"}


def influence(result, data, sampled=False):
    """Of each row on the average slope of x in a probit, from statsmodels' scores."""
    model, params = result.model, result.params.to_numpy()

    def slopes(beta):
        return beta[model.exog_names.index("x")] * stats.norm.pdf(model.exog @ beta)

    gradient = jacobian(lambda beta: slopes(beta).mean(), params)
    moves = model.score_obs(params) @ np.linalg.solve(-model.hessian(params), gradient)
    mix = sampled * (slopes(params) - slopes(params).mean()) / len(data)
    return pd.Series(moves + mix, data.index)


@pytest.mark.parametrize("cov_type", ["cluster", "nonrobust"])
@pytest.mark.parametrize("covariates", ["fixed", "sampled"])
def test_the_covariance_sums_over_the_clusters_in_common(cov_type, covariates):
    frames = {"a": DATA[DATA["g"] >= 10], "b": DATA[DATA["g"] < 45].sample(frac=1, random_state=0)}
    parts, sums = {}, {}
    for name, data in frames.items():
        labelled = data.assign(g=data["g"].map(" {}".format)) if name == "b" else data
        fit = pm.glm(FORMULAS[name], labelled, cluster="g").fit(cov_type=cov_type)
        parts[name] = fit.average_marginal_effects("x", covariates=covariates)
        result = smf.probit(FORMULAS[name], data).fit(disp=0)
        own = influence(result, data, covariates == "sampled").groupby(data["g"]).sum()
        sums[name] = own * np.sqrt(len(own) / (len(own) - 1))
    moves, stacked = pd.DataFrame(sums).fillna(0), pm.stack(parts)
    if cov_type == "cluster":
        assert_allclose(stacked.cov(), moves.T @ moves, rtol=1e-5)
    else:  # it has the default sandwich, which is a little wider
        assert_allclose(stacked.cov() / (moves.T @ moves).to_numpy(), 1.03, atol=0.03)
        assert "sandwich errors here" in stacked.notes[0]
    assert "share 35 of their 60 units" in stacked.notes[0]
    assert stacked.contrast("b - a").estimate == pytest.approx(np.diff(stacked.estimate))


def test_wrapped_fits_are_matched_by_their_rows():
    results = {name: smf.probit(formula, DATA).fit(disp=0) for name, formula in FORMULAS.items()}
    stacked = pm.stack({k: pm.wrap(x).average_marginal_effects("x") for k, x in results.items()})
    gap = influence(results["b"], DATA) - influence(results["a"], DATA)
    expected = np.linalg.norm(gap) * np.sqrt(360 / 359)
    assert stacked.contrast("b - a").std_error == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("cov_type", ["robust", "nonrobust"])
def test_separate_samples_are_independent_with_welchs_df(cov_type):
    halves = {"a": DATA[DATA["g"] < 20], "b": DATA[DATA["g"] >= 20]}
    fits = {k: pm.glmm("y ~ x + arm", x, "g").fit(cov_type=cov_type) for k, x in halves.items()}
    parts = {name: fit.marginal_coefs()["arm"] for name, fit in fits.items()}
    variances, df = np.transpose([[x.std_error[0] ** 2, x.df[0]] for x in parts.values()])
    change = pm.stack(parts).pairwise()
    assert change.std_error**2 == pytest.approx(variances.sum())
    assert change.df == pytest.approx(variances.sum() ** 2 / (variances**2 / df).sum())
    assert change.joint_test().pvalue == pytest.approx(change.figures()["p_value"][0])


@given(st.integers(0, 20), st.sampled_from(["robust", "cluster", "nonrobust"]))
def test_parts_of_one_fit_stack_to_the_whole(seed, cov_type):
    fit = pm.glmm("y ~ x + arm", panel(seed, 30), "g").fit(cov_type=cov_type)
    whole = fit.pa_predict(at={"arm": [0, 1]})
    stacked = pm.stack({arm: fit.pa_predict(at={"arm": arm}) for arm in (0, 1)})
    assert_allclose(stacked.cov(), whole.cov(), rtol=1e-7)
    assert_allclose(stacked.conf_int().iloc[:, -2:], whole.conf_int().iloc[:, -2:], rtol=1e-7)


def test_each_kind_keeps_its_own_interval_and_test():
    mixed, plain = (
        pm.glmm("y ~ x + arm", DATA, "g").fit(),
        pm.glm("y ~ arm", DATA, cluster="g").fit(),
    )
    parts = {
        "risk": mixed.pa_predict(by="arm"),
        "ratio": plain.average_marginal_effects("arm", scale="ratio"),
        "slope": mixed.marginal_coefs()["x"],
    }
    expected = pd.concat(each.summary_frame().iloc[:, -6:] for each in parts.values())
    assert_allclose(pm.stack(parts).summary_frame().iloc[:, -6:], expected, rtol=1e-7)


def test_surveys_share_their_design():
    data, design = pm.datasets.nhanes(), pm.Survey("weight", strata="stratum", psu="psu")
    whole = pm.glm("high_cholesterol ~ sex * age", data, survey=design).fit().pa_predict(by="sex")
    parts = {
        sex: pm.glm("high_cholesterol ~ age", part, survey=design).fit().pa_predict(average=True)
        for sex in whole.labels["sex"]
        for part in [data.assign(weight=data["weight"] * (data["sex"] == sex))]
    }
    assert_allclose(pm.stack(parts).cov(), whole.cov(), rtol=1e-5)
    assert pm.stack(parts).pairwise().df == pytest.approx(whole.df[0])


def test_bootstraps_are_paired_by_their_seed():
    fits = [pm.glm(formula, DATA, cluster="g").fit() for formula in FORMULAS.values()]
    a, b = (pm.bootstrap(fit, 40, seed=1) for fit in fits)
    change = pm.stack({"a": a.marginal_coefs()["x"], "b": b.marginal_coefs()["x"]}).pairwise()
    assert change.std_error == pytest.approx((b.draws["x"] - a.draws["x"]).std())
    for other in (pm.bootstrap(fits[1], 40, seed=2), fits[1]):
        with pytest.raises(pm.ProbitmargError, match="same seed"):
            pm.stack({"a": a.marginal_coefs(), "b": other.marginal_coefs()})


def test_pooled_fits_are_stacked_within_each_imputation():
    rng = np.random.default_rng(0)
    frames = [DATA.assign(x=DATA["x"] + rng.normal(0, 0.3, 360)) for _ in range(3)]
    fits = {k: [pm.glm(x, each).fit() for each in frames] for k, x in FORMULAS.items()}
    each = [
        pm.stack({"a": a.marginal_coefs()["x"], "b": b.marginal_coefs()["x"]}).pairwise()
        for a, b in zip(*fits.values(), strict=True)
    ]
    values, errors = np.transpose([[x.estimate[0], x.std_error[0]] for x in each])
    change = pm.stack({k: pm.pool(x).marginal_coefs()["x"] for k, x in fits.items()}).pairwise()
    assert change.std_error**2 == pytest.approx((errors**2).mean() + 4 / 3 * values.var(ddof=1))


def test_what_cannot_be_matched_is_refused():
    def coefs(data, model=pm.glm, formula="y ~ x", **options):
        return model(formula, data, **options).fit().marginal_coefs()

    mixed, twice = coefs(DATA, pm.glmm, groups="g"), pd.concat([DATA, DATA])
    for first, second, cause in [
        (mixed, coefs(DATA), "different independent units"),
        (mixed, coefs(DATA, cluster="site"), "different independent units"),
        (mixed, coefs(DATA, pm.glmm, "y ~ x + (1 | g) + (1 | days)"), "crossed"),
        (mixed, pickle.loads(pickle.dumps(mixed)), "cannot be stacked"),
        (coefs(DATA), coefs(DATA[DATA["x"] > -1].reset_index()), "different index labels"),
        (coefs(DATA), coefs(twice), "repeats some labels"),
    ]:
        with pytest.raises(pm.ProbitmargError, match=cause):
            pm.stack({"a": first, "b": second})
    renamed = coefs(DATA.rename(columns={"g": "id"}), pm.glmm, groups="id")
    assert pm.stack({"a": mixed["x"], "b": renamed["x"]}).pairwise().std_error < 1e-6
    assert_same(pm.stack({"a": mixed}), mixed)


def test_estimates_with_different_labels_plot_as_a_forest():
    fit = pm.glm("y ~ x + arm", DATA).fit()
    stacked = pm.stack({"all": fit.pa_predict(at={"x": 0}), "arms": fit.pa_predict(by="arm")})
    assert_allclose(stacked.plot().lines[0].get_xdata(), stacked.estimate)
