"""Whatever the dtypes, formula and arguments, a call gives an answer or a ProbitmargError."""

import contextlib
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import probitmarg as pm
from tests.support import panel

pytestmark = pytest.mark.filterwarnings("ignore::probitmarg.ProbitmargWarning")
DATA = panel(1, 24, 6)[["y", "x", "g", "w", "kind", "arm", "site"]]
FIT = pm.glmm("y ~ x + kind + arm", DATA, "g").fit()


def codes(column):
    return pd.factorize(column, sort=True)[0]


RECODINGS = [
    lambda c: c,
    lambda c: c.astype(str),
    lambda c: c.astype(object),
    lambda c: c.astype("category"),
    lambda c: c.astype(pd.CategoricalDtype(ordered=True)),
    lambda c: c.convert_dtypes().mask(c.index % 7 == 0),
    lambda c: c.convert_dtypes(dtype_backend="pyarrow").mask(c.index % 7 == 0),
    lambda c: c.astype(object).mask(c.index % 5 == 0, "?"),
    lambda c: codes(c).astype("uint8"),
    lambda c: codes(c).astype("float16"),
    lambda c: codes(c) > 0,
    lambda c: codes(c) + 0j,
    lambda c: codes(c).astype("uint64") + 2**63,
    lambda c: pd.arrays.SparseArray(codes(c)),
    lambda c: pd.to_datetime(codes(c), unit="D"),
    lambda c: pd.to_timedelta(codes(c), unit="h"),
    lambda c: [Decimal(int(k)) / 4 for k in codes(c)],
    lambda c: [(k, "a") for k in codes(c)],
    lambda c: [[k] for k in codes(c)],
    lambda c: [str(k).encode() for k in codes(c)],
    lambda c: pd.cut(codes(c), 3),
    lambda c: None,
    lambda c: np.inf,
]
LEFT = ["y", "y", "y", "I(y == 1)", "y / w", "y + w", "cbind(y, w)", "C(y)", "1", "", "y[0]", "x"]
TERMS = ["x", "kind", "w", "C(w)", "x:kind", "I(x**2)", "np.log(w)", "bs(x, 4)", "center(w)", "0"]
TERMS += ["C(kind, Sum)", "C(kind, 3)", "I(w & arm)", "I(kind == 'beta')", "I(x > 0)", "I(3)", "("]
TERMS += ["C(kind, levels=2)", "I([x, w])", "I(None)", "C()", "Q(3)", "x[0]", "Q('no')", "(1 | g)"]
TERMS += [
    "(0 | g)",
    "(| g)",
    "(1 | )",
    "(1 | site:arm)",
    "x**",
    "x**w",
    "`",
    "I('a')",
    "np",
    "C(w, Treatment(9))",
]
VALUES = [
    None,
    0,
    1,
    -1,
    2.5,
    np.nan,
    True,
    "x",
    "kind",
    "g",
    "nothing",
    "",
    [],
    ["x"],
    ["kind", "arm"],
]
VALUES += [[1, 2], [[1], [1, 2]], [None], {}, {"x": 1}, {"x": []}, {"x": [0, "a"]}, {"kind": None}]
VALUES += [
    {1: 2},
    {"x": {"a": 1}},
    {"x": [[0, 1]]},
    {"x"},
    ("x", 2),
    object(),
    len,
    1j,
    b"x",
    np.ones((2, 2)),
]
VALUES += [
    DATA["w"],
    DATA["kind"],
    DATA,
    DATA[:0],
    DATA[:1],
    DATA[["w"]],
    np.ones(144),
    np.zeros(144),
]


def use(fit):
    for ask in (
        fit.summary,
        fit.marginal_coefs,
        fit.average_marginal_effects,
        lambda: fit.pa_predict(by="kind"),
        lambda: fit.pa_predict(at="means"),
        lambda: fit.conditional_predict(fit.record.sample.frame.source),
        lambda: pm.diagnose(fit),
    ):
        with contextlib.suppress(pm.ProbitmargError):
            assert str(ask())


@settings(max_examples=150)
@given(
    left=st.sampled_from(LEFT),
    terms=st.lists(st.sampled_from(TERMS), min_size=1, max_size=2),
    name=st.sampled_from(list(DATA)),
    recoding=st.sampled_from(RECODINGS),
)
def test_formulas_and_dtypes(left, terms, name, recoding):
    data = DATA.assign(**{name: recoding(DATA[name])})
    with contextlib.suppress(pm.ProbitmargError):
        use(pm.glmm(f"{left} ~ {' + '.join(terms)}", data, "g").fit())


@pytest.mark.parametrize("name", ["y", "x", "kind", "g", "w"])
def test_every_dtype_in_every_role(name):
    for recoding in RECODINGS:
        data = DATA.assign(**{name: recoding(DATA[name])})
        with contextlib.suppress(pm.ProbitmargError):
            use(pm.glmm("y ~ np.abs(x) + kind", data, "g", freq_weights="w").fit())
        with contextlib.suppress(pm.ProbitmargError):
            assert len(FIT.pa_predict(data, by=name))


@pytest.mark.parametrize(
    "dtype", [pl.Decimal(9, 2), pl.Int128, pl.Float32, pl.Date, pl.Time, pl.Null]
)
def test_polars_dtypes(dtype):
    data = pl.from_pandas(DATA).with_columns(
        pl.col("w").cast(dtype, strict=False) if dtype != pl.Null else pl.lit(None).alias("w")
    )
    for formula in ("y ~ w + (1 | g)", "y ~ C(w) + (1 | g)", "y ~ x + (1 | w)"):
        with contextlib.suppress(pm.ProbitmargError):
            use(pm.glmm(formula, data).fit())


EFFECTS = FIT.average_marginal_effects()
CALLS = {
    "glmm": (
        lambda **x: pm.glmm(**{"formula": "y ~ x", "data": DATA, "groups": "g"} | x),
        "formula data groups link event trials freq_weights offset cluster_means cluster missing",
    ),
    "GLMM": (
        lambda **x: pm.GLMM(**{"endog": DATA["y"], "exog": DATA[["x"]], "groups": DATA["g"]} | x),
        "endog exog groups",
    ),
    "fit": (FIT.model.fit, "cov_type use_t n_points start_params"),
    "predict": (
        lambda **x: FIT.pa_predict(**{"average": True} | x),
        "data at by average weights offset covariates balance",
    ),
    "effects": (FIT.average_marginal_effects, "variables data at by scale discrete weights"),
    "conditional": (FIT.conditional_predict, "data random_effects offset"),
    "simulate": (FIT.simulate, "n data seed"),
    "glm": (
        lambda **x: pm.glm(**{"formula": "y ~ x", "data": DATA} | x).fit(),
        "cluster cluster_means",
    ),
    "lr_test": (FIT.lr_test, "other"),
    "summary": (FIT.summary, "alpha"),
    "clusters": (lambda **x: FIT.plot_clusters(**{"variable": "kind"} | x), "variable at"),
    "contrast": (EFFECTS.contrast, "matrix"),
    "pairwise": (EFFECTS.pairwise, "within"),
    "frame": (EFFECTS.summary_frame, "alpha"),
    "table": (lambda **x: pm.table(**{"estimates": {"a": EFFECTS}} | x), "estimates stars"),
    "bootstrap": (
        lambda **x: pm.bootstrap(**{"fit": FIT, "n_boot": 2} | x),
        "fit n_boot kind seed",
    ),
    "gee": (
        lambda **x: pm.compare_gee(**{"fit": FIT, "cov_struct": "ar1"} | x),
        "fit cov_struct time",
    ),
    "links": (lambda **x: pm.compare_links("y ~ x", DATA, **x), "links cov_type"),
    "calibration": (pm.diagnose(FIT).calibration, "by bins"),
    "wrap": (pm.wrap, "result"),
    "estimates": (
        lambda **x: pm.from_estimates(**{"formula": "~ x", "data": DATA, "params": [0, 1]} | x),
        "data params tau2 cov offset",
    ),
}


@pytest.mark.parametrize(
    ("call", "argument"), [(call, x) for call, (_, names) in CALLS.items() for x in names.split()]
)
def test_arguments(call, argument):
    escaped = {}
    for value in VALUES:
        try:
            assert str(CALLS[call][0](**{argument: value}))
        except pm.ProbitmargError:
            continue
        except Exception as error:
            escaped[repr(value)[:30]] = repr(error)[:70]
    assert not escaped
