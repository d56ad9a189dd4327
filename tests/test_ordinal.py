"""Ordinal outcomes, against grids, statsmodels and the binary fit."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import probitmarg as pm
from probitmarg.engines.quadrature.engine import QuadratureEngine
from tests.support import (
    CDF,
    DATA,
    LINKS,
    assert_same,
    brute_mean,
    jacobian,
    load,
    normal_grid,
    panel,
)

CASES = json.loads((DATA / "ordinal.json").read_text())
BARS = ["", "+ (1 | g)", "+ (1 + x | g)", "+ (1 | site/g)", "+ (1 | g) + (1 | days)"]


def graded(seed=0, n_clusters=60, cuts=(-1, 0, 1.2), shift=0.0):
    """`shift` makes the coefficient of x larger at the last threshold."""
    data, rng = panel(seed, n_clusters, 6), np.random.default_rng(seed)
    intercept, slope, outer = rng.normal(size=(3, n_clusters))[:, data["g"]]
    latent = 0.6 * data["x"] + 0.5 * data["arm"] + 0.8 * intercept + rng.normal(size=len(data))
    latent += 0.4 * slope * data["x"] * (n_clusters == 60)
    latent += 0.6 * (n_clusters == 60) * (outer[data["site"] * 24] + np.sin(data["days"]))
    passed = [latent + shift * data["x"] * (cut == cuts[-1]) > cut for cut in cuts]
    return data.assign(y=np.cumprod(passed, 0).sum(0))


def fitted(terms, data, cov_type=None, **options):
    build = pm.glmm if "|" in terms else pm.glm
    return build(f"y ~ {terms}", data, **{"ordinal": True} | options).fit(cov_type=cov_type)


@pytest.mark.parametrize("engine", ["quadrature", "propagation"])
@pytest.mark.parametrize("name", CASES)
def test_dense_grid_answers(name, engine, monkeypatch):
    case, allowed = CASES[name], 1e-3 if engine == "quadrature" else 1e-2
    monkeypatch.setattr(QuadratureEngine, "takes", staticmethod(lambda _: engine == "quadrature"))
    data = load(case["data"].replace("_ordinal", "")).sample(frac=1, random_state=0)
    fit = pm.glmm(case["formula"], data, link=case["link"], ordinal=True).fit(cov_type="nonrobust")
    assert list(fit.fe_params.index) == case["names"]
    assert fit.llf == pytest.approx(case["llf"], abs=allowed)
    for key, ours in {
        "fe_params": fit.conditional_coefs(),
        "thresholds": fit.thresholds(),
        "variances": fit.variance_components(),
        "average_probabilities": fit.pa_predict(average=True),
        "effect": fit.average_marginal_effects(case["effect"]["term"]),
    }.items():
        assert (abs(ours.estimate - case[key]["estimate"]) < allowed * ours.std_error).all(), key
        assert_allclose(ours.std_error, case[key]["std_error"], rtol=allowed, err_msg=key)


def test_mixor_on_schizophrenia():
    formula = "severity ~ drug * sqrt_week + (1 + sqrt_week | patient)"
    fit = pm.glmm(formula, pm.datasets.schizophrenia(), link="logit", ordinal=True).fit()
    published = pd.Series(
        [0.0579, -0.8823, -1.6949, 6.998, -1.509, 2.009], fit.params.index.delete([3, 4, 5])
    )
    assert (abs(fit.params - published) / fit.bse).max() < 0.05
    assert fit.llf == pytest.approx(-1662.743, abs=0.01)


@pytest.mark.parametrize("link", LINKS)
def test_the_likelihood_on_a_grid(link):
    data = graded()
    fit = fitted("x + (1 | g)", data, "nonrobust", link=link, offset="dose", freq_weights="w")
    nodes, weights = normal_grid(0.05)

    def llf(params):
        cuts = np.array([-np.inf, *params[1:-1], np.inf])
        eta = (params[0] * data["x"] + data["dose"]).to_numpy()[:, None] + params[-1] ** 0.5 * nodes
        p = CDF[link](eta - cuts[data["y"], None]) - CDF[link](eta - cuts[data["y"] + 1, None])
        logs = pd.DataFrame(np.log(p + 1e-300) * data[["w"]].to_numpy()).groupby(data["g"]).sum()
        return np.log(np.exp(logs) @ weights).sum()

    point = fit.params.to_numpy()
    assert fit.llf == pytest.approx(llf(point), abs=1e-3)
    hessian = jacobian(lambda x: jacobian(llf, x, 1e-3), point, 1e-3)
    assert_allclose(fit.bse, np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-3)


@pytest.mark.parametrize("bars", BARS[1:4])
def test_both_engines_agree_on_robust_errors(bars, monkeypatch):
    exact = fitted(f"x + arm {bars}", graded())
    monkeypatch.setattr(QuadratureEngine, "takes", staticmethod(lambda _: False))
    assert_same(fitted(f"x + arm {bars}", graded()).marginal_coefs(), exact.marginal_coefs(), 0.03)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("bars", BARS)
def test_two_categories_are_the_binary_fit(bars, link):
    data = graded(cuts=[0.2])
    ordinal, binary = (fitted(f"x + arm {bars}", data, link=link, ordinal=x) for x in (True, None))
    allowed = 0.01 if "days" in bars else 1e-3
    assert ordinal.llf == pytest.approx(binary.llf, abs=allowed)
    assert ordinal.params["0|1"] == pytest.approx(-binary.params["Intercept"], abs=allowed)
    for question in ("pa_predict", "average_marginal_effects"):
        ours = getattr(ordinal, question)(by="flag", outcome="cumulative")
        assert_same(ours, getattr(binary, question)(by="flag"), allowed)
    first, second = ordinal.marginal_coefs().estimate, binary.marginal_coefs().estimate
    assert_allclose([-first[-1], *first[:-1]], second, atol=allowed)


@pytest.mark.parametrize("link", ["probit", "logit"])
@pytest.mark.parametrize("bars", BARS)
@settings(max_examples=2)
@given(seed=st.integers(0, 20))
def test_reversing_the_order_flips_the_signs(bars, link, seed):
    data = graded(seed)
    up, down = (fitted(f"x + arm {bars}", data, link=link, ordinal=x) for x in (True, [3, 2, 1, 0]))
    assert_allclose(down.fe_params, -up.fe_params, atol=1e-3)
    assert_allclose(down.thresholds().estimate, -up.thresholds().estimate[::-1], atol=1e-3)
    assert_allclose(down.bse_fe, up.bse_fe, rtol=0.01)
    assert_allclose(up.pa_predict().estimate.reshape(-1, 4).sum(1), 1, atol=1e-8)
    assert_allclose(up.average_marginal_effects().estimate.reshape(-1, 4).sum(1), 0, atol=1e-8)


QUESTIONS = {
    "rows": lambda fit: fit.pa_predict(graded().head(3)),
    "at and by": lambda fit: fit.pa_predict(at={"x": [0, 1]}, by="arm", outcome="cumulative"),
    "at means": lambda fit: fit.pa_predict(at="means", by="arm"),
    "effects": lambda fit: fit.average_marginal_effects(by="flag"),
    "score": lambda fit: fit.average_marginal_effects(outcome="mean"),
    "ratio": lambda fit: fit.average_marginal_effects("arm", scale="ratio"),
    "elasticity": lambda fit: fit.average_marginal_effects("x", scale="elasticity"),
    "coefficients": lambda fit: fit.marginal_coefs(),
}


@pytest.mark.parametrize("link", ["probit", "cloglog"])
@pytest.mark.parametrize("question", QUESTIONS)
def test_errors_are_the_delta_method(question, link):
    fit = fitted("x * arm + (1 + x | g)", graded(), "nonrobust", link=link)
    ours, record = QUESTIONS[question](fit), fit.record

    def at(params):
        moved = pm.Results(type(record)(**vars(record) | {"params": params}), fit.nobs)
        return QUESTIONS[question](moved).estimate

    slopes = jacobian(at, record.params, 1e-4)
    assert_allclose(ours.std_error, np.sqrt(np.diag(slopes @ fit.cov_params() @ slopes.T)), 1e-4)


def test_rows_are_in_the_order_of_their_labels():
    data = graded().assign(y=lambda d: 10 * d["y"] ** 2)
    fit = fitted("x + arm + (1 | g)", data, link="logit")
    beta, cuts = fit.fe_params, fit.thresholds().estimate
    frame = fit.pa_predict(at={"arm": [0, 1]}, by="flag").summary_frame()
    assert list(frame["outcome"]) == [0, 10, 40, 90] * 4
    for (arm, flag), part in frame.groupby(["arm", "flag"]):
        eta = beta["x"] * data.loc[data["flag"] == flag, "x"].to_numpy() + beta["arm"] * arm
        beyond = [brute_mean("logit", eta - cut, fit.tau2).mean() for cut in cuts]
        assert_allclose(part["estimate"], -np.diff([1, *beyond, 0]), atol=1e-8)
    each, mean = (fit.pa_predict(average=True, outcome=x) for x in ("category", "mean"))
    assert_same(mean, each.contrast([0, 10, 40, 90]))
    # The marginal coefficients are least squares over rows and thresholds together.
    eta = (data[["x", "arm"]] @ beta).to_numpy()
    design = np.hstack([np.tile(data[["x", "arm"]], (3, 1)), -np.repeat(np.eye(3), len(data), 0)])
    on_link = special.logit(brute_mean("logit", (eta - cuts[:, None]).ravel(), fit.tau2))
    assert_allclose(fit.marginal_coefs().estimate, np.linalg.lstsq(design, on_link)[0], atol=1e-6)


def test_tails_and_close_thresholds_keep_their_digits():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40_000), "g": np.arange(40_000) // 8})
    latent = data["x"] + rng.normal(size=5000)[data["g"]] + rng.normal(size=40_000)
    data["y"] = np.where(latent > 0, 2, 0)
    data.loc[latent.abs().idxmin(), "y"] = 1
    fit = fitted("x + (1 | g)", data)
    binary = fitted("x + (1 | g)", data.assign(y=data["y"] > 0), ordinal=None)
    assert fit.fe_params["x"] == pytest.approx(binary.fe_params["x"], abs=1e-3)
    assert fit.pa_predict(average=True).estimate[1] == pytest.approx(1 / 40_000, rel=0.05)
    z = (20 * fit.fe_params["x"] - fit.thresholds().estimate) / np.sqrt(1 + fit.tau2)
    expected = [special.ndtr(-z[0]), special.ndtr(-z[1]) - special.ndtr(-z[0])]
    assert_allclose(fit.pa_predict(at={"x": 20}).estimate[:2], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("link", "distr"), [("probit",) * 2, ("logit",) * 2, ("cloglog", stats.gumbel_r)]
)
@pytest.mark.parametrize("arrays", [False, True])
def test_statsmodels_ordered_model(link, distr, arrays):
    data = graded()
    model = OrderedModel.from_formula("y ~ x + arm", data, distr=distr)
    model = OrderedModel(data["y"], data[["x", "arm"]], distr=distr) if arrays else model
    result = model.fit(method="newton", disp=0)
    wrapped, ours = pm.wrap(result), fitted("x + arm", data, "nonrobust", link=link)
    assert ours.llf == pytest.approx(result.llf, abs=1e-4)
    assert_allclose(wrapped.pa_predict().estimate, np.ravel(result.predict()), atol=1e-10)
    assert_same(wrapped.average_marginal_effects(), ours.average_marginal_effects(), 1e-3)
    assert_same(wrapped.thresholds(), ours.thresholds(), 1e-3)
    assert pm.bootstrap(wrapped, 3, seed=0).n_failed == 0 and "Thresholds" in str(
        pm.diagnose(wrapped)
    )


def test_a_wrapped_formula_keeps_its_factors_and_powers():
    data = graded().assign(y=lambda d: pd.Categorical.from_codes(d["y"], list("dcba"), True))
    result = OrderedModel.from_formula("y ~ x + I(x**2) + kind", data).fit(method="bfgs", disp=0)
    ours = (
        pm.glm("y ~ x + I(x**2) + kind", data).fit(cov_type="nonrobust").average_marginal_effects()
    )
    theirs = pm.wrap(result).average_marginal_effects()
    assert theirs.labels.equals(ours.labels) and list(ours.labels["outcome"][:4]) == list("dcba")
    assert_same(theirs, ours, 5e-3)


def test_the_plain_sandwich_is_that_of_statsmodels_scores():
    data = graded()
    fit, model = (
        fitted("x + arm", data, "cluster", cluster="g"),
        OrderedModel(data["y"], data[["x", "arm"]]),
    )
    result = model.fit(method="newton", disp=0)
    pulls = pd.DataFrame(model.score_obs(result.params.to_numpy())).groupby(data["g"]).sum()
    errors = np.linalg.norm(pulls @ result.cov_params().to_numpy(), axis=0) * np.sqrt(60 / 59)
    assert_allclose(fit.bse[:3], errors[:3], rtol=1e-3)


WORDS = np.array(["low", "mid", "high", "top"])


@pytest.mark.parametrize(
    ("values", "ordinal"),
    [
        (lambda y: WORDS[y], list(WORDS)),
        (lambda y: np.where(y.index % 2, WORDS[y], np.char.upper(WORDS)[y] + " "), WORDS),
        (lambda y: pd.Categorical(WORDS[y], WORDS, ordered=True), None),
        (lambda y: pd.Categorical(WORDS[y], WORDS), True),
        (lambda y: (y + 8).astype(str), True),
        (lambda y: y.astype("Float32") / 2, True),
        (lambda y: y * 1.0, range(4)),
    ],
)
def test_every_way_to_give_the_order(values, ordinal):
    data = graded()
    fit = fitted("x", data.assign(y=values(data["y"])), ordinal=ordinal)
    assert_allclose(fit.params, fitted("x", data).params)


def test_an_unused_category_is_dropped_and_reported():
    fit = fitted("x", graded(), ordinal=[0, 1, 1.5, 2, 3])
    assert list(fit.params.index[1:]) == ["0|1", "1|2", "2|3"]
    assert "y = '1.5', so that category is dropped" in str(fit.summary()) + str(
        fit.pa_predict(by="x")
    )


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (lambda d: WORDS[d["y"]], {}, r"no declared order.*'high'.*ordinal=\["),
        (lambda d: pd.Categorical(WORDS[d["y"]]), {}, "no declared order"),
        (lambda d: d["y"], {"ordinal": None}, "ordinal=True"),
        (lambda d: d["y"], {"ordinal": [0, 1, 2]}, "3, which ordinal= does not list"),
        (lambda d: d["y"], {"ordinal": [0, 1, 1.0, 2, 3]}, "twice"),
        (lambda d: d["y"], {"ordinal": "yes"}, "must be True, or a list"),
        (lambda d: d["y"], {"event": 3}, "no one event"),
        (lambda d: d["y"], {"trials": "w"}, "no trials"),
        (lambda d: d["income"], {}, "at most 50"),
    ],
)
def test_what_is_ambiguous_is_refused(values, options, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        fitted("x", graded().assign(y=values), **options)


def test_separation_is_named_only_where_the_estimate_is_infinite():
    data = graded()
    with pytest.raises(pm.SeparationError, match=r"separation at .*'1\|2'.*: 'z' orders"):
        fitted("x + z", data.assign(z=1 * (data["y"] > 1)))
    never_lowest = data.assign(y=np.maximum(data["y"], data["arm"]))
    assert np.isfinite(fitted("x + arm", never_lowest).bse).all()


def test_simulation_bootstraps_and_conditional_predictions():
    data = graded(1, 100).assign(y=lambda d: pd.Categorical.from_codes(d["y"], WORDS, True))
    fit = pickle.loads(pickle.dumps(fitted("x + arm + (1 | g)", data, link="cloglog")))
    shares = fit.simulate(300, seed=0).stack().value_counts(normalize=True)[WORDS]
    assert_allclose(shares, fit.pa_predict(average=True).estimate, atol=0.01)
    for kind, covariates in {"cluster": "sampled", "parametric": "fixed"}.items():
        answers = (
            x.pa_predict(by="arm", covariates=covariates)
            for x in (pm.bootstrap(fit, 120, kind=kind, seed=0), fit)
        )
        assert_allclose(*(each.std_error for each in answers), rtol=0.3)
    median = fit.conditional_predict(random_effects="zero")
    eta = data[["x", "arm"]] @ fit.fe_params
    assert_allclose(median["top"], CDF["cloglog"](eta - fit.params["high|top"]))
    assert_allclose(
        fit.conditional_predict().mean(), data["y"].value_counts(normalize=True)[WORDS], atol=0.01
    )


def test_diagnose_finds_a_coefficient_that_differs_between_thresholds():
    clean = [pm.diagnose(fitted("x + arm + (1 | g)", graded(seed, 200))) for seed in range(40)]
    assert sum(each.parallel_test.pvalue < 0.05 for each in clean) <= 5
    table = clean[0].calibration("arm")
    observed = pd.crosstab(graded(0, 200)["arm"], graded(0, 200)["y"], normalize="index")
    assert_allclose(table["observed"], observed.T.to_numpy().ravel())
    found = pm.diagnose(fitted("arm + x + (1 | g)", graded(0, 200, shift=-0.5)))
    assert "the coefficient of x differs" in " ".join(str(found).split())


def test_the_marginal_model_beside_a_fit_is_the_pooled_one():
    data = graded(0, 200)
    fit = fitted("x + arm + (1 | g)", data)
    comparison = pm.compare_gee(fit)
    assert_same(
        comparison.marginal_coefs().gee, fitted("x + arm", data, cluster="g").marginal_coefs(), 1e-4
    )
    assert comparison.joint_test().df == 5 and comparison.joint_test().pvalue > 0.01
    with pytest.raises(pm.ProbitmargError, match="A working correlation needs a binary outcome"):
        pm.compare_gee(fit, "exchangeable")


def test_plots_put_the_categories_along_the_axis():
    fit = fitted("x + arm + (1 | g)", graded())
    ax = fit.pa_predict(by="arm").plot()
    assert [each.get_text() for each in ax.get_xticklabels()] == list("0123")
    assert_allclose(ax.lines[1].get_ydata(), fit.pa_predict(by="arm").estimate[4:])
    curves = fit.pa_predict(at={"x": [-1, 0, 1]}).plot(observed=True)
    assert len(curves.lines) == 4 and fit.plot_clusters("x").get_ylabel() == "Mean of y"
