import pickle

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probitmarg as pm
from tests.support import assert_same, panel


@pytest.fixture(scope="module")
def fit():
    return pm.glmm("y ~ x * kind + arm", panel(), "g").fit(use_t=False)


def test_pairwise_predictions_are_the_effects(fit):
    pairs = fit.pa_predict(at={"kind": ["alpha", "beta", "gamma"]}).pairwise()
    assert list(pairs.labels["contrast"]) == ["beta - alpha", "gamma - alpha", "gamma - beta"]
    assert_same(pairs.contrast(np.eye(3)[:2]), fit.average_marginal_effects("kind"), 1e-10)
    within = fit.pa_predict(at={"x": [0, 1], "arm": [0, 1]}).pairwise(within="x")
    assert_same(within, fit.average_marginal_effects("arm", at={"x": [0, 1]}), 1e-10)


def test_joint_test_is_the_wald_test_and_ignores_repeats(fit):
    effects = fit.average_marginal_effects("kind")
    statistic = effects.estimate @ np.linalg.solve(effects.cov(), effects.estimate)
    for test in (effects.joint_test(), effects.contrast([[1, 0], [0, 1], [1, -1]]).joint_test()):
        assert_allclose(
            [test.statistic, test.df, test.pvalue], [statistic, 2, stats.chi2.sf(statistic, 2)]
        )


def test_one_estimate_has_one_p_value():
    fit = pm.glmm("y ~ x + arm", panel(n_clusters=14), "g").fit()
    for scale in ("difference", "ratio"):
        effect = fit.average_marginal_effects("arm", scale=scale)
        assert effect.joint_test().pvalue == pytest.approx(effect.summary_frame()["p_value"][0])


def test_intervals_respect_their_range(fit):
    frame = fit.pa_predict(at={"x": [-400, -9, 0, 9, 400]}).summary_frame(alpha=0.001)
    assert frame.eval("0 <= conf_low <= estimate <= conf_high <= 1").all()
    ratio = fit.average_marginal_effects({"x": (0, -9)}, scale="ratio").summary_frame()
    assert ratio.eval("0 < conf_low < estimate < conf_high").all()


def test_prediction_intervals_match_statsmodels():
    result = smf.logit("y ~ x + kind", panel()).fit(disp=0)
    ours, theirs = (
        pm.wrap(result).pa_predict().summary_frame(),
        result.get_prediction().summary_frame(),
    )
    assert_allclose(ours[["estimate", "std_error", "conf_low", "conf_high"]], theirs, rtol=1e-8)


def test_printing_names_the_estimand_the_event_and_the_errors(fit):
    for text in (repr(fit.pa_predict()), fit.pa_predict()._repr_html_()):
        for part in ("Population-averaged probabilities", "y = 1", "robust", "5 of 360 rows"):
            assert part in text


def test_a_variable_may_be_named_like_a_result_column():
    fit = pm.glmm(
        "y ~ estimate + term", panel().rename(columns={"x": "estimate", "kind": "term"}), "g"
    ).fit()
    frame = fit.average_marginal_effects(at={"estimate": 1}, by="term").summary_frame()
    assert list(frame)[:5] == ["term", "contrast", "estimate_at", "term_by", "estimate"]


def test_pickles_keep_splines_centring_and_local_functions():
    def squash(values):
        return np.tanh(values)

    data, formula = panel(), "y ~ bs(x, df=4) + center(days) + squash(income) + kind"
    for fit in (pm.glmm(formula, data, "g").fit(), pm.wrap(smf.probit(formula, data).fit(disp=0))):
        back = pickle.loads(pickle.dumps(fit))
        for estimates in (
            back.average_marginal_effects(data=data[:9]),
            fit.average_marginal_effects(data=data[:9]),
        ):
            again = pickle.loads(pickle.dumps(estimates))
            assert again.summary_frame().equals(
                fit.average_marginal_effects(data=data[:9]).summary_frame()
            )
        assert str(back.summary()) == str(fit.summary())


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: fit.average_marginal_effects("knd"), "Did you mean 'kind'"),
        (lambda fit: fit.average_marginal_effects("x", scale="ratio"), "compares two values"),
        (lambda fit: fit.average_marginal_effects("kind", scale="elasticity"), "continuous"),
        (lambda fit: fit.average_marginal_effects(scale="log"), "Choose from"),
        (lambda fit: fit.average_marginal_effects({"x": [3]}), "a start and an end"),
        (lambda fit: fit.pa_predict(at={"kind": "delta"}), "'kind' has the level 'delta'"),
        (lambda fit: fit.pa_predict(at={"x": np.inf}), "'x' has infinite"),
        (lambda fit: fit.pa_predict(at={"x": np.nan}), "missing value"),
        (lambda fit: fit.pa_predict(at={"x": "high"}), "'x' must be numeric"),
        (lambda fit: fit.pa_predict(at={"income": 1}), "no variable in the model named 'income'"),
        (lambda fit: fit.pa_predict(at="median"), "'means' or a dict"),
        (lambda fit: fit.pa_predict(by="sight"), "Did you mean 'site'"),
        (lambda fit: fit.pa_predict(panel().drop(columns="arm")), "no column 'arm'"),
        (lambda fit: fit.pa_predict(average=True, weights="x"), "0 or more"),
        (lambda fit: fit.pa_predict(average=True, weights=[1, 2]), "one value for each"),
        (lambda fit: fit.pa_predict().pairwise(), "limited to 10,000"),
        (lambda fit: fit.marginal_coefs().contrast([1, -1]), "each of the 7"),
        (lambda fit: fit.marginal_coefs().summary_frame(alpha=95), "between 0 and 1"),
    ],
)
def test_questions_without_an_answer(fit, ask, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        ask(fit)


def test_one_row_may_be_a_dict_or_a_series(fit):
    for row in (panel().iloc[3], panel().iloc[3].to_dict()):
        assert fit.pa_predict(row).estimate == pytest.approx(fit.pa_predict().estimate[3])


def test_a_linear_prediction_outside_the_range_keeps_its_interval():
    result = smf.ols("y ~ x", panel()).fit()
    ours = pm.wrap(result).pa_predict({"x": 9})
    assert_allclose(ours.conf_int(), result.get_prediction(panel()[:1].assign(x=9)).conf_int())
    assert "outside [0, 1]" in str(ours)


def test_an_unfitted_model_says_so():
    with pytest.raises(AttributeError, match=r"Call .fit\(\) first"):
        pm.glmm("y ~ x", panel(), "g").summary()
