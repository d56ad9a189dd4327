"""Functions of estimates, tests of several, and the questions that take shorthand."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.multitest import multipletests

import probitmarg as pm
from tests.support import assert_same, panel

DATA = panel(2)
FORMULA = "y ~ x * kind + bs(income, df=3) + arm"
RESULT = smf.logit(FORMULA, DATA).fit(disp=0)


@pytest.fixture(scope="module")
def fit():
    return pm.glmm("y ~ x + I(x**2) + kind + days + arm", DATA, "g", freq_weights="w").fit()


def test_rows_are_picked_by_position_mask_or_name(fit):
    every = fit.average_marginal_effects()
    frame = every.summary_frame()
    for rows, positions in [
        (-1, [4]),
        (slice(1, 3), [1, 2]),
        (frame["term"] == "kind", [1, 2]),
        (["arm", "x"], [4, 0]),
        ("kind, gamma - alpha", [2]),
    ]:
        expected = frame.iloc[positions].reset_index(drop=True)
        pd.testing.assert_frame_equal(every[rows].summary_frame(), expected)
    with pytest.raises(pm.ProbitmargError, match="no estimate named 'dose'"):
        every["dose"]


def test_contrasts_by_name_match_statsmodels():
    text = "kind[T.gamma] - 2 * kind[T.beta] + x"
    ours, theirs = pm.wrap(RESULT).conditional_coefs().contrast(text), RESULT.t_test(text)
    assert_allclose(ours.summary_frame().iloc[0, 1:].astype(float), theirs.summary_frame().iloc[0])


def test_transform_is_the_delta_method_or_goes_over_the_draws(fit):
    effect = fit.average_marginal_effects("arm")
    needed = effect.transform(lambda x: 1 / x)
    assert_allclose(needed.std_error, effect.std_error / effect.estimate**2, rtol=1e-6)
    boot = pm.bootstrap(fit, 30, seed=0)
    threshold = boot.conditional_coefs().transform(lambda b: -b["Intercept"] / b["x"])
    draws = -boot.draws["Intercept"] / boot.draws["x"]
    assert_allclose(threshold.conf_int().iloc[0, 1:].astype(float), draws.quantile([0.025, 0.975]))


def test_exp_keeps_the_interval_and_the_test():
    wrapped = pm.wrap(RESULT)
    ratios = wrapped.conditional_coefs().exp().summary_frame()
    assert_allclose(ratios[["conf_low", "conf_high"]], np.exp(RESULT.conf_int()))
    assert_allclose(ratios["p_value"], RESULT.pvalues)
    assert wrapped.llf == RESULT.llf


def test_ratios_are_compared_as_ratios(fit):
    ratios = fit.pa_predict(at={"kind": ["alpha", "beta", "gamma"]}).pairwise(scale="ratio")
    direct = fit.average_marginal_effects("kind", scale="ratio")
    assert_allclose(ratios[:2].conf_int().iloc[:, -2:], direct.conf_int().iloc[:, -2:])
    assert_allclose(
        direct.pairwise().summary_frame().iloc[:, 1:], ratios[2].summary_frame().iloc[:, 1:]
    )


@pytest.mark.parametrize("method", ["holm", "bonferroni", "fdr_bh"])
def test_adjusted_p_values_match_statsmodels(fit, method):
    risks = fit.pa_predict(at={"kind": ["alpha", "beta", "gamma"]}, by="arm")
    expected = multipletests(risks.pairwise("arm").figures()["p_value"], method=method)[1]
    assert_allclose(risks.pairwise("arm", adjust=method).figures()["p_value"], expected)


def test_simultaneous_intervals_are_tukeys_in_a_balanced_design():
    result = smf.ols("y ~ C(level)", DATA.assign(level=DATA["g"] % 4)).fit()
    pairs = pm.wrap(result).pa_predict(at={"level": range(4)}).pairwise(adjust="simultaneous")
    figures, reference = pairs.figures(), stats.studentized_range(4, 356)
    margin = (figures["conf_high"] - pairs.estimate) / pairs.std_error
    assert_allclose(margin, reference.isf(0.05) / np.sqrt(2), atol=0.005)
    expected = reference.sf(np.abs(figures["statistic"]) * np.sqrt(2))
    assert_allclose(figures["p_value"], expected, rtol=0.02)


def test_probabilities_have_no_test_but_that_of_equality(fit):
    risks = fit.pa_predict(at={"kind": ["alpha", "beta", "gamma"]})
    assert "p_value" not in str(risks) and "*" not in str(pm.table({"Risk": risks}))
    expected = fit.average_marginal_effects("kind").joint_test()
    assert risks.joint_test().df == 2
    assert risks.joint_test().pvalue == pytest.approx(expected.pvalue)


@pytest.mark.parametrize("formula", [FORMULA, "y ~ kind:flag + x", "y ~ 0 + kind"])
def test_terms_match_statsmodels(formula):
    result = smf.logit(formula, DATA).fit(disp=0)
    theirs = result.wald_test_terms(scalar=True).table
    for ours in (pm.wrap(result), pm.glm(formula, DATA, link="logit").fit(cov_type="nonrobust")):
        table = ours.wald_test_terms().set_index("term")
        assert list(table.index) == list(theirs.index)
        assert_allclose(table, theirs[["statistic", "df_constraint", "pvalue"]].astype(float), 1e-5)


def test_a_term_that_the_clusters_cannot_test_has_no_p_value():
    fit = pm.glm("y ~ C(days) + x", DATA.assign(g=DATA["g"] % 6), cluster="g").fit()
    with pytest.warns(pm.ProbitmargWarning, match="too few clusters"):
        assert fit.wald_test_terms()["p_value"].isna().tolist() == [False, True, False]


@given(st.floats(-3, 3).filter(lambda x: abs(x) > 0.01))
def test_an_amount_is_added_to_every_row(amount):
    result = smf.probit("y ~ x + I(x**2) + days:x", DATA).fit(disp=0)
    for name in ("x", "days"):
        moved = result.predict(DATA.assign(**{name: DATA[name] + amount}))
        effect = pm.wrap(result).average_marginal_effects({name: amount})
        assert_allclose(effect.estimate, (moved - result.predict()).mean(), atol=1e-12)


def test_means_medians_and_deviations_count_weights_as_rows(fit):
    x = DATA["x"].repeat(DATA["w"])
    assert_same(*(fit.average_marginal_effects({"x": step}) for step in ("sd", x.std())))
    at = ({"x": ["mean", " Median", 1]}, {"x": [x.mean(), x.median(), 1]})
    assert_same(*(fit.pa_predict(at=each, by="arm") for each in at))
    given = fit.pa_predict(DATA[:4].assign(w=1), at={"x": "median"})
    assert given.labels["x"][0] == pytest.approx(DATA["x"][:4].median())
    with pytest.raises(pm.ProbitmargError, match="has levels"):
        fit.average_marginal_effects({"kind": 1})


@pytest.mark.parametrize("variable", ["arm", "kind", {"x": (0, 1)}])
def test_the_risk_table_has_the_effects_and_their_intervals(fit, variable):
    options = {"at": {"days": [0, 5]}, "by": "flag", "balance": "clusters"}
    table = fit.risk_table(variable, alpha=0.1, **options)
    frame = table.to_frame()
    for heading, scale in (("Difference", "difference"), ("Ratio", "ratio")):
        effects = fit.average_marginal_effects(variable, scale=scale, **options)
        expected = effects.summary_frame(0.1).sort_values(["days", "flag"], kind="stable")
        assert_allclose(frame[heading], expected[list(frame[heading])], rtol=1e-7)
    first, second, gap, _ = frame.xs("estimate", level=1, axis=1).to_numpy().T
    assert_allclose(second - first, gap)
    lines = [line for line in table.to_text().splitlines() if line.count(", ") == 4]
    assert len(lines) == len(frame) == (8 if variable == "kind" else 4)


@pytest.mark.parametrize(
    "coding", ["C(days)", "C(days, Sum)", "C(days, Treatment(4))", "C(days, Poly)"]
)
def test_each_level_of_a_factor_has_its_own_rows_prediction(coding):
    result = smf.logit(f"y ~ {coding} * x + arm", DATA).fit(disp=0)
    risks = np.array([result.predict(DATA.assign(days=day)).mean() for day in range(11)])
    wrapped, reference = pm.wrap(result), 4 * ("4" in coding)
    assert_allclose(wrapped.pa_predict(at={"days": range(11)}).estimate, risks)
    expected = np.delete(risks, reference) - risks[reference]
    assert_allclose(wrapped.average_marginal_effects("days").estimate, expected, atol=1e-12)
