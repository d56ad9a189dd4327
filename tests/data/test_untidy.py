"""Data as people have it gives the clean answer, or an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import assert_same, panel

CLEAN = panel(3).assign(days=lambda d: d["days"] * 12)
FORMULA = "y ~ center(x) + I(days**2) + kind + flag + C(w)"
EVERY_FIFTH = CLEAN.index % 5 == 0


def answers(data, **options):
    return (
        pm.glmm(FORMULA, data, "g", offset="dose", **options)
        .fit()
        .average_marginal_effects(by="arm")
    )


def with_gaps(data):
    """One more row for each column used, which is missing in it; and blank rows."""
    used = ["y", "x", "days", "kind", "flag", "w", "g", "dose"]
    extra = [data[:1].assign(x=50.0).drop(columns=name) for name in used]
    return pd.concat([data[:9], *extra, data[9:]], ignore_index=True).reindex(
        range(-2, len(data) + 10)
    )


def respelled(series):
    return series.mask(EVERY_FIFTH, " " + series.str.upper() + "\N{NO-BREAK SPACE}")


VARIANTS = {
    "nullable": lambda d: with_gaps(d).convert_dtypes(),
    "arrow": lambda d: with_gaps(d).convert_dtypes(dtype_backend="pyarrow"),
    "gaps": with_gaps,
    "spaced headers": lambda d: d.rename(columns=" {} ".format),
    "objects": lambda d: with_gaps(d).astype(object),
    "polars": lambda d: pl.from_pandas(with_gaps(d).convert_dtypes()),
    "polars categorical": lambda d: pl.from_pandas(d[::-1]).cast({"kind": pl.Categorical}),
    "arrow table": pa.Table.from_pandas,
    "dict": lambda d: d.to_dict("list"),
    "unused levels": lambda d: d.assign(
        kind=pd.Categorical(d["kind"], ["none", "alpha", "beta", "x", "gamma"]),
        g=pd.Categorical(d["g"], range(-5, 99)),
    ),
    "small integers": lambda d: d.astype({"days": "int8", "y": "uint8", "w": "int8"}),
    "text ids": lambda d: d.assign(
        g=respelled("ward " + d["g"].map(lambda g: chr(97 + g // 8) + chr(97 + g % 8)))
    ),
    "huge ids": lambda d: d.assign(g=d["g"] + 2**60),
    "mixed ids": lambda d: d.assign(g=d["g"].astype(object).mask(EVERY_FIFTH, d["g"].astype(str))),
    "id in the index": lambda d: d.set_index(["g", "days"]),
    "repeated index": lambda d: d.set_axis(d["arm"].to_numpy()),
    "spelled outcome": lambda d: d.assign(
        y=np.where(d["y"], np.where(EVERY_FIFTH, "Yes", "yes "), np.where(EVERY_FIFTH, "NO", "n"))
    ),
    "boolean outcome": lambda d: d.astype({"y": bool}),
    "spelled levels": lambda d: d.assign(kind=respelled(d["kind"])),
    "spelled categories": lambda d: d.assign(kind=respelled(d["kind"]).astype("category")),
    "blank text": lambda d: with_gaps(d).fillna({"kind": " "}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_answer_as_from_a_clean_frame(variant):
    ours, clean = answers(VARIANTS[variant](CLEAN)), answers(CLEAN)
    assert ours.labels.equals(clean.labels)
    assert_same(ours, clean, 1e-5)


@pytest.mark.parametrize(
    "variant", ["nullable", "arrow", "polars", "spelled levels", "unused levels", "objects"]
)
def test_new_data_may_be_just_as_untidy(variant):
    fit = pm.glmm(FORMULA, CLEAN, "g").fit()
    untidy = VARIANTS[variant](CLEAN)
    values = fit.pa_predict(untidy).estimate
    assert_allclose(values[-12:][~np.isnan(values[-12:])][-5:], fit.pa_predict().estimate[-5:])


def test_composed_and_decomposed_accents_are_one_level():
    accented = np.where(EVERY_FIFTH, "be\u0301ta", "b\u00e9ta")
    assert_same(
        answers(CLEAN.assign(kind=CLEAN["kind"].mask(CLEAN["kind"] == "beta", accented))),
        answers(CLEAN),
    )


def test_letter_case_does_not_choose_the_reference_level():
    mostly_capital = CLEAN["kind"].mask((CLEAN["kind"] == "gamma") & ~EVERY_FIFTH, "Gamma")
    flag = CLEAN["flag"].map({True: "TRUE", False: "false"})
    assert_same(answers(CLEAN.assign(kind=mostly_capital, flag=flag)), answers(CLEAN))


def test_the_event_can_be_named():
    coded = CLEAN.assign(y=np.where(CLEAN["y"], "Dead", "Alive"))
    assert_same(answers(coded, event="dead"), answers(CLEAN))
    assert_same(answers(CLEAN.assign(y=CLEAN["y"] + 1), event=2), answers(CLEAN))
    assert_same(answers(CLEAN.assign(y=1 - CLEAN["y"]), event=False), answers(CLEAN))
    assert "y = Dead" in str(answers(coded, event="dead"))


def test_a_series_is_matched_by_its_index():
    fits = [pm.glmm("y ~ x", CLEAN, d["g"], offset=d["dose"]).fit() for d in (CLEAN, CLEAN[::-1])]
    assert fits[0].params.equals(fits[1].params)


def test_an_outcome_expression_keeps_its_gaps():
    data = CLEAN.assign(score=CLEAN["y"].mask(EVERY_FIFTH))
    assert pm.glmm("I(score > 0) ~ x", data, "g").fit().nobs == (~EVERY_FIFTH).sum()


def test_the_frame_is_neither_changed_nor_followed():
    data = CLEAN.copy()
    fit = pm.glmm(FORMULA, data, "g", offset="dose").fit()
    assert data.equals(CLEAN)
    data.loc[:99, ["x", "days", "dose", "arm", "y"]] = 1
    assert_same(fit.average_marginal_effects(by="arm"), answers(CLEAN), 1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": 1}, "'y' is constant"),
        ({"y": CLEAN["y"] + 1}, "'y' has the values 1, 2.*event="),
        ({"y": CLEAN["w"]}, "'y' must have two values.*trials="),
        ({"y": CLEAN["arm"]}, "constant within every cluster of 'g'"),
        ({"g": 1}, "'g' has a single cluster"),
        ({"g": CLEAN.index}, "cluster of 'g' has one trial"),
        ({"x": CLEAN["x"].mask(EVERY_FIFTH, np.inf)}, "'x' has infinite values"),
        ({"x": np.nan}, "missing value in one of 'x'"),
        ({"x": CLEAN["x"].astype(str).str.replace(".", ",")}, "'x' holds numbers stored as text"),
        (
            {"x": CLEAN["x"].astype(object).mask(EVERY_FIFTH, "n/a")},
            "'x' holds numbers stored as text",
        ),
        (
            {"x": CLEAN["arm"].astype(str).mask(EVERY_FIFTH, ".")},
            "'x' holds numbers stored as text",
        ),
        ({"x": pd.date_range("2020", periods=len(CLEAN))}, "'x' holds dates"),
        ({"x": [f"({-x:.2f})" if x < 0 else f"{x:.2f}" for x in CLEAN["x"]]}, "stored as text"),
        ({"x": 3.0}, "'x' is a combination of 'Intercept'"),
        ({"x": CLEAN["income"] * 2 + 1}, "'income' is a combination of 'Intercept', 'x'"),
        ({"kind": "alpha"}, "'kind' has only one level"),
        ({"kind": np.where(CLEAN["flag"], "a", "A")}, "'kind' has the values 'a', 'A'|'A', 'a'"),
        ({"y": (CLEAN["x"] > 0.2) * 1}, "separation: 'x' predicts"),
        ({"y": (CLEAN["x"] > CLEAN["income"]) * 1}, "separation: 'x', 'income' predicts"),
        ({"y": CLEAN["y"] * (CLEAN["kind"] != "gamma")}, r"separation: 'kind\[T.gamma\]' predicts"),
        (
            {"y": CLEAN["y"] * (CLEAN["kind"] != "alpha")},
            r"separation: 'kind\[T.beta\]', 'kind\[T.gamma\]'",
        ),
    ],
)
def test_data_without_a_right_answer(changes, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.glmm("y ~ x + income + kind", CLEAN.assign(**changes), "g").fit()


@pytest.mark.parametrize("link", ["probit", "logit", "cloglog"])
def test_separation_within_clusters_does_not_converge(link):
    threshold = np.random.default_rng(0).normal(size=60)[CLEAN["g"]]
    with pytest.raises(pm.ConvergenceError):
        pm.glmm("y ~ x", CLEAN.assign(y=CLEAN["x"] > threshold), "g", link=link).fit()


def test_a_huge_spline_is_refused_before_it_is_built():
    with pytest.raises(pm.ProbitmargError, match=r"too large.*'bs\(x, df=2001\)'"):
        pm.glmm("y ~ bs(x, df=2001)", CLEAN, "g")


def test_one_rare_level_in_large_data():
    data = panel(0, 5000).assign(rare=0)
    events, others = (data.index[data["y"] == value] for value in (1, 0))
    data.loc[events[[7, 900]], "rare"] = 1
    with pytest.raises(pm.SeparationError, match="separation: 'rare' predicts"):
        pm.glmm("y ~ x + rare", data, "g")
    data.loc[others[50], "rare"] = 1
    assert abs(pm.glmm("y ~ x + rare", data, "g").fit().params["rare"]) < 3


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ incme", {}, "no column 'incme'. Did you mean 'income'"),
        ("y ~ np.log(incme)", {}, "no column 'incme'"),
        ("Y ~ x", {}, "Did you mean 'y'"),
        ("y ~ log(income)", {}, r"log\(\), which is not defined here. Write np.log"),
        ("y ~ I(x^2)", {}, r"Write a power as I\(x\*\*2\)"),
        ("y ~ poly(x, 2)", {}, "or a spline"),
        ("y ~ np.log(days)", {}, r"'np.log\(days\)' is infinite or undefined where days is 0"),
        ("y ~ x +* dose", {}, "cannot be read"),
        ("~ x", {}, "needs an outcome"),
        ("y ~ x", {"groups": None}, "no clusters"),
        ("y ~ x", {"groups": [1, 2]}, "one value for each of the 360 rows"),
        ("y ~ x", {"link": "log"}, "Choose from 'probit'"),
        ("y ~ x", {"freq_weights": "income"}, "whole numbers"),
        ("days ~ x", {"trials": "w"}, "'days' exceeds the trials"),
        ("y ~ x", {"event": "yes please"}, "is not a value of 'y'"),
        (
            "y ~ x",
            {"offset": CLEAN["x"].mask(EVERY_FIFTH), "missing": "raise"},
            "72 rows have missing",
        ),
        ("y ~ x + (C(x):C(income) | site)", {"groups": None}, "too large"),
        ("y ~ C(x):C(income)", {}, r"too large.*'C\(x\):C\(income\)'"),
    ],
)
def test_models_without_a_right_answer(formula, options, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.glmm(formula, CLEAN, **{"groups": "g"} | options).fit()
