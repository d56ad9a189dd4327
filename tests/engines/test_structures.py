"""Random slopes and nested intercepts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import probitmarg as pm
from tests.support import LINKS, assert_same, brute_llf, brute_nested_llf, jacobian, panel


def predictor(params, data):
    return params[0] + params[1] * data["x"].to_numpy()


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("tau", "slope_sd"), [(1.0, 1.0), (3.9, 2.0)])
def test_slopes_match_brute_force(link, tau, slope_sd):
    data = panel(2, 50, 8, tau, slope_sd, link=link)
    fit = pm.glmm("y ~ x + (1 + x | g)", data, link=link).fit()

    def brute(params):
        factor = np.linalg.cholesky([[params[2], params[3]], [params[3], params[4]]])
        loadings = np.column_stack([np.ones(len(data)), data["x"]]) @ factor
        return brute_llf(
            link, data["y"].to_numpy(), predictor(params, data), loadings, data["g"], 0.09
        )

    assert abs(fit.llf - brute(fit.params.to_numpy())) < 1e-3
    assert np.abs(jacobian(brute, fit.params.to_numpy()) * fit.bse).max() < 5e-3


def test_three_effects_match_brute_force():
    data = panel(3, 30, 12, 1.0, 0.8)
    fit = pm.glmm("y ~ x + (1 + x + dose | g)", data).fit()
    variances, axes = np.linalg.eigh(fit.cov_re)
    loadings = (
        data[["x", "dose"]].assign(one=1)[["one", "x", "dose"]].to_numpy()
        @ axes
        * np.sqrt(variances.clip(0))
    )
    eta = predictor(fit.params.to_numpy(), data)
    assert (
        abs(fit.llf - brute_llf("probit", data["y"].to_numpy(), eta, loadings, data["g"], 0.3))
        < 1e-3
    )


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("tau", "outer_sd"), [(0.8, 1.0), (3.9, 3.0)])
def test_nesting_matches_brute_force(link, tau, outer_sd):
    data = panel(1, 60, 5, tau, outer_sd=outer_sd, link=link)
    fit = pm.glmm("y ~ x + (1 | site/g)", data, link=link).fit()

    def brute(params):
        y, eta = data["y"].to_numpy(), predictor(params, data)
        return brute_nested_llf(link, y, eta, np.sqrt(params[2:]), data["site"], data["g"])

    assert abs(fit.llf - brute(fit.params.to_numpy())) < 1e-3
    assert np.abs(jacobian(brute, fit.params.to_numpy()) * fit.bse).max() < 5e-3


def test_ways_to_write_nesting_agree():
    data = panel(1, outer_sd=1).assign(within=lambda d: d["g"] % 4)
    expected = pm.glmm("y ~ x + (1 | site/g)", data).fit()
    for bars in ("(1 | site/within)", "(1|g) + (1|site)", "(1 | site) + (1 | site:within)"):
        fit = pm.glmm(f"y ~ {bars} + x", data.sample(frac=1, random_state=0)).fit()
        assert_same(fit.variance_components(), expected.variance_components(), 1e-4)
    assert expected.tau2 == pytest.approx(expected.params.iloc[2:].sum())


def test_ways_to_write_independent_slopes_agree():
    data = panel(2, 80, 8, slope_sd=0.9)
    fits = [
        pm.glmm(f"y ~ x + {bars}", data).fit() for bars in ("(1 + x || g)", "(1 | g) + (0 + x | g)")
    ]
    assert list(fits[0].params.index[2:]) == ["var(Intercept)", "var(x)"]
    assert_allclose(fits[0].params, fits[1].params)


def test_a_shifted_and_rescaled_slope_is_the_same_model():
    data = panel(2, 80, 8, slope_sd=0.9)
    fits = [
        pm.glmm("y ~ x + (x | g)", d).fit() for d in (data, data.assign(x=data["x"] * 1000 + 2e4))
    ]
    assert_same(fits[0].pa_predict(), fits[1].pa_predict(), 1e-4)
    assert "projection" in str(fits[0].marginal_coefs())


@pytest.mark.parametrize(
    "bars", ["(1 + x | g)", "(1 + x || g)", "(1 | site/g)", "(1 + x + dose | g)"]
)
def test_a_needless_effect_ends_on_the_boundary_and_says_so(bars):
    n_boundary = 0
    for seed in range(6):
        data = panel(seed, 40)
        small, large = (pm.glmm(f"y ~ x + {each}", data).fit() for each in ("(1 | g)", bars))
        assert large.llf > small.llf - 1e-3
        assert np.isfinite(large.average_marginal_effects().summary_frame().iloc[:, 2:]).all(
            axis=None
        )
        singular = np.linalg.eigvalsh(large.cov_re)[0] < 1e-12
        assert singular == ("on the boundary" in " ".join(str(large.summary()).split()))
        n_boundary += singular
    assert n_boundary > 0


def test_likelihood_ratio_allows_for_the_boundary():
    data = panel(2, 80, 8, slope_sd=0.4)
    small, large, wider = (
        pm.glmm(f, data).fit() for f in ("y ~ x + (1|g)", "y ~ x + (x|g)", "y ~ x + kind + (1|g)")
    )
    test = large.lr_test(small)
    assert test.statistic == pytest.approx(2 * (large.llf - small.llf))
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, [1, 2]).mean())
    assert small.lr_test(large) == test
    assert wider.lr_test(small).pvalue == pytest.approx(
        stats.chi2.sf(2 * (wider.llf - small.llf), 2)
    )
    with pytest.raises(pm.ProbitmargError, match="not nested"):
        pm.glmm("y ~ dose + kind + (1|g)", data).fit().lr_test(small)
    with pytest.raises(pm.ProbitmargError, match="same link, outcome and rows"):
        pm.glmm("y ~ x + kind + (1|g)", data[5:]).fit().lr_test(small)


@pytest.mark.parametrize(
    ("bars", "message"),
    [
        ("(1 + C(days) | g)", "11 random effects for each cluster of 'g', and takes from 1 to 8"),
        ("(1 + x + arm | g) + (1 | days)", "'arm' never changes within"),
        ("(1 | g) + (1 | days) + (1 | g:site)", "same clusters"),
        ("(1 | g) + (1 | income)", "one trial"),
        (
            " + ".join(f"(1 | g:{x})" for x in panel().columns[1:10]),
            "9 groupings",
        ),
        ("(1 + arm | g)", "'arm' never changes within"),
        ("(1 | g) + (1 | g)", "collinear"),
        ("(1 | g/site)", "same clusters"),
        ("dose * (1 | g)", "term of its own"),
        ("((1 | g) + dose)", "term of its own"),
        ("1 | g", "parentheses"),
    ],
)
def test_structures_without_an_estimate_are_refused(bars, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.glmm(f"y ~ x + {bars}", panel()).fit()


def test_an_or_inside_a_call_or_a_name_is_no_bar():
    data = panel().rename(columns={"g": "a|b c"})
    fit = pm.glmm("y ~ (1 | `a|b c`) + I(flag | (x > 1)) - 1", data).fit()
    assert len(fit.fe_params) == 2


def test_cluster_means_are_held_fixed():
    data = panel(3)
    fit = pm.glmm("y ~ x + arm", data, "g", cluster_means=["x"]).fit()
    with_means = data.assign(m=data.groupby("g")["x"].transform("mean"))
    by_hand = pm.glmm("y ~ x + arm + m", with_means, "g").fit()
    assert_same(fit.average_marginal_effects(), by_hand.average_marginal_effects(["x", "arm"]))
    assert_same(fit.pa_predict(data[:3]), by_hand.pa_predict(with_means[:3]))
    assert_same(fit.pa_predict(data.assign(g=data["g"] + 1000)), fit.pa_predict())


def tiny(seed, kind):
    """A few ragged clusters, with few events or with slopes."""
    rng = np.random.default_rng(seed)
    n_clusters = 30 if kind == "rare" else 8
    g = np.repeat(range(n_clusters), np.ceil(rng.lognormal(1.3, 1, n_clusters)).astype(int))
    x, w = rng.normal(size=len(g)), rng.normal(size=n_clusters)[g]
    b = rng.normal(size=(2, n_clusters))[:, g]
    latent = 0.5 * x + b[0] + rng.normal(size=len(g)) + (kind != "rare") * b[1] * x
    y = latent >= (np.sort(latent)[-3] if kind == "rare" else 0)
    return pd.DataFrame({"y": y, "x": x, "w": w, "g": g})


def test_the_higher_of_two_peaks_is_found():
    model = pm.glmm("y ~ x + arm + (1 + x | g)", panel(126, 12, 3, 3.9, 2.0))
    peaks = [model.fit(start_params=[0, 0, 0, 4, sign, 1]).llf for sign in (-1.9, 1.9)]
    assert model.fit().llf > max(peaks) - 1e-3


@pytest.mark.parametrize(
    ("bars", "seed", "lower"), [("(x | g)", 8, -12.682), ("(x || g)", 22, -13.522)]
)
def test_a_peak_on_the_boundary_gives_way_to_a_higher_one(bars, seed, lower):
    data = tiny(seed, "slope")
    fit = pm.glmm(f"y ~ x + w + {bars}", data).fit()
    design = data[["x", "w"]].assign(one=1)[["one", "x", "w"]].to_numpy()
    variances, axes = np.linalg.eigh(fit.cov_re)
    loadings = design[:, :2] @ axes[:, 1:] * np.sqrt(variances[1])
    brute = brute_llf(
        "probit",
        data["y"].to_numpy(),
        design @ fit.fe_params.to_numpy(),
        loadings,
        data["g"],
        0.005,
    )
    assert fit.llf == pytest.approx(brute, abs=1e-3)
    assert brute > lower + 0.3


def test_zero_is_not_reported_while_the_likelihood_rises_far_out():
    data = tiny(162, "rare")
    design, y = data[["x", "w"]].assign(one=1).to_numpy(), data["y"].to_numpy()

    def profile(tau):
        def deviance(beta):
            eta = design @ beta * np.hypot(1, tau)
            return -brute_llf("probit", y, eta, np.full((len(y), 1), tau), data["g"], 0.02)

        return -optimize.minimize(deviance, [0.9, -0.5, -2.8], method="Nelder-Mead").fun

    assert profile(0) < profile(10)
    with pytest.raises(pm.ConvergenceError, match=r"may be infinite|keeps rising"):
        pm.glmm("y ~ x + w", data, "g").fit()
