"""A formula means what its writer would expect, or is refused with the spelling that works."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import assert_same, panel

DATA = panel(1).assign(late=lambda d: (d["days"] > 4) * 1)
COUNTS = DATA.groupby(["g", "arm", "late"], as_index=False).agg(s=("y", "sum"), n=("y", "size"))


def params(formula, data=DATA, **options):
    return pm.glmm(formula, data, "g", **options).fit().params.to_numpy()


@pytest.mark.parametrize(
    ("left", "options"),
    [
        ("s / n", {}),
        ("s/n", {"trials": "n"}),
        ("(s) / (n - s + s)", {}),
        ("I(s / n)", {"trials": "n"}),
        ("s + (n - s)", {}),
        ("s + I(n - s)", {}),
        ("cbind(s, n - s)", {}),
        ("cbind(n - (n - s), `n` - s)", {}),
    ],
)
def test_every_spelling_of_counts(left, options):
    expected = params("s ~ arm + late", COUNTS, trials="n")
    assert_allclose(params(f"{left} ~ arm + late", COUNTS, **options), expected)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1 - y ~ x", "I(y == 0) ~ x"),
        ("y * late ~ x", "I((y == 1) & (late == 1)) ~ x"),
        ("y ~ I(arm & late)", "y ~ arm:late"),
        ("y ~ I((days > 3) + (days > 6))", "y ~ I(1.0 * (days > 3) + 1.0 * (days > 6))"),
        ("y ~ I(w ** -1)", "y ~ I(1 / w)"),
        ("y ~ I((days * 10**7) ** 3 / 1e21)", "y ~ I(days**3)"),
        ("y ~ I(np.square(days * 10**10) / 1e20)", "y ~ I(days**2)"),
        ("y ~ I(days.astype(str).str.len())", "y ~ I(1 + (days == 10))"),
        ("y ~ (x + dose) ** 2", "y ~ x * dose"),
        ("y ~ x +\n dose", "y ~ x + dose"),
    ],
)
def test_arithmetic_is_that_of_numbers(typed, meant):
    assert_allclose(params(typed), params(meant), rtol=1e-6)


def test_logic_on_indicators_survives_an_empty_row_and_has_effects():
    fit = pm.glmm("y ~ I(arm & late)", DATA.reindex(range(-1, 360)), "g").fit()
    product = pm.glmm("y ~ arm:late", DATA, "g").fit()
    assert_same(fit.average_marginal_effects(), product.average_marginal_effects())


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ kind * np.log(income)**3", r"I\(np.log\(income\)\*\*3\)"),
        ("y ~ x + x*x", r"I\(x\*\*2\)"),
        ("y ~ x:arm:x", r"I\(x\*\*2\)"),
        ("y ~ x + (x + x**2 | site)", r"I\(x\*\*2\)"),
        ("y ~ days^2", r"I\(x\*\*2\)"),
        ("y ~ I(days^2)", r"I\(x\*\*2\)"),
        ("y ~ (x + arm)^2", r"\(a \+ b \+ c\)\*\*2"),
        ("y ~ arm##late", r"a\*b"),
        ("y ~ .", "List them"),
        ("y ~ I(arm == 1 & late)", "in brackets"),
        ("y ~ I(arm | late > 0)", "in brackets"),
        ("y ~ factor(days)", r"C\(days\)"),
        ("y ~ as.factor(days)", r"C\(days\)"),
        ("y ~ x + us(x | site)", r"\|\|"),
        ("y | trials(w) ~ x", "events / trials"),
        ("y + w + days ~ x", "events / trials"),
        ("cbind(y) ~ x", "events / trials"),
        ("y ~ x ~ arm", "more than one ~"),
    ],
)
def test_what_would_be_misread_is_refused(formula, remedy):
    with pytest.raises(pm.ProbitmargError, match=remedy):
        pm.glmm(formula, DATA, "g")


def test_trials_given_twice_must_agree():
    with pytest.raises(pm.ProbitmargError, match="differ from trials="):
        pm.glmm("s / 6 ~ arm", COUNTS, "g", trials="n")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("formula", "data"),
    [
        ("s / n ~ arm", COUNTS.query("s > 0")),
        ("s + (n - s) ~ arm", COUNTS),
        ("y ~ x + x**2", DATA),
        ("y ~ I(days^2)", DATA),
    ],
)
def test_a_statsmodels_fit_of_a_misread_formula_is_refused(formula, data):
    result = smf.glm(formula, data, family=sm.families.Binomial()).fit()
    with pytest.raises(pm.ProbitmargError, match="Write"):
        pm.wrap(result)


def test_dotted_names_are_columns():
    dotted = DATA.rename(columns={"g": "child.id", "dose": "x.size"})
    fit = pm.glmm("y ~ x + x.size + (1 | child.id)", dotted).fit()
    assert_allclose(fit.params, params("y ~ x + dose"))
    assert list(fit.average_marginal_effects().labels["term"]) == ["x", "x.size"]


def test_the_users_names_come_first():
    def center(values):
        return values - 100

    def C(values):
        return values * 2

    bs = 32  # noqa: F841
    ours = pm.glmm("y ~ center(x) + C(days) + bs(dose, df=3)", DATA, "g").fit()
    expected = params("y ~ I(x - 100) + I(days * 2) + bs(dose, df=3)")
    assert_allclose(ours.params, expected)


@pytest.mark.parametrize("name", ["Intercept", "tau2"])
def test_parameter_names_are_unique(name):
    with pytest.raises(pm.ProbitmargError, match=f"'{name}'.*Rename"):
        pm.glmm(f"y ~ {name}", DATA.rename(columns={"x": name}), "g")


@pytest.mark.parametrize(
    "ask",
    [
        lambda fit: fit.pa_predict(at={"x": range(10**12)}),
        lambda fit: fit.pa_predict(at={"x": range(90_000), "dose": range(90_000)}),
        lambda fit: fit.average_marginal_effects({"x": range(10**12)}),
        lambda fit: fit.average_marginal_effects(at={"x": range(300), "dose": range(300)}),
        lambda fit: pm.glmm("y ~ bs(x, 3000000)", DATA, "g"),
        lambda fit: pm.glmm("y ~ cr(x, df=10 * 300000)", DATA, "g"),
        lambda fit: pm.glmm("y ~ bs(x, knots=np.linspace(-1, 1, 900000))", DATA, "g"),
        lambda fit: pm.glmm("y ~ " + "*".join(f"I(x > {k})" for k in range(40)), DATA, "g"),
        lambda fit: pm.glmm(
            "y ~ C(k)", panel(0, 500).assign(k=np.arange(3000) % 1500), "g", cluster_means="k"
        ),
    ],
)
def test_sizes_are_counted_before_anything_is_built(ask):
    with pytest.raises(pm.ProbitmargError, match="limit"):
        ask(pm.glmm("y ~ x + dose", DATA, "g").fit())


def test_cluster_means_are_those_of_the_models_columns():
    columns = {"log": np.log(DATA["income"]), "beta": DATA["kind"] == "beta"}
    columns |= {"gamma": DATA["kind"] == "gamma", "square": columns["log"] ** 2}
    means = pd.DataFrame(columns).groupby(DATA["g"]).transform("mean")
    formula = "y ~ np.log(income) * arm + I(np.log(income)**2) + kind + x"
    fit = pm.glmm(formula, DATA, "g", cluster_means=["income", "kind"]).fit()
    by_hand = pm.glmm(f"{formula} + log * arm + square + beta + gamma", DATA.join(means), "g").fit()
    assert fit.llf == pytest.approx(by_hand.llf, abs=1e-6)
    names = ["income", "arm", "kind", "x"]
    assert_same(fit.average_marginal_effects(), by_hand.average_marginal_effects(names), 1e-4)
    assert_same(fit.pa_predict(DATA.assign(g=DATA["g"] + 1000)), fit.pa_predict())
    assert {"mean(np.log(income)):arm", "mean(kind[beta])"} <= set(fit.params.index)


def test_a_power_with_too_many_terms_is_refused_before_it_is_expanded(monkeypatch):
    data = panel().assign(**{f"v{i}": 1.0 for i in range(14)})
    monkeypatch.delattr("patsy.ModelDesc.from_formula")
    with pytest.raises(pm.ProbitmargError, match="2,000"):
        pm.glm(f"y ~ ({' + '.join(data.filter(regex='^v'))})**6", data)


def test_cluster_means_count_towards_the_limit_on_columns(monkeypatch):
    monkeypatch.setattr("probitmarg.data.rows.MAX_COLUMNS", 4)
    assert pm.glmm("y ~ x + dose", panel(), "g", cluster_means=["x"])
    with pytest.raises(pm.ProbitmargError, match="5 columns"):
        pm.glmm("y ~ x + dose", panel(), "g", cluster_means=["x", "dose"])
