import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probitmarg as pm
from tests.support import LINKS, panel, planted

DATA = panel(1, 80, 4).assign(visit=np.tile([1, 2, 3, 4], 80))
PROBIT = sm.families.links.Probit


def theirs(data, structure, **options):
    family = sm.families.Binomial(PROBIT())
    return smf.gee("y ~ x + arm", "g", data, family=family, cov_struct=structure, **options).fit(
        ctol=1e-9
    )


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("independence", sm.cov_struct.Independence),
        ("exchangeable", sm.cov_struct.Exchangeable),
        ("ar1", lambda: sm.cov_struct.Autoregressive(grid=True)),
        ("unstructured", sm.cov_struct.Unstructured),
    ],
)
def test_it_is_statsmodels_gee_in_any_row_order(name, make):
    expected = theirs(
        DATA, make(), time=DATA["visit"].to_numpy() - 1, offset=DATA["dose"].to_numpy()
    )
    model = pm.glmm("y ~ x + arm", DATA.sample(frac=1, random_state=0), "g", offset="dose")
    fit = model.fit(cov_type="nonrobust")
    own = make()
    for structure in (name, own):
        frame = pm.compare_gee(fit, structure, time="visit").summary_frame()
        assert_allclose([frame["gee"], frame["gee_se"]], [expected.params, expected.bse], atol=1e-5)
    assert not hasattr(own, "model")
    columns = "term conditional marginal marginal_se gee gee_se difference difference_se p_value"
    assert list(frame) == columns.split()


def test_weights_and_units_change_nothing():
    expanded = DATA.loc[DATA.index.repeat(DATA["w"])].assign(x=lambda d: d["x"] * 1e6)
    models = (
        pm.glmm("y ~ x + arm", DATA, "g", freq_weights="w"),
        pm.glmm("y ~ x + arm", expanded, "g"),
    )
    first, second = (pm.compare_gee(model.fit()) for model in models)
    assert_allclose(first.summary_frame()["p_value"], second.summary_frame()["p_value"], atol=1e-3)
    assert first.joint_test().statistic == pytest.approx(second.joint_test().statistic, rel=1e-3)


def test_the_error_of_the_difference_matches_the_jackknife():
    data = panel(2, 120, 4, tau=1.5)

    def frame(rows):
        return pm.compare_gee(pm.glmm("y ~ x", rows, "g").fit(), "independence").summary_frame()

    left_out = np.array([frame(data[data["g"] != g])["difference"] for g in range(120)])
    assert_allclose(frame(data)["difference_se"], np.sqrt(119 * left_out.var(0)), rtol=0.1)


def test_the_joint_test_finds_intercepts_that_follow_a_covariate():
    def rejections(fault):
        fits = (pm.glmm("y ~ x", planted(fault, seed, 100), "g").fit() for seed in range(20))
        return sum(pm.compare_gee(fit, "independence").joint_test().pvalue < 0.05 for fit in fits)

    assert rejections(None) <= 3
    assert rejections("dependent") >= 18


@pytest.mark.parametrize("bars", ["(1 | g)", "(1 + x | g)", "(1 | site/g)"])
def test_implied_correlation_is_the_bivariate_normal_one(bars):
    data = panel(4, 40, 3, slope_sd=1, outer_sd=1)
    fit = pm.glmm(f"y ~ x + {bars}", data).fit()
    outer, sigma = data["site" if "site" in bars else "g"], fit.cov_re.to_numpy()
    z = np.column_stack([np.ones(len(data)), data["x"] if "x" in bars else np.ones(len(data))])[
        :, : len(sigma)
    ]
    p, correlations = fit.pa_predict().estimate, []
    for i, j in zip(
        *np.nonzero(np.triu(np.equal.outer(outer.to_numpy(), outer.to_numpy()), 1)), strict=True
    ):
        shared = z[i] @ sigma @ z[j] if data["g"][i] == data["g"][j] else sigma[0, 0]
        rho = shared / np.sqrt((1 + z[i] @ sigma @ z[i]) * (1 + z[j] @ sigma @ z[j]))
        both = stats.multivariate_normal.cdf(stats.norm.ppf(p[[i, j]]), cov=[[1, rho], [rho, 1]])
        correlations.append((both - p[i] * p[j]) / np.sqrt(np.prod(p[[i, j]] * (1 - p[[i, j]]))))
    assert pm.compare_gee(fit).implied_correlation == pytest.approx(np.mean(correlations), abs=2e-4)


def test_predictions_and_effects_side_by_side():
    comparison = pm.compare_gee(pm.glmm("y ~ x + arm", DATA, "g").fit())
    expected = theirs(DATA, sm.cov_struct.Exchangeable())
    assert_allclose(comparison.pa_predict().summary_frame()["gee"], expected.predict(), atol=1e-6)
    effect = comparison.average_marginal_effects("x").summary_frame()
    assert effect["gee"][0] == pytest.approx(expected.get_margeff().margeff[0], abs=1e-6)
    assert comparison.working_correlation == pytest.approx(expected.cov_struct.dep_params, abs=1e-5)


def test_a_stationary_correlation_is_that_of_its_lags():
    fit = pm.glmm("y ~ x + arm", DATA, "g").fit()
    comparison = pm.compare_gee(fit, sm.cov_struct.Stationary(1, grid=True), time="visit")
    expected = theirs(DATA, sm.cov_struct.Stationary(1, grid=True)).cov_struct.dep_params[1]
    assert comparison.working_correlation == pytest.approx(expected, abs=1e-5)
    adjacent = pm.compare_gee(fit, "ar1", time="visit").implied_correlation
    assert comparison.implied_correlation == pytest.approx(adjacent)


@pytest.mark.filterwarnings("ignore")
def test_pairs_that_never_occur_have_no_correlation():
    pairs = DATA.query("visit == 1 or visit == 2 + g % 2")
    comparison = pm.compare_gee(pm.glmm("y ~ x", pairs, "g").fit(), "unstructured", time="visit")
    assert comparison.working_correlation == pytest.approx(
        comparison.gee.cov_struct.dep_params[0, 1:].mean(), abs=1e-5
    )


def test_equivalence_labels_follow_their_rows():
    data = DATA.sample(frac=1, random_state=0).reset_index(drop=True)
    labels = (data["visit"] > 2).to_numpy() * 1
    expected = theirs(data[5:].reset_index(drop=True), sm.cov_struct.Equivalence(labels=labels[5:]))
    fit = pm.glmm("y ~ x + arm", data.assign(x=data["x"][5:]), "g").fit()
    comparison = pm.compare_gee(fit, sm.cov_struct.Equivalence(labels=labels))
    assert_allclose(comparison.summary_frame()["gee"], expected.params, atol=1e-5)
    assert 0.1 < comparison.working_correlation < 0.5


def test_a_nested_fit_gives_the_nested_structure_its_inner_clusters():
    data = panel(1, 80, 4, outer_sd=1)
    family, inner = sm.families.Binomial(PROBIT()), "0 + g"
    expected = smf.gee(
        "y ~ x", "site", data, family=family, cov_struct=sm.cov_struct.Nested(), dep_data=inner
    ).fit()
    comparison = pm.compare_gee(pm.glmm("y ~ x + (1 | site/g)", data).fit(), sm.cov_struct.Nested())
    assert_allclose(comparison.gee.params, expected.params, atol=1e-5)
    assert comparison.working_correlation == pytest.approx(comparison.implied_correlation, abs=0.05)


class Exchangeable(sm.cov_struct.Exchangeable):
    def update(self, params):
        self.dep_params = 3.6


class Restless(sm.cov_struct.Exchangeable):
    def update(self, params):
        self.dep_params = 0.9 - self.dep_params


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_struct": "ar1"}, "time="),
        ({"cov_struct": "ar1", "time": "arm"}, "'arm' repeats within a cluster"),
        ({"cov_struct": "unstructured", "time": "x"}, "at most 50"),
        ({"cov_struct": "toeplitz"}, "Choose from"),
        ({"cov_struct": Restless()}, "did not converge"),
        ({"cov_struct": Exchangeable()}, "reached 3.6"),
        ({"cov_struct": sm.cov_struct.Nested()}, "outer/inner"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.compare_gee(pm.glmm("y ~ x", DATA, "g").fit(), **options)


def test_equivalence_pairs_keep_their_row_numbers():
    rows = DATA.groupby("g").indices
    pairs = {g: {"same": (r, r), "other": (r[[1, 2, 3]], r[[0, 1, 2]])} for g, r in rows.items()}
    expected = theirs(DATA, sm.cov_struct.Equivalence(pairs, return_cov=False))
    structure = sm.cov_struct.Equivalence(pairs, return_cov=False)
    gee = pm.compare_gee(pm.glmm("y ~ x + arm", DATA, "g").fit(), structure).gee
    assert_allclose(gee.params, expected.params, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("name", ["independence", "exchangeable", "ar1", "unstructured"])
def test_our_engine_is_statsmodels_with_dropout_in_many_panels(name, link, monkeypatch):
    data = panel(5, 900, 4, link=link).assign(visit=np.tile([0, 1.5, 2, 7], 900))
    data = data.sample(frac=0.7, random_state=1)
    monkeypatch.setattr("probitmarg.engines.gee.engine._PANEL_VALUES", 0)
    fit = pm.glmm("y ~ x + kind", data, "g", link=link, cluster="site").fit()
    ours = pm.compare_gee(fit, name, time="visit")
    oracle = pm.compare_gee(fit, ours.gee.cov_struct, time="visit")
    assert_allclose(ours.summary_frame().iloc[:, 1:], oracle.summary_frame().iloc[:, 1:], atol=2e-5)
    assert_allclose(ours.gee_fit.marginal_coefs().df, oracle.gee_fit.marginal_coefs().df, 1e-4)
    assert ours.working_correlation == pytest.approx(oracle.working_correlation, abs=1e-6)
    assert ours.implied_correlation == pytest.approx(oracle.implied_correlation)


@pytest.mark.filterwarnings("ignore")
def test_an_indefinite_unstructured_estimate_is_mended_as_statsmodels_does():
    data = (
        panel(5, 40, 8, tau=2.5)
        .assign(visit=np.tile(range(8), 40))
        .sample(frac=0.7, random_state=5)
    )
    ours = pm.compare_gee(pm.glmm("y ~ arm", data, "g").fit(), "unstructured", time="visit")
    assert np.linalg.eigvalsh(ours.gee.cov_struct.dep_params)[0] < 0
    assert_allclose(ours.gee_fit.params, ours.gee.params, atol=1e-4)


def test_counts_are_not_expanded():
    counts = DATA.groupby(["g", "arm", "flag"])["y"].agg(["sum", "size"]).reset_index()
    models = (
        pm.glmm("y ~ arm + flag", DATA, "g"),
        pm.glmm("sum ~ arm + flag", counts, "g", trials="size"),
    )
    rows, cells = (pm.compare_gee(model.fit()) for model in models)
    assert_allclose(cells.summary_frame().iloc[:, 1:], rows.summary_frame().iloc[:, 1:], atol=1e-4)
    assert cells.implied_correlation == pytest.approx(rows.implied_correlation, abs=1e-5)
    assert cells.working_correlation == pytest.approx(cells.gee.cov_struct.dep_params, abs=1e-6)
    many = counts.assign(sum=counts["sum"] * 10**5 + 500, size=counts["size"] * 10**5 + 1000)
    huge = pm.compare_gee(pm.glmm("sum ~ arm", many, "g", trials="size").fit())
    assert "exchangeable" in str(huge)
    with pytest.raises(pm.ProbitmargError, match="a row for each"):
        _ = huge.gee
