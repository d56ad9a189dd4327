"""The propagation engine's fits, against sampling, grids and the quadrature."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import probitmarg as pm
from probitmarg.engines.propagation import engine, solvers
from probitmarg.engines.quadrature.engine import QuadratureEngine
from tests.designs import MAXIMAL, experiment, random_design
from tests.support import DATA, LINKS, jacobian, load, panel, row_probability

STRUCTURES, GRIDS, GIBBS = (
    json.loads((DATA / f"{name}.json").read_text()) for name in ("structures", "glmm", "gibbs")
)


@pytest.fixture
def by_propagation(monkeypatch):
    """Call it to take every later fit away from the quadrature."""
    return lambda: monkeypatch.setattr(QuadratureEngine, "takes", staticmethod(lambda _: False))


def assert_matches(estimate, std_error, theirs, in_errors, relative):
    assert (abs(estimate - theirs["estimate"]) < in_errors * np.array(theirs["std_error"])).all()
    assert_allclose(std_error, theirs["std_error"], rtol=relative)


@pytest.mark.parametrize("rearranged", [False, True])
@pytest.mark.parametrize("name", STRUCTURES)
def test_sampled_answers(name, rearranged):
    case, data = STRUCTURES[name], load(STRUCTURES[name]["data"])
    model = pm.glmm(case["formula"], data, link=case["link"])
    # The reference lists each term's lower triangle by rows.
    names = [column.name for column in model.problem.rows.design.variance]
    names = np.take(names, np.lexsort(model.problem.random.sigma.entries[::-1]))
    if rearranged:
        fixed, first, second = case["formula"].split(" + (")
        formula = f"{fixed} + ({second} + ({first}"
        model = pm.glmm(formula, data.sample(frac=1, random_state=0), link=case["link"])
    fit = model.fit(cov_type="nonrobust")
    assert list(fit.fe_params.index) == case["names"]
    assert fit.llf == pytest.approx(case.get("llf", fit.llf), abs=0.01)
    assert_matches(fit.fe_params, fit.bse_fe, case["fe_params"], 0.05, 0.08)
    assert_matches(fit.params[names], fit.bse[names], case["variances"], 0.05, 0.16)
    risk = fit.pa_predict(average=True)
    assert_matches(risk.estimate, risk.std_error, case["average_probability"], 0.05, 0.08)
    assert fit.quadrature.method == "propagation" and 0 < fit.quadrature.shift < 0.05


def test_booth_and_hobert_on_the_salamanders():
    formula = "mated ~ 0 + cross + (1 | female) + (1 | male)"
    fit = pm.glmm(formula, pm.datasets.salamander(), link="logit").fit()
    assert_allclose(fit.params, [1.03, 0.32, -1.95, 0.99, 1.40, 1.25], atol=0.03)


@pytest.mark.parametrize("seed", range(30))
def test_gibbs_sampling_on_random_designs(seed):
    fit = pm.glmm(*random_design(seed)).fit(cov_type="nonrobust")
    errors = fit.bse.fillna(pd.Series(GIBBS[seed]["std_error"], fit.bse.index))  # on the boundary
    assert_matches(fit.params, errors, GIBBS[seed], 0.1, 0.08)


@pytest.mark.parametrize("name", GRIDS)
def test_the_quadratures_own_references(name, by_propagation):
    by_propagation()
    case = GRIDS[name]
    model = pm.glmm(case["formula"], load(case["data"]), link=case["link"], trials=case["trials"])
    fit = model.fit(cov_type="nonrobust")
    assert fit.quadrature.method == "propagation"
    assert fit.llf == pytest.approx(case["llf"], abs=0.01)
    assert_matches(fit.fe_params, fit.bse_fe, case["fe_params"], 0.01, 0.015)
    components = fit.variance_components()
    assert_matches(components.estimate, components.std_error, case["variances"], 0.01, 0.025)
    assert_allclose(model.fit(cov_type="cluster").bse_fe, case["fe_robust_std_error"], rtol=0.03)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("bars", ["(1 | g)", "(1 + x | g)", "(1 + x || g)", "(1 | site/g)"])
def test_both_engines_answer_alike(bars, link, by_propagation):
    data = panel(3, 64, 8, 0.9, 0.7, 0.7, link)

    def answers():
        model = pm.glmm(f"y ~ x + arm + {bars}", data, link=link, offset="dose", freq_weights="w")
        fit, trusting = model.fit(), model.fit(cov_type="nonrobust")
        return [
            (np.log(fit.bse_fe), 0.02),
            (1 / fit.conditional_coefs().df, 0.01),
            (1 / trusting.conditional_coefs().df, 0.015),
            (fit.random_effects_frame().iloc[:, : len(fit.cov_re)], 0.01),
            (np.log(fit.random_effects_frame().iloc[:, len(fit.cov_re) :]), 0.04),
            (fit.conditional_predict(data.assign(x=1.0)), 0.004),
            (np.log(pm.diagnose(fit).calibration("cluster")["std_error"]), 0.06),
        ], fit

    exact, first = answers()
    by_propagation()
    approximate, second = answers()
    assert (abs(first.conf_int() - second.conf_int()).max(axis=1) < 0.1 * first.bse).all()
    for (ours, allowed), (theirs, _) in zip(approximate, exact, strict=True):
        assert_allclose(ours, theirs, atol=allowed)


def three_level_llf(link, data, params):
    """Each level's integral is a convolution on one grid of the summed effects."""
    shifts = np.arange(-9, 9, 0.1)
    eta = params[0] + params[1] * data["x"].to_numpy() + params[2] * data["w"].to_numpy()
    logs = pd.DataFrame(np.log(row_probability(link, data["y"], eta[:, None] + shifts) + 1e-30))
    logs.index = pd.MultiIndex.from_frame(data[["c", "b", "a"]])
    for levels, variance in zip([[0, 1, 2], [0, 1], [0]], params[:2:-1], strict=True):
        kernel = np.exp(-(np.subtract.outer(shifts, shifts) ** 2) / (2 * variance))
        logs = np.log(np.exp(logs.groupby(level=levels).sum()) @ (kernel / kernel.sum(0)))
    return logs[90].sum()


@pytest.mark.parametrize("link", LINKS)
def test_three_levels_on_a_grid(link):
    formula, data = random_design(15, 720, link, scale=0.9)
    fit = pm.glmm(formula, data, link=link).fit(cov_type="nonrobust")
    assert fit.llf == pytest.approx(three_level_llf(link, data, fit.params.to_numpy()), abs=0.05)
    gradient = jacobian(lambda x: three_level_llf(link, data, x), fit.params.to_numpy(), 1e-4)
    assert (abs(fit.cov_params() @ gradient) < 0.02 * fit.bse).all()


def test_counts_weights_and_rows_are_the_same_data():
    formula, data = random_design(9, 1600, "logit")
    data["x"] = data["x"] > 0
    keys = ["x", "w", "a", "b"]
    counts = data.groupby(keys)["y"].agg(["sum", "size"]).reset_index()
    fits = [
        pm.glmm(formula, data, link="logit"),
        pm.glmm(
            formula,
            data.value_counts([*keys, "y"]).reset_index(),
            link="logit",
            freq_weights="count",
        ),
        pm.glmm(formula, counts.assign(y=counts["sum"]), link="logit", trials="size"),
    ]
    first, *others = (each.fit() for each in fits)
    for other in others:
        assert_allclose(other.params, first.params, atol=3e-3 * first.bse.min())
        assert_allclose(other.bse, first.bse, rtol=5e-3)


def test_labels_origins_and_units_change_nothing():
    formula, data = random_design(4)
    moved = data.assign(a=(data["a"] * 7 % 61).astype(str), b=-data["b"], x=2000 + 30 * data["x"])
    first, second = (pm.glmm(formula, each).fit() for each in (data, moved))
    assert first.llf == pytest.approx(second.llf, abs=1e-3)
    risks = [each.pa_predict(by="w") for each in (first, second)]
    assert_allclose(risks[0].conf_int(), risks[1].conf_int(), atol=1e-4)


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5, 6])
def test_maximal_models_converge_to_a_singular_maximum(seed):
    model = pm.glmm(MAXIMAL, experiment(seed))
    fit = model.fit()
    assert np.linalg.eigvalsh(fit.cov_re)[0] == pytest.approx(0, abs=1e-12)
    assert "singular, on the boundary" in " ".join(str(fit.summary()).split())
    again = model.fit(
        start_params=[*fit.fe_params, *(3.0 * fit.params.index.str.startswith("var"))[4:]]
    )
    assert again.llf == pytest.approx(fit.llf, abs=0.02)


def test_eight_effects_recover_their_variances():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(60), 8)
    a, b, c = (np.arange(len(g)) // 2**power % 2 * 2 - 1 for power in range(3))
    effects = rng.normal(size=(8, 60)) * 0.3
    eta = (effects[:, g] * [a * 0 + 1, a, b, c, a * b, a * c, b * c, a * b * c]).sum(0)
    data = pd.DataFrame(
        {"y": rng.binomial(40, 1 / (1 + np.exp(-eta))), "a": a, "b": b, "c": c, "g": g}
    )
    fit = pm.glmm("y ~ a + (a * b * c | g)", data, link="logit", trials=np.full(480, 40)).fit()
    assert_allclose(np.sort(np.diag(fit.cov_re)), np.sort(effects.var(1)), atol=0.03)


def test_a_variance_of_zero_leaves_the_smaller_model():
    data = panel(0, 40, 10)
    twice = pd.concat([data.assign(copy=0), data.assign(copy=1)])
    fit, smaller = (pm.glmm(f"y ~ x + (1 | g){x}", twice).fit() for x in (" + (1 | copy)", ""))
    assert fit.params["var(copy)"] == 0 and "var(copy)" not in fit.bse.dropna()
    assert (abs(fit.params.to_numpy()[:3] - smaller.params) < 0.01 * smaller.bse).all()
    assert fit.lr_test(smaller).statistic == 0


def test_a_profile_interval_ends_where_the_likelihood_says():
    formula, data = random_design(15, 720, scale=0.9)
    fit = pm.glmm(formula, data).fit()
    for end in fit.conf_int().iloc[-1]:
        lowest = optimize.minimize(
            lambda x, end=end: -three_level_llf("probit", data, [*x, end]),
            fit.params.to_numpy()[:-1],
            tol=0.05,
        )
        assert 2 * (fit.llf + lowest.fun) == pytest.approx(3.84, abs=0.15)


def communities(share_moving):
    """Pupils a and teachers b, in schools of 15 and 3."""
    rng = np.random.default_rng(0)
    a, x = rng.integers(900, size=6000), rng.normal(size=6000)
    within = a // 15 * 3 + rng.integers(3, size=6000)
    b = np.where(rng.random(6000) < share_moving, rng.integers(180, size=6000), within)
    eta = 0.4 * x + 0.7 * rng.normal(size=900)[a] + 0.7 * rng.normal(size=180)[b]
    return pm.glmm(
        "y ~ x + (1 | a) + (1 | b)", {"y": eta > rng.normal(size=6000), "x": x, "a": a, "b": b}
    )


@pytest.mark.parametrize(("share_moving", "needs_exact"), [(1, False), (0.02, True)])
def test_the_iterative_solver_gives_way_where_it_would_be_wrong(
    share_moving, needs_exact, monkeypatch
):
    exact = communities(share_moving).fit()
    monkeypatch.setattr(solvers, "_QUICK", -np.inf)
    monkeypatch.setattr(engine, "_ROUGH_CYCLES", 0.15)  # so few clusters have cycles by chance
    fit = communities(share_moving).fit()
    assert exact.solution.state.exact and fit.solution.state.exact == needs_exact
    assert (abs(fit.params - exact.params) < 0.05 * exact.bse).all()
    assert_allclose(fit.bse, exact.bse, rtol=0.01)
    assert fit.llf == pytest.approx(exact.llf, abs=0.5)


def test_communities_beyond_the_exact_solver_are_refused(monkeypatch):
    monkeypatch.setattr(solvers, "_QUICK", -np.inf)
    monkeypatch.setattr(solvers, "MAX_WIDTH", 100)
    with pytest.raises(pm.ConvergenceError, match="tight communities"):
        communities(0.02).fit()


def test_a_fit_that_could_be_far_off_is_refused():
    with pytest.raises(pm.ConvergenceError, match=r"off by 0\.\d\d standard errors"):
        pm.glmm(*random_design(110, 20_000, scale=3)).fit()


def test_too_many_rows_are_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(engine, "MAX_ENTRIES", 4000)
    with pytest.raises(pm.ProbitmargError, match="limit is 1,000 rows"):
        pm.glmm(*random_design(0)).fit()
