"""Answers computed elsewhere: by dense grids, and as published."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import DATA, load

CASES = json.loads((DATA / "glmm.json").read_text())


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_dense_grid_answers(name, shuffled):
    case, data = CASES[name], load(CASES[name]["data"])
    allowed = 1e-3 if len(case["variances"]["estimate"]) == 1 else 5e-3
    rows = data.sample(frac=1, random_state=1) if shuffled else data
    model = pm.glmm(case["formula"], rows, link=case["link"], trials=case["trials"])
    fit = model.fit(cov_type="nonrobust")
    assert (list(fit.fe_params.index), fit.nobs) == (case["names"], case["nobs"])
    assert fit.llf == pytest.approx(case["llf"], abs=allowed)
    assert fit.llf - fit.lr_test().statistic / 2 == pytest.approx(case["llf_pooled"], abs=1e-6)
    effects = fit.average_marginal_effects()
    assert effects.labels.equals(pd.DataFrame(case["effects"])[["term", "contrast"]])
    for key, ours in {
        "fe_params": fit.conditional_coefs(),
        "variances": fit.variance_components(),
        "marginal_coefs": fit.marginal_coefs(),
        "pa_predict_first_5_rows": fit.pa_predict(data.head()),
        "effects": effects,
    }.items():
        theirs = pd.DataFrame(case[key])
        assert (abs(ours.estimate - theirs["estimate"]) < allowed * theirs["std_error"]).all(), key
        assert_allclose(ours.std_error, theirs["std_error"], rtol=allowed, err_msg=key)
    assert_allclose(model.fit(cov_type="cluster").bse_fe, case["fe_robust_std_error"], rtol=allowed)


def test_stata_mfx_on_mroz():
    data = pm.datasets.mroz().eval("expersq = exper ** 2")
    formula = "inlf ~ nwifeinc + educ + exper + expersq + age + kidslt6 + kidsge6"
    fit = pm.wrap(smf.probit(formula, data).fit(disp=0))
    effects = fit.average_marginal_effects(["educ", "kidslt6"], at="means")
    assert_allclose(effects.estimate, [0.0511287, -0.3391514], atol=1e-7)
    assert_allclose(effects.std_error, [0.00986, 0.04636], atol=1e-5)
    assert fit.pa_predict(at="means").estimate[0] == pytest.approx(0.58154201, abs=1e-8)


def test_stata_margins_on_spector():
    data = sm.datasets.spector.load_pandas().data
    fit = pm.wrap(smf.logit("GRADE ~ GPA + TUCE + PSI", data).fit(disp=0))
    for effects, values, errors in [
        (
            fit.average_marginal_effects(),
            [0.3625808, 0.0122084, 0.3575152],
            [0.1094412, 0.0177942, 0.1420034],
        ),
        (fit.average_marginal_effects("PSI", discrete=False), [0.3051777], [0.0923796]),
        (
            fit.average_marginal_effects(["GPA", "PSI"], at="means"),
            [0.5338589, 0.4564984],
            [0.237038, 0.1810537],
        ),
    ]:
        assert_allclose([effects.estimate, effects.std_error], [values, errors], atol=1e-5)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_stata_unconditional_errors_on_iris(cov_type):
    data = load("iris").eval("wide = (sepal_width > 3) * 1").eval("long = petal_length > 4")
    result = smf.logit("wide ~ sepal_length + petal_width + long", data).fit(cov_type=cov_type)
    fit = pm.wrap(result)
    risk = fit.pa_predict(average=True, covariates="sampled")
    effects = fit.average_marginal_effects(["sepal_length", "long"], covariates="sampled")
    assert_allclose([*risk.estimate, *effects.estimate], [0.446667, 0.235028, -0.262313], 1e-4)
    assert_allclose([*risk.std_error, *effects.std_error], [0.0407279, 0.0743489, 0.1588745], 1e-4)


def test_sas_linear_probability_on_spector():
    result = smf.ols("GRADE ~ GPA + TUCE + PSI", sm.datasets.spector.load_pandas().data).fit()
    effects = pm.wrap(result).average_marginal_effects()
    assert_allclose(effects.estimate, [0.46385, 0.01050, 0.37855], atol=1e-5)
    assert_allclose(effects.std_error, [0.16196, 0.01948, 0.13917], atol=1e-5)


def test_glmer_and_geepack_on_ohio():
    model = pm.glmm("wheeze ~ age + smoke + (1 | child)", pm.datasets.ohio(), link="logit")
    fit = model.fit(cov_type="nonrobust")
    assert_allclose(fit.fe_params, [-3.1015, -0.1756, 0.3986], atol=2e-4)
    assert_allclose(fit.bse_fe, [0.2191, 0.0677, 0.2731], atol=2e-4)
    assert round(fit.tau2, 2) == 4.69
    frame = pm.compare_gee(fit).summary_frame()
    assert_allclose(frame["gee"], [-1.88043, -0.11338, 0.26508], atol=2e-5)
    assert_allclose(frame["gee_se"], [0.11389, 0.04386, 0.17775], atol=2e-5)


def test_matched_pairs_error_includes_the_variance():
    y = np.repeat([(0, 0), (0, 1), (1, 0), (1, 1)], [42, 8, 18, 32], axis=0).ravel()
    data = {"y": y, "treated": [1, 0] * 100, "pair": np.repeat(range(100), 2)}
    fit = pm.glmm("y ~ treated", data, "pair", link="logit").fit(cov_type="nonrobust")
    assert_allclose([fit.params["treated"], fit.bse["treated"]], [0.8109, 0.4249], atol=1e-4)


def test_rodriguez_population_averages():
    params = [-0.57328991, 0.15899514 + 0.57328991]
    fit = pm.from_estimates("~ x", {"x": [0, 1]}, params, tau2=0.215617, link="logit")
    assert_allclose(fit.pa_predict().estimate, [0.3668264, 0.5377387], atol=1e-6)
