"""Rubin's rules, against statsmodels and computations by hand."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.imputation.mice import MICE, MICEData

import probitmarg as pm
from tests.support import assert_same, panel


def imputations(m=4, **options):
    data, rng = panel(**options), np.random.default_rng(0)
    gaps = rng.random(len(data)) < 0.3
    noise = rng.normal(size=(m, len(data)))
    kinds = rng.choice(data["kind"], (m, len(data)))
    return [
        data.assign(x=data["x"].mask(gaps, 0.5 * data["y"] + z), kind=data["kind"].mask(gaps, kind))
        for z, kind in zip(noise, kinds, strict=True)
    ]


@pytest.fixture(scope="module")
def fits():
    return [pm.glmm("y ~ x + arm + kind", each, "g").fit() for each in imputations()]


SCALES = {
    "own": (lambda x: x, np.ones_like, lambda x: x),
    "log": (np.log, lambda x: 1 / x, np.exp),
    "probit": (special.ndtri, lambda x: 1 / stats.norm.pdf(special.ndtri(x)), special.ndtr),
    "logit": (special.logit, lambda x: 1 / (x * (1 - x)), special.expit),
}


@pytest.mark.parametrize(
    ("question", "scale"),
    [
        (lambda fit: fit.marginal_coefs(), "own"),
        (lambda fit: fit.conditional_coefs(), "own"),
        (lambda fit: fit.average_marginal_effects(by="flag"), "own"),
        (lambda fit: fit.average_marginal_effects("kind", scale="ratio"), "log"),
        (lambda fit: fit.pa_predict(by="kind"), "probit"),
        (lambda fit: fit.pa_predict(), "probit"),
        (lambda fit: fit.pa_predict(by="kind").pairwise(), "own"),
        (lambda fit: fit.pa_predict(by="kind")[1:].pairwise(scale="ratio"), "log"),
        (lambda fit: fit.marginal_coefs().exp(), "log"),
        (lambda fit: fit.marginal_coefs().transform(lambda b: b["x"] / b["arm"]), "own"),
        (lambda fit: fit.variance_components(), "log"),
        (lambda fit: fit.intraclass_correlation(), "logit"),
    ],
)
def test_every_answer_follows_the_rules(fits, question, scale):
    forth, slope, back = SCALES[scale]
    parts, m = [question(fit) for fit in fits], len(fits)
    values = np.array([forth(each.estimate) for each in parts])
    within = np.mean([(each.std_error * slope(each.estimate)) ** 2 for each in parts], 0)
    between = (1 + 1 / m) * values.var(0, ddof=1)
    share, complete = between / (within + between), np.mean([each.df for each in parts], 0)
    df = 1 / (share**2 / (m - 1) + (complete + 3) / ((complete + 1) * complete * (1 - share)))
    margin = stats.t.ppf(0.975, df) * np.sqrt(within + between)

    pooled = question(pm.pool(fits))
    frame, ratio = pooled.summary_frame(), between / within
    assert_allclose(frame["estimate"], back(values.mean(0)))
    assert_allclose(pooled.df, df)
    assert_allclose(frame["conf_low"], back(values.mean(0) - margin), rtol=1e-6)
    assert_allclose(frame["conf_high"], back(values.mean(0) + margin), rtol=1e-6)
    assert_allclose(frame["fmi"], (ratio + 2 / (df + 3)) / (ratio + 1))
    assert_allclose(np.diag(pooled.cov()), pooled.std_error**2)
    assert "pooled over 4 imputations" in " ".join(str(pooled).split())


def test_coefficients_match_statsmodels():
    data = panel()[["y", "x", "dose"]].assign(x=lambda rows: rows["x"].where(rows.index % 3 > 0))
    theirs = MICE("y ~ x + dose", sm.Logit, MICEData(data), fit_kwds={"disp": 0})
    result = theirs.fit(1, 4)
    pooled = pm.pool(
        pm.from_estimates("y ~ x + dose", data, x.params, cov=x.cov_params(), link="logit")
        for x in theirs.results_list
    )
    assert_allclose(pooled.params, result.params)
    assert_allclose(pooled.cov_params(), result.cov_params())


def test_the_joint_test_is_d1():
    results = [smf.logit("y ~ kind + x", each).fit(disp=0) for each in imputations(5)]
    values = np.array([each.params[1:3] for each in results])
    within = np.mean([each.cov_params().iloc[1:3, 1:3] for each in results], 0)
    increase = 1.2 * np.trace(np.cov(values.T) @ np.linalg.inv(within)) / 2
    statistic = values.mean(0) @ np.linalg.solve(within, values.mean(0)) / (1 + increase)
    df = 4 + (8 - 4) * (1 + (1 - 2 / 8) / increase) ** 2
    coefs = pm.pool(results).conditional_coefs()
    assert_allclose(coefs[1:3].joint_test().statistic, statistic)
    assert_allclose(coefs[1:3].joint_test().pvalue, stats.f.sf(statistic / 2, 2, df))
    assert_allclose(coefs[1].joint_test().pvalue, coefs.summary_frame()["p_value"][1])


def test_identical_imputations_change_no_estimate_or_error(fits):
    pooled = pickle.loads(pickle.dumps(pm.pool([fits[0]] * 3)))
    assert_same(pooled.pa_predict(by="kind"), fits[0].pa_predict(by="kind"))
    assert_allclose(pooled.bse, fits[0].bse)
    assert_allclose([pooled.tau2, pooled.icc], [fits[0].tau2, fits[0].icc])
    assert_same(pooled.cluster_effects(), fits[0].cluster_effects())
    assert_same(pooled.variance_components("sd"), fits[0].variance_components("sd"))
    assert_allclose(pooled.conditional_predict(), fits[0].conditional_predict())


def test_a_variance_at_zero_is_pooled_on_its_own_scale():
    fits = [pm.glmm("y ~ x", panel(seed, tau=0.2), "g").fit() for seed in range(5)]
    variances = [fit.tau2 for fit in fits]
    assert min(variances) == 0 < max(variances)
    frame = pm.pool(fits).variance_components().summary_frame()
    assert_allclose(frame["estimate"], np.mean(variances))
    assert frame["conf_low"][0] == 0 < frame["conf_high"][0]


def test_it_combines_with_ordinal_outcomes_surveys_and_the_penalty():
    options = {"ordinal": True, "survey": pm.Survey("w", psu="site"), "penalty": "firth"}
    sets = (each.assign(y=each["y"] + (each["days"] > 6)) for each in imputations())
    pooled = pm.pool(pm.glmm("y ~ x + arm", each, "g", **options).fit() for each in sets)
    assert_allclose(pooled.average_marginal_effects("arm").estimate.sum(), 0, atol=1e-12)
    assert_allclose(pooled.pa_predict(average=True).estimate.sum(), 1, atol=1e-3)
    assert (pooled.thresholds().df < 14).all()
    assert "fmi" in str(pooled.summary())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda data: pm.glmm("y ~ x + arm + kind", data, "g", link="logit"), "link"),
        (lambda data: pm.glmm("y ~ x + kind", data, "g"), "formula"),
        (lambda data: pm.glmm("y ~ x * arm + kind", data, "g"), "formula"),
        (lambda data: pm.glmm("flag ~ x + arm + kind", data, "g"), "formula"),
        (lambda data: pm.glmm("y ~ x + arm + kind", data, "site"), "formula"),
        (lambda data: pm.glm("y ~ x + arm + kind", data), "formula"),
        (lambda data: pm.glmm("y ~ x + arm + kind", data.replace("alpha", "a"), "g"), "levels"),
    ],
)
def test_different_models_are_refused(fits, other, message):
    with pytest.raises(pm.ProbitmargError, match=f"differ in their {message}"):
        pm.pool([fits[0], other(panel()).fit()])


def test_what_needs_one_data_set_is_refused(fits):
    pooled = pm.pool(fits)
    for call in (pm.bootstrap, pm.diagnose, pm.compare_gee, lambda fit: fit.simulate()):
        with pytest.raises(pm.ProbitmargError, match="needs one data set"):
            call(pooled)
    for given in (fits[:1], fits[0], [pooled, pooled]):
        with pytest.raises(pm.ProbitmargError, match="two or more"):
            pm.pool(given)
    uneven = [pm.glm("y ~ x", panel().assign(days=k)).fit() for k in (1, 2)]
    with pytest.raises(pm.ProbitmargError, match="different rows"):
        pm.pool(uneven).pa_predict(by="days")
