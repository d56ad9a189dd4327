"""Values reach the model unchanged, from any library and in any dtype."""

import enum
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import assert_same, panel

DATA = panel(1)[["y", "x", "g", "w", "kind"]]
LONG = [None, *(DATA["g"][1:] + 10**17).tolist()]


def fitted(formula, data, groups="g"):
    return pm.glmm(formula, data, groups).fit()


@pytest.mark.parametrize(
    ("data", "groups"),
    [
        (pl.from_pandas(DATA).with_columns(g=pl.Series(LONG)), "g"),
        (pl.from_pandas(DATA).with_columns(g=pl.Series(LONG, dtype=pl.UInt64)), "g"),
        (pa.table({**DATA.to_dict("list"), "g": LONG}), "g"),
        ({**DATA.to_dict("list"), "g": LONG}, "g"),
        (DATA.assign(g=pd.array(LONG, "Int64")), "g"),
        (DATA.assign(g=pd.array(LONG, "int64[pyarrow]")), "g"),
        (DATA, LONG),
        (DATA, pl.Series(LONG)),
    ],
)
def test_long_identifiers_with_a_gap(data, groups):
    fit = fitted("y ~ x", data, groups)
    assert_allclose(fit.params, fitted("y ~ x", DATA[1:]).params)
    assert fit.random_effects_frame().index[-1] == LONG[-1]


def test_long_integers_stay_exact_in_terms():
    data = DATA.assign(k=pd.array([None, *(DATA["w"][1:] + 10**17)], "Int64"))
    for ours, plain in (("C(k)", "C(w)"), ("I(k % 10)", "w")):
        expected = fitted(f"y ~ {plain}", DATA[1:]).pa_predict().estimate
        assert_allclose(fitted(f"y ~ {ours}", data).pa_predict(data).estimate[1:], expected)


def test_identifiers_that_floats_have_rounded_are_refused():
    with pytest.raises(pm.ProbitmargError, match="long identifiers as floats"):
        fitted("y ~ x", DATA.assign(g=pd.Series(LONG, dtype=float)))


def test_codes_are_never_merged_by_case():
    ids = pd.Series([f"{'site' if g % 2 else 'SITE'}{g // 2}" for g in DATA["g"]])
    with pytest.raises(pm.ProbitmargError, match="letter case"):
        fitted("y ~ x", DATA.assign(g=ids))
    declared = DATA.assign(g=ids.astype("category"))
    for data in (declared, pl.from_pandas(declared), pa.Table.from_pandas(declared)):
        fit = fitted("y ~ x", data)
        assert (fit.n_groups, len(fit.pa_predict(by="g"))) == (60, 60)
    with pytest.raises(pm.ProbitmargError, match="has not seen: 'SITE0'"):
        fitted("y ~ x", declared[DATA["g"] % 2 == 1]).conditional_predict(declared[:1])


ORDER = ["gamma", "alpha", "beta"]
DECLARED = DATA.assign(kind=pd.Categorical(DATA["kind"], ORDER))
ORDERED = pa.Table.from_pandas(DECLARED.assign(kind=DECLARED["kind"].cat.as_ordered()))


@pytest.mark.parametrize(
    "data",
    [
        pl.from_pandas(DATA).cast({"kind": pl.Enum(ORDER)}),
        pa.Table.from_pandas(DECLARED),
        ORDERED.replace_schema_metadata(),
        ORDERED.to_pandas(types_mapper=pd.ArrowDtype),
    ],
)
def test_a_declared_order_is_kept(data):
    assert_allclose(fitted("y ~ kind", data).params, fitted("y ~ kind", DECLARED).params)


def test_an_order_of_first_appearance_is_not():
    rows = DATA.sort_values("kind", ascending=False).to_dict("list")
    table = pa.table(rows | {"kind": pa.array(rows["kind"]).dictionary_encode()})
    assert_allclose(fitted("y ~ kind", table).params, fitted("y ~ kind", DATA).params)


def is_beta(values):
    return values.isin(["beta"])


WANTED = ["beta"]


@pytest.mark.parametrize("share", [0.2, 0.8])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ I(kind == 'beta')",
        "y ~ kind.isin(WANTED)",
        "y ~ is_beta(kind)",
        "y ~ kind.str.startswith('be')",
        "y ~ I(kind.str.upper() != 'BETA')",
        "y ~ kind.map({'alpha': 1, 'beta': 3, 'gamma': 4})",
        "y ~ C(kind, Treatment('beta'))",
        "y ~ C(kind, levels=['gamma', 'beta', 'alpha'])",
        "I(kind == 'beta') ~ x",
    ],
)
def test_an_expression_on_untidy_text(formula, share):
    shouted = np.random.default_rng(0).random(360) < share
    kind = DATA["kind"].mask(shouted, DATA["kind"].str.upper() + " ").mask(DATA.index < 3, " ")
    fit, clean = fitted(formula, DATA.assign(kind=kind)), fitted(formula, DATA[3:])
    assert_allclose(fit.params, clean.params, atol=1e-9)
    assert_allclose(fit.pa_predict(DATA[3:]).estimate, clean.pa_predict().estimate)


def test_a_wrapped_expression_that_untidy_text_has_misled_is_refused():
    untidy = DATA.assign(kind=DATA["kind"].mask(DATA["w"] == 1, DATA["kind"].str.upper()))
    pm.wrap(smf.probit("y ~ I(kind.str.lower() == 'beta')", untidy).fit(disp=0))
    with pytest.raises(pm.ProbitmargError, match="differ only in case"):
        pm.wrap(smf.probit("y ~ I(kind == 'beta')", untidy).fit(disp=0))


DAYS = pd.date_range("2020-01-01", periods=3)
LEVELS = {
    "dates": DAYS,
    "seconds": DAYS.as_unit("s"),
    "zones": DAYS.tz_localize("Europe/Paris"),
    "date objects": pd.Index(DAYS.date),
    "durations": DAYS - DAYS[0],
    "periods": DAYS.to_period("D"),
    "intervals": pd.interval_range(0, 3),
    "tenths": pd.Index(np.float32([0.1, 0.2, 0.3])),
    "decimals": pd.Index([Decimal("0.1"), Decimal("0.2"), Decimal("0.3")]),
    "bytes": pd.Index([b"a", b"b", b"c"]),
    "pairs": pd.Index([(1, "a"), (1, "b"), (2, "a")], tupleize_cols=False),
    "members": pd.Index(list(enum.Enum("dose", "low mid high"))),
}


@pytest.mark.parametrize("kind", LEVELS)
def test_anything_that_is_fitted_as_levels_can_be_asked_about(kind):
    data = DATA.assign(k=LEVELS[kind].take(DATA["w"] - 1))
    fit, plain = fitted("y ~ C(k)", data), fitted("y ~ C(w)", DATA)
    assert_same(fit.average_marginal_effects(), plain.average_marginal_effects())
    risks = plain.pa_predict(by="w")
    for each in (fit.pa_predict(by="k"), fit.pa_predict(at={"k": list(LEVELS[kind])})):
        assert_same(each, risks)
        assert len(each.pairwise().to_text()) and len(pm.table({"a": each}).to_frame()) == 9
    assert_same(fit.pa_predict(data[:9]), plain.pa_predict(DATA[:9]))
    assert len(pm.diagnose(fit).calibration("k")) == 3


def test_a_date_may_be_asked_for_as_text():
    fit = fitted("y ~ C(k)", DATA.assign(k=DAYS.take(DATA["w"] - 1)))
    assert_same(fit.pa_predict(at={"k": ["2020-01-02"]}), fit.pa_predict(at={"k": DAYS[1]}))


def test_unused_columns_are_never_read():
    class Unreadable:
        __hash__ = None

    odd = {"records": pl.struct("x", "w"), "lists": pl.concat_list("x", "x")}
    for data in (pl.from_pandas(DATA).with_columns(**odd), DATA.assign(odd=Unreadable())):
        assert_allclose(fitted("y ~ x", data).params, fitted("y ~ x", DATA).params)


@pytest.mark.parametrize(("low", "high"), [(-0.5, 0.5), (1, 2), (2019, 2023), (-1, 1)])
def test_any_two_values_get_the_discrete_change(low, high):
    data = DATA.assign(k=DATA["g"] % 2)
    fit, plain = (
        fitted("y ~ k * x", data.assign(k=low + (high - low) * data["k"])),
        fitted("y ~ k * x", data),
    )
    assert_same(fit.average_marginal_effects(), plain.average_marginal_effects(), 1e-5)
    slopes = [each.average_marginal_effects("k", discrete=False).estimate for each in (fit, plain)]
    assert_allclose(slopes[0] * (high - low), slopes[1], rtol=1e-5)


def test_levels_beyond_the_range_of_integers_stay_apart():
    data = panel()
    huge = pm.glm("y ~ C(level)", data.assign(level=-1e19 * (2 - data["arm"]))).fit()
    assert_allclose(huge.params, pm.glm("y ~ arm", data).fit().params)


def test_codes_of_which_only_some_are_numbers_make_a_factor():
    data = panel(0, 200).assign(code=lambda d: (d.index % 32).map(lambda i: "K" * (i % 2) + str(i)))
    assert len(pm.glm("y ~ code", data).fit().params) == 32
