"""Whom an average is over, and whom its errors are for."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import assert_same, panel


def with_dropout(n_patients=200):
    """Frail patients have the event more often, and leave sooner."""
    rng = np.random.default_rng(0)
    frailty = rng.normal(size=n_patients)
    visits = np.clip(5 - 3 * frailty, 1, 10).astype(int)
    g = np.repeat(range(n_patients), visits)
    data = pd.DataFrame({"g": g, "frailty": frailty[g], "arm": g % 2})
    data = data.assign(t=data.groupby("g").cumcount(), kind=rng.choice([*"aaab"], len(g)))
    eta = 1.2 * data["frailty"] + 0.1 * data["t"] + 0.5 * rng.normal(size=n_patients)[g]
    return data.assign(y=eta > rng.normal(size=len(g)))


DATA = with_dropout()


@pytest.fixture(scope="module")
def fit():
    return pm.glmm("y ~ frailty + t + arm * kind", DATA, "g").fit()


def test_balanced_clusters_count_once_each(fit):
    first_visits = DATA[DATA["t"] == 0]
    options = {"at": {"t": 0, "kind": "a"}, "by": "arm"}
    assert_same(
        fit.pa_predict(**options, balance="clusters", covariates="fixed"),
        fit.pa_predict(first_visits, **options),
    )
    rows = DATA.assign(p=fit.pa_predict().estimate)
    by_hand = rows.groupby(["kind", "g"])["p"].mean().groupby("kind").mean()
    for data in (None, DATA[::-1]):
        assert_allclose(fit.pa_predict(data, by="kind", balance="clusters").estimate, by_hand)


def test_balanced_factors_count_once_each(fit):
    cells = DATA.assign(p=fit.pa_predict().estimate).groupby(["arm", "kind"])["p"].mean()
    assert_allclose(fit.pa_predict(average=True, balance="factors").estimate, cells.mean())
    by_arm = fit.pa_predict(by="arm", balance="factors")
    assert_allclose(by_arm.estimate, cells.groupby("arm").mean())
    factorial = pm.glmm("y ~ arm * kind", DATA, "g").fit()
    grid = factorial.pa_predict(at={"arm": [0, 1], "kind": ["a", "b"]})
    assert_same(
        factorial.average_marginal_effects("arm", balance="factors"),
        grid.contrast([-0.5, -0.5, 0.5, 0.5]),
    )


def test_the_other_weighting_is_shown_where_it_matters(fit):
    rows, clusters = (fit.pa_predict(at={"t": 0}, balance=each) for each in (None, "clusters"))
    for shown, other in ((rows, clusters), (clusters, rows)):
        for table in (shown, pm.table({"A": shown}), shown.contrast([1])):
            assert f"{other.estimate[0]:.4f}" in str(table)
    assert "over_clusters" in str(rows)
    toenail = pm.glmm("severe ~ month", pm.datasets.toenail(), "patient").fit()
    assert "over_clusters" not in str(toenail.pa_predict(by="treatment", at={"month": 6}))


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({}, ["over rows (", "for the population"]),
        ({"covariates": "fixed"}, ["over rows (", "for these rows"]),
        ({"data": DATA[:50]}, ["over the rows given", "for these rows"]),
        ({"weights": "t"}, ["weighted by t"]),
        ({"balance": "clusters"}, ["over clusters"]),
        ({"balance": "factors"}, ["each level of arm by kind"]),
        ({"at": "means"}, ["at the means over rows", "for these rows"]),
    ],
)
def test_titles(fit, options, parts):
    for each in (fit.pa_predict(average=True, **options), fit.average_marginal_effects(**options)):
        assert all(part in each.title for part in parts)


def test_each_kind_of_error_has_its_own_default(fit):
    fits = {
        "sampled": [fit, pm.bootstrap(fit, 80, seed=0)],
        "fixed": [
            fit.model.fit(cov_type="nonrobust"),
            fit.model.fit(cov_type="cluster"),
            pm.bootstrap(fit, 80, kind="parametric", seed=0),
            pm.wrap(smf.probit("y ~ frailty", DATA.astype({"y": int})).fit(disp=0)),
        ],
    }
    for default, each in ((name, each) for name in fits for each in fits[name]):
        errors = {
            kind: each.pa_predict(average=True, covariates=kind).std_error[0]
            for kind in (None, "sampled", "fixed")
        }
        assert errors[None] == errors[default]
        assert errors["sampled"] > errors["fixed"]


def test_the_bootstrap_averages_over_each_refits_own_rows():
    data = panel(1, 60).assign(y=lambda d: (d["y"] | (d["x"] > 0)) * 1)
    result = smf.logit("y ~ x + kind", data).fit(cov_type="cluster", cov_kwds={"groups": data["g"]})
    boot = pm.bootstrap(result, 20, seed=0)
    # A logit reproduces the mean of each level, so each refit's averages are its sample means.
    expected = []
    for seed in boot.record.uncertainty.draws.seeds:
        drawn = np.random.default_rng(seed).integers(60, size=60)
        expected.append(data.set_index("g").loc[drawn].groupby("kind")["y"].mean())
    assert_allclose(boot.pa_predict(by="kind").std_error, np.std(expected, 0, ddof=1), rtol=1e-4)


def test_a_group_of_few_clusters_has_few_degrees_of_freedom(fit):
    data = DATA.assign(few=DATA["g"] < 4)
    risks = pm.glmm("y ~ frailty", data, "g").fit().pa_predict(by="few")
    assert risks.df[0] > 50
    assert max(risks.df[1], risks.pairwise().df[0]) < 5
    assert risks.pairwise().joint_test().pvalue == pytest.approx(
        risks.pairwise().figures()["p_value"][0]
    )


def test_many_groups_survive_printing_and_pickling(fit):
    risks = pickle.loads(pickle.dumps(fit.pa_predict(by=["g", "kind"])))
    assert f"{risks.std_error[-1]:.4f}" in repr(risks)
    assert_allclose(np.diag(risks.cov()), risks.std_error**2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": DATA, "covariates": "sampled"}, "data= are fixed"),
        ({"covariates": "random"}, "Choose from"),
        ({"balance": "rows"}, "Choose from"),
        ({"balance": "clusters", "average": False}, "applies to averages"),
        ({"balance": "clusters", "data": DATA.drop(columns="g")}, "the column 'g'"),
        ({"balance": "factors", "data": DATA.query("arm == 0 or kind == 'a'")}, "only 3 of 4"),
    ],
)
def test_refusals(fit, options, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        fit.pa_predict(**{"average": True} | options)
