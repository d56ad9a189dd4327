"""What a fit with several groupings answers, and what it refuses."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import probitmarg as pm
from tests.designs import experiment, random_design
from tests.support import load, normal_grid, panel, row_probability

FIXED = "agreed ~ anger + gender + behaviour + blame"


@pytest.fixture(scope="module")
def fit():
    return pm.glmm(f"{FIXED} + (1 | person) + (1 | item)", pm.datasets.aggression()).fit()


def test_errors_are_model_based_and_know_how_few_the_items_are(fit):
    df = dict(zip(fit.fe_params.index, fit.conditional_coefs().df, strict=True))
    assert fit.cov_type == "nonrobust"
    assert 20 <= df["blame[T.self]"] <= 24 and 300 < df["anger"] < 330
    text = " ".join(str(fit.summary()).split())
    assert "316 (person), 24 (item)" in text and "expectation propagation" in text


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda fit: fit.model.fit(cov_type="robust"), "cov_type='robust'"),
        (lambda fit: fit.model.fit(cov_type="cluster"), "cov_type='cluster'"),
        (lambda fit: fit.pa_predict(average=True, covariates="sampled"), "covariates='sampled'"),
        (lambda fit: fit.pa_predict(average=True, balance="clusters"), "balance='clusters'"),
        (pm.bootstrap, "The cluster bootstrap"),
        (pm.compare_gee, "A GEE"),
        (lambda fit: pm.diagnose(fit).influence, "Influence"),
        (lambda fit: pm.diagnose(fit).sandwich_test, "A sandwich"),
    ],
)
def test_what_needs_independent_units_is_refused_by_name(fit, call, name):
    with pytest.raises(pm.ProbitmargError, match=f"{name} needs independent units"):
        call(fit)


def test_cluster_means_and_units_must_suit_every_grouping():
    formula, data = f"{FIXED} + (1 | person) + (1 | item)", pm.datasets.aggression()
    with pytest.raises(pm.ProbitmargError, match="cluster_means needs one grouping"):
        pm.glmm(formula, data, cluster_means="blame")
    with pytest.raises(pm.ProbitmargError, match="must contain the clusters of 'item'"):
        pm.glmm(formula, data, cluster="gender")


def test_intraclass_correlations_share_only_what_contains_the_cluster(fit):
    variances = fit.variance_components().estimate
    assert_allclose(fit.intraclass_correlation().estimate, variances / (1 + variances.sum()))
    nested = pm.glmm(*random_design(25)).fit()
    variances = nested.variance_components().estimate
    assert_allclose(
        nested.intraclass_correlation().estimate, variances.cumsum() / (1 + variances.sum())
    )


def test_effects_and_predictions_on_a_grid():
    """Given the four items' effects, each of the six subjects is one more integral."""
    every = experiment(6, 6, 4, 2)
    fit = pm.glmm("y ~ x + (1 | subject) + (1 | item)", every.iloc[1:]).fit()
    intercept, slope, *variances = fit.params
    (u, u_weights), (v, v_weights) = normal_grid(0.25), special.roots_hermitenorm(12)
    subjects, items = np.sqrt(variances[0]) * u, np.sqrt(variances[1]) * v
    eta = (intercept + slope * every["x"].to_numpy())[:, None, None] + items[:, None] + subjects
    rows = row_probability("probit", every["y"], eta)
    rows[0] = 1  # subject 0 never met item 0

    def mean(row=0, factor=1):
        changed = rows.copy()
        changed[row] *= factor
        each = [
            np.einsum("as,bs,cs,ds,s->abcd", *x, u_weights, optimize=True)
            for x in changed.reshape(6, 4, 12, -1)
        ]
        return np.einsum("abcd,a,b,c,d", np.prod(each, 0), *[v_weights / v_weights.sum()] * 4)

    assert fit.llf == pytest.approx(np.log(mean()), abs=0.02)
    effects = [*((4 * at, subjects) for at in range(6)), *((at, items[:, None]) for at in range(4))]
    first, second = np.transpose([(mean(row, b), mean(row, b**2)) for row, b in effects]) / mean()
    assert_allclose(fit.random_effects_frame()["Intercept"], first, atol=0.02)
    assert_allclose(fit.random_effects_frame()["sd(Intercept)"], np.sqrt(second - first**2), 0.02)
    risks = [mean(row, special.ndtr(eta[row])) / mean() for row in range(24)]
    assert_allclose(fit.conditional_predict(), risks[1:], atol=0.01)
    assert fit.conditional_predict(every)[0] == pytest.approx(risks[0], abs=0.02)


def test_effects_come_and_go_by_grouping(fit):
    data, effects = pm.datasets.aggression().iloc[::500], fit.random_effects
    assert fit.random_effects_frame("item")["Intercept"].equals(effects["item"]["Intercept"])
    shifts = sum(data[name].map(effects[name]["Intercept"]) for name in ("person", "item"))
    eta = special.ndtri(fit.conditional_predict(data, random_effects="zero")) + shifts
    assert_allclose(fit.conditional_predict(data, random_effects=effects), special.ndtr(eta))
    with pytest.raises(pm.ProbitmargError, match="a frame per grouping"):
        fit.conditional_predict(random_effects={1: [0, 0], 2: [1, 1]})
    with pytest.raises(pm.ProbitmargError, match="'item' has clusters that the fit has not seen"):
        fit.conditional_predict(data.assign(item="new"))


def test_three_levels_list_inner_effects_under_the_outer():
    fit = pm.glmm(*random_design(25)).fit()
    frame, first = fit.random_effects_frame().loc[0], fit.random_effects[0]
    (b, a), row = next(frame.iterrows())
    assert_allclose(first[["c", f"c:b[{b}]", f"c:b:a[{b}:{a}]"]], row[["c", "c:b", "c:b:a"]])


def test_the_parametric_bootstrap_simulation_plots_and_pickles(fit):
    small = pm.glmm("y ~ x + (1 | subject) + (1 | item)", experiment(0, 40, 24)).fit()
    boot = pm.bootstrap(small, 80, kind="parametric", seed=0)
    assert_allclose(boot.bse, small.bse, rtol=0.25)
    draws = fit.simulate(200, seed=0).mean()
    assert draws.std() == pytest.approx(fit.pa_predict(average=True).std_error[0], rel=0.15)
    assert fit.plot_clusters("anger").get_xlabel() == "anger" and pm.diagnose(fit).plot().size == 1
    frame = fit.random_effects_frame()
    assert pickle.loads(pickle.dumps(fit)).random_effects_frame().equals(frame)


def test_diagnose_finds_a_slope_that_was_left_out():
    formula, data = "y ~ x + w + (1 | subject) + (1 | item)", experiment(0, 48, 32, 1.5)
    found = pm.diagnose(pm.glmm(formula, data).fit())
    assert found.slope_test.pvalue < 1e-3 and "of x varies by" in " ".join(str(found).split())
    clean = (pm.glmm(*random_design(seed)).fit() for seed in (0, 1, 10, 11, 9))
    assert min(pm.diagnose(each).slope_test.pvalue for each in clean) > 0.05


def test_nested_fits_must_match_grouping_by_grouping():
    data = experiment(0, 40, 24, 1.5)
    plain, by_subject, by_item = (
        pm.glmm(f"y ~ x + {bars}", data).fit()
        for bars in [
            "(1 | item) + (1 | subject)",
            "(x | subject) + (1 | item)",
            "w + (1 | subject) + (x | item)",
        ]
    )
    assert by_subject.lr_test(plain).statistic == pytest.approx(2 * (by_subject.llf - plain.llf))
    with pytest.raises(pm.ProbitmargError, match="not nested"):
        by_item.lr_test(by_subject)


def test_crossing_within_clusters_keeps_everything_robust():
    data = panel(0, 160, 6, 0.8, 0, 0.6).assign(period=lambda d: d.index % 3)
    shifts = np.random.default_rng(0).normal(size=(40, 3))[data["site"], data["period"]]
    data["y"] = np.where(abs(shifts) > 1.3, shifts > 0, data["y"])
    fit = pm.glmm("y ~ x + arm + (1 | site) + (1 | g) + (1 | site:period)", data).fit()
    assert fit.cov_type == "robust" and fit.conditional_coefs().df.max() <= 39
    assert_allclose(pm.bootstrap(fit, 150, seed=0).bse_fe, fit.bse_fe, rtol=0.2)
    assert pm.compare_gee(fit).joint_test().pvalue > 0.01
    without = pm.glmm(fit.model.formula, data[data["site"] != 3]).fit()
    change = pm.diagnose(fit).influence.loc[3, fit.params.index[3:]]
    assert_allclose(change, (fit.params - without.params)[3:], atol=0.05 * fit.bse[3:].min())


def test_compare_links_leaves_out_only_what_it_cannot_fit():
    formula = "y ~ treated + (1 + treated | clinic) + (1 | clinic:period)"
    assert "lpm" in pm.compare_links(formula, load("stepped_wedge")).estimates
    links = pm.compare_links("mated ~ cross + (1 | female) + (1 | male)", pm.datasets.salamander())
    assert list(links.estimates) == ["probit", "logit", "cloglog"]
    assert "linear model is left out" in str(links)
