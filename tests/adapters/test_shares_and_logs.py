"""Fractional outcomes and the log link, against statsmodels and computations by hand."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special

import probitmarg as pm
from tests.support import jacobian, panel

FAMILIES = {
    "logit": sm.families.Binomial,
    "probit": lambda: sm.families.Binomial(sm.families.links.Probit()),
    "log": lambda: sm.families.Binomial(sm.families.links.Log()),
    "poisson": sm.families.Poisson,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*link function does not respect")


@pytest.fixture(scope="module")
def data():
    rows = panel(n_clusters=80)
    share = special.expit(rows["x"] + rows["arm"] + 3 * rows["dose"]).round(2).clip(0.2) - 0.2
    return rows.assign(share=share, rare=rows["y"] * rows["flag"])


def fitted(data, outcome, family, kind, terms="x + arm", **options):
    formula, family = f"{outcome} ~ {terms}", FAMILIES[family]()
    if kind == "gee":
        structure = sm.cov_struct.Exchangeable()
        return smf.gee(formula, "g", data, family=family, cov_struct=structure, **options).fit()
    return smf.glm(formula, data, family=family, **options).fit(cov_type=kind, tol=1e-12)


CASES = [("share", "logit"), ("share", "probit"), ("rare", "log"), ("rare", "poisson")]


@pytest.mark.parametrize("kind", ["HC0", "gee"])
@pytest.mark.parametrize(("outcome", "family"), CASES)
def test_effects_match_finite_differences(data, outcome, family, kind):
    result = fitted(data, outcome, family, kind)
    x, mean = result.model.exog, result.model.family.link.inverse

    def effects(params):
        slope = (mean(np.add(x, [0, 1e-4, 0]) @ params) - mean((x - [0, 1e-4, 0]) @ params)) / 2e-4
        arms = [mean(np.add(x * [1, 1, 0], [0, 0, arm]) @ params).mean() for arm in (0, 1)]
        return np.array([slope.mean(), arms[1] - arms[0]])

    fit, params = pm.wrap(result), result.params.to_numpy()
    slopes, ours = jacobian(effects, params), fit.average_marginal_effects()
    assert_allclose(ours.estimate, effects(params), rtol=1e-6)
    assert_allclose(ours.cov(), slopes @ result.cov_params().to_numpy() @ slopes.T, rtol=1e-4)
    assert_allclose(fit.pa_predict().estimate, result.predict())
    sampled = fit.average_marginal_effects("arm", covariates="sampled")
    assert_allclose(sampled.std_error, ours.std_error[1], rtol=0.05)
    assert_allclose(pm.bootstrap(fit, 60, seed=0).bse, result.bse, rtol=0.3)
    assert "Calibration" in str(pm.diagnose(fit))


@pytest.mark.parametrize("family", ["log", "poisson"])
def test_a_ratio_of_risks_is_the_exponentiated_coefficient(data, family):
    result = fitted(data, "rare", family, "HC0")
    fit, expected = pm.wrap(result), np.exp(result.conf_int().loc[["arm"]])
    for ratio in (
        fit.average_marginal_effects("arm", scale="ratio"),
        fit.marginal_coefs()["arm"].exp(),
    ):
        assert_allclose(ratio.conf_int().iloc[:, -2:], expected)


def test_predictions_above_one_are_reported(data):
    result = fitted(data, "y", "poisson", "HC0", exposure=data["w"].clip(upper=2).to_numpy())
    fit = pm.wrap(result)
    rows = fit.pa_predict()
    assert rows.estimate.max() > 1
    assert_allclose(rows.estimate, result.predict())
    assert_allclose(
        rows.conf_int(), result.get_prediction(data, exposure=data["w"].clip(upper=2)).conf_int()
    )
    assert "above 1" in " ".join(rows.notes)
    assert f"{(result.predict() > 1).sum()} of the fit's rows" in str(
        fit.average_marginal_effects()
    )


def test_an_arm_with_only_events_is_no_separation_for_poisson(data):
    full = data.assign(y=data["y"] | data["arm"])
    assert_allclose(
        pm.wrap(fitted(full, "y", "poisson", "HC0", "arm")).pa_predict(by="arm").estimate[1], 1
    )
    with pytest.raises(pm.SeparationError):
        pm.wrap(fitted(full.assign(y=1 - full["y"]), "y", "poisson", "HC0", "arm"))


@pytest.mark.parametrize(
    ("outcome", "family", "kind", "message"),
    [
        ("share", "logit", "nonrobust", "needs robust errors"),
        ("rare", "poisson", "nonrobust", "needs robust errors"),
        ("days", "poisson", "HC0", "must be 0 or 1"),
        ("I(1 * (x > -1))", "log", "HC0", "converged|risk of 1"),
    ],
)
def test_wrong_errors_are_refused(data, outcome, family, kind, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.wrap(fitted(data, outcome, family, kind))


def test_a_share_cannot_be_simulated(data):
    fit = pm.wrap(smf.logit("share ~ x", data).fit(disp=0, cov_type="HC0"))
    assert fit.pa_predict(average=True).title.startswith("Population-averaged shares over rows (")
    with pytest.raises(pm.ProbitmargError, match="fractional"):
        fit.simulate()
