"""No answer depends on a variable's origin or units."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import panel

pytestmark = pytest.mark.filterwarnings("ignore")
# The terms, an origin and a unit: years, dates and timestamps.
CASES = [
    ("t + I(t**2) + I(t**3)", 1980, 1),
    ("standardize(t) + standardize(t**2) + standardize(t**3)", 2015, 1),
    ("t * arm + I(t**2)", 2019, 1),
    ("t * arm", 20190101, 1),
    ("center(t) + I(center(t)**2)", 20190101, 1),
    ("bs(t, df=4)", 1_600_000_000, 1),
    ("t + I(t**2)", 1_600_000_000, 86_400),
    ("t + arm", 1_600_000_000_000_000_000, 86_400 * 10**9),
    ("t + I(t**2)", 0, 1e-8),
]


def in_errors(estimates):
    """Figures without units."""
    return np.hstack([estimates.estimate / estimates.std_error, 1 / estimates.df])


def answers_of_any_fit(fit, t):
    effects = fit.average_marginal_effects()
    risks = fit.pa_predict(at={"t": [t(1), t(8)]}, by="flag")
    joint = fit.marginal_coefs().joint_test()
    return {
        "effects": in_errors(effects),
        "effect size": effects.estimate[0] * (t(1) - t(0)),
        "at means": in_errors(fit.average_marginal_effects("t", at="means")),
        "change": in_errors(fit.average_marginal_effects({"t": (t(2), t(5))}, scale="ratio")),
        "risks": risks.summary_frame().iloc[:, 2:],
        "rows": fit.pa_predict().std_error,
        "sampled": fit.pa_predict(average=True, covariates="sampled").std_error,
        "tests": [joint.df, joint.statistic, risks.pairwise("flag").joint_test().pvalue],
        "factor": fit.standardization_factor(),
        "mills": fit.mills_ratios(),
        "calibration": pm.diagnose(fit).calibration("t")[["difference", "std_error"]],
        "bootstrap": in_errors(pm.bootstrap(fit, 4, seed=0).average_marginal_effects("t")),
    }


def mixed_answers(formula, data, t):
    fit = pm.glmm(formula, data, "g").fit()
    gee, checks = pm.compare_gee(fit), pm.diagnose(fit)
    tests = [gee.joint_test(), fit.lr_test(), fit.conditional_coefs().joint_test()]
    tests += [checks.exogeneity_test, checks.normality_test, checks.sandwich_test]
    tests += [checks.cluster_size_test, checks.cluster_size_effects_test]
    links = pm.compare_links(formula, data, "g", links=["lpm", "logit"]).estimates.values()
    return answers_of_any_fit(fit, t) | {
        "all tests": [(test.df, test.statistic) for test in tests],
        "variance": fit.variance_components().summary_frame().iloc[:, 1:],
        "clusters": fit.conditional_predict(),
        "gee": in_errors(gee.average_marginal_effects().gee),
        "correlations": [gee.implied_correlation, gee.working_correlation],
        "influence": checks.influence["cooks_distance"],
        "links": [in_errors(each) for each in links],
        "means": pm.glmm(formula, data, "g", cluster_means="t").fit().llf,
    }


def assert_invariant(answers, case, seed):
    terms, origin, unit = case
    data = panel(seed, 80, 7)
    data = data[data["dose"] < 0.3]
    moved, plain = (
        answers(f"y ~ {terms} + x", data.assign(t=t(data["days"])), t)
        for t in (lambda days: origin + unit * days, lambda days: days)
    )
    for name in plain:
        assert_allclose(moved[name], plain[name], rtol=2e-3, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("case", CASES, ids=str)
@settings(max_examples=2)
@given(seed=st.integers(0, 100))
def test_mixed_fits(case, seed):
    assert_invariant(mixed_answers, case, seed)


WRAPPED = {
    "probit": lambda f, d: smf.probit(f, d).fit(disp=0),
    "glm": lambda f, d: smf.glm(f, d, family=sm.families.Binomial()).fit(cov_type="HC0"),
    "gee": lambda f, d: smf.gee(f, "g", d, family=sm.families.Binomial()).fit(ctol=1e-2),
    "ols": lambda f, d: smf.ols(f, d).fit(cov_type="cluster", cov_kwds={"groups": d["g"]}),
}


FAR = [("t + I(t**2)", 2019, 1), ("t + arm", 20190101, 1)]


# statsmodels' own Probit converges only nearer to zero.
@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (("t + arm", 43466, 1), "probit"),
        *((case, x) for case in FAR for x in ("glm", "gee", "ols")),
    ],
    ids=str,
)
def test_wrapped_fits(case, kind):
    def answers(formula, data, t):
        return answers_of_any_fit(pm.wrap(WRAPPED[kind](formula, data)), t)

    assert_invariant(answers, case, 0)


def test_a_random_slope_far_from_zero():
    data = panel(2, 80, 8, slope_sd=0.9)
    dates = data.assign(x=data["x"] + 20190101)
    with pytest.raises(pm.ProbitmargError, match=r"center\(\)"):
        pm.glmm("y ~ x + (x | g)", dates)
    plain = pm.glmm("y ~ x + (x | g)", data).fit()
    for bars, rows in {
        "(x | g)": data.assign(x=data["x"] + 2019),
        "(center(x) | g)": dates,
    }.items():
        fit = pm.glmm(f"y ~ x + {bars}", rows).fit()
        for question in ("pa_predict", "average_marginal_effects"):
            ours, expected = (getattr(each, question)() for each in (fit, plain))
            assert_allclose(in_errors(ours), in_errors(expected), rtol=1e-3)
