"""Labels decide wherever both sides have them, and what could be read either way is refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr

import probitmarg as pm
from tests.support import assert_same, panel

DATA = panel(1, slope_sd=0.8)
SHUFFLED = DATA.sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def fit():
    return pm.glmm("y ~ x + kind", DATA, "g").fit()


@pytest.mark.parametrize(
    "weights",
    [
        pd.Series({"gamma": 1, "alpha": -1, "beta": 0}),
        pd.Series({"kind=gamma": 1, "kind=alpha": -1}),
        {"gamma": 1, "alpha": -1},
        {"mine": {"gamma": 1, "alpha": -1}},
        pd.DataFrame([[1, -1]], columns=["gamma", "alpha"]),
        pd.Series([-1, 0, 1]),
    ],
)
def test_contrasts(fit, weights):
    risks = fit.pa_predict(by="kind")
    assert_same(risks.contrast(weights), risks.contrast([-1, 0, 1]))


@pytest.mark.parametrize("weights", [pd.Series({"delta": 1}), pd.Series([1, -1, 0])])
def test_contrasts_with_unknown_or_ambiguous_labels(fit, weights):
    with pytest.raises(pm.ProbitmargError, match="labels"):
        fit.pa_predict(at={"x": [2, 1, 0]}).contrast(weights)


def test_random_effects(fit):
    new = pd.DataFrame({"g": np.arange(60)[::-1], "x": 0.0, "kind": "alpha"})
    effects = fit.random_effects_frame().iloc[:, 0]
    expected = ndtr(fit.params["Intercept"] + effects.to_numpy()[::-1])
    for given in (effects, effects[::-1], effects.to_dict(), effects.to_numpy()[::-1]):
        assert_allclose(fit.conditional_predict(new, random_effects=given), expected)
    with pytest.raises(pm.ProbitmargError, match="of rows or of clusters"):
        fit.conditional_predict(new, random_effects=effects.rename_axis(None))
    by_row = fit.conditional_predict(random_effects=SHUFFLED["dose"])
    assert_allclose(by_row, fit.conditional_predict(random_effects=DATA["dose"].to_numpy()))


def test_effects_of_slopes_by_name():
    fit = pm.glmm("y ~ x + (x | g)", DATA).fit()
    expected = fit.conditional_predict(random_effects=[0.3, -0.2])
    named = pd.Series({"x": -0.2, "Intercept": 0.3})
    for given in (named, named.to_dict(), dict.fromkeys(range(60), named)):
        assert_allclose(fit.conditional_predict(random_effects=given), expected)


def test_rows_without_labels_go_by_position():
    expected = pm.glmm("y ~ x", DATA, "g", offset="dose").fit().params
    exog = np.column_stack([np.ones(360), SHUFFLED["x"]])
    for model in (
        pm.GLMM(SHUFFLED["y"], exog, SHUFFLED["g"], offset=DATA["dose"]),
        pm.GLMM(SHUFFLED["y"].to_numpy(), exog, SHUFFLED["g"], offset=SHUFFLED["dose"]),
        pm.glmm("y ~ x", pl.from_pandas(SHUFFLED), SHUFFLED["g"], offset=SHUFFLED["dose"]),
        pm.glmm("y ~ x", SHUFFLED, DATA[["g"]], offset=DATA["dose"]),
    ):
        assert_allclose(model.fit().params, expected, rtol=1e-6)


def test_a_series_keyed_by_a_column_is_looked_up(fit):
    by_cluster = DATA.groupby("g")["income"].mean()
    expected = fit.pa_predict(average=True, weights=by_cluster[DATA["g"]].to_numpy())
    assert_same(fit.pa_predict(average=True, weights=by_cluster[::-1]), expected)


@pytest.mark.parametrize(
    ("rows", "other"),
    [(DATA[10:110], DATA[20:120]), (DATA.set_index("w"), SHUFFLED.set_index("w"))],
)
def test_a_series_of_other_rows_is_refused(rows, other):
    with pytest.raises(pm.ProbitmargError, match="labels do not match"):
        pm.glmm("y ~ x", rows, "g", offset=other["dose"])


def test_start_params_with_wrong_names_are_refused(fit):
    with pytest.raises(pm.ProbitmargError, match="start_params needs"):
        fit.model.fit(start_params=fit.params.rename({"x": "z"}))


def test_estimates_from_elsewhere(fit):
    model = fit.model.fit(cov_type="nonrobust")
    with pytest.raises(pm.ProbitmargError, match="by name"):
        pm.from_estimates("y ~ x + kind", DATA, model.fe_params.to_numpy())
    cov = model.cov_params().iloc[[2, 0, 1, 4, 3], ::-1]
    for params in (model.fe_params.to_numpy(), model.fe_params[::-1]):
        other = pm.from_estimates("y ~ kind + x", DATA, params, tau2=model.tau2, cov=cov)
        assert_same(other.marginal_coefs(), model.marginal_coefs())


@pytest.mark.parametrize("term", ["center(x)", "bs(x, df=3)", "I(x - x.mean())", "scale(x):arm"])
def test_a_transform_learned_from_other_rows_is_refused(term):
    with pytest.raises(pm.ProbitmargError, match="learned from the rows"):
        pm.from_estimates(f"~ 0 + {term}", DATA, [0.1])
    stated = "~ 0 + bs(x, knots=[0], degree=1, lower_bound=-9, upper_bound=9)"
    assert len(pm.from_estimates(stated, DATA, [0.1, 0.2]).pa_predict()) == 360


def test_a_variable_with_only_a_slope_is_not_in_the_gee():
    effects = pm.compare_gee(
        pm.glmm("y ~ arm + (1 + x | g)", DATA).fit()
    ).average_marginal_effects()
    assert effects.summary_frame().set_index("term")["gee"].isna().to_dict() == {
        "arm": False,
        "x": True,
    }
    pytest.importorskip("matplotlib")
    assert len(effects.plot().get_yticklabels()) == 2
