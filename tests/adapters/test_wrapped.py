"""Wrapped statsmodels fits, under each formula engine."""

import pickle

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula as engines
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probitmarg as pm
from tests.support import assert_same, jacobian, panel

pytestmark = pytest.mark.filterwarnings("ignore")
ENGINES = ["patsy", "formulaic"] if hasattr(engines, "options") else ["patsy"]


@pytest.fixture(autouse=True, params=ENGINES)
def engine(request, monkeypatch):
    if len(ENGINES) > 1:
        monkeypatch.setattr(engines.options, "formula_engine", request.param)
    return request.param


@pytest.fixture
def data():
    return panel(2)


def binomial(link="Logit"):
    return sm.families.Binomial(getattr(sm.families.links, link)())


MODELS = {
    "probit": lambda f, d: smf.probit(f, d).fit(disp=0),
    "logit": lambda f, d: smf.logit(f, d).fit(disp=0),
    "glm": lambda f, d: smf.glm(f, d, family=binomial("CLogLog")).fit(),
    "gee": lambda f, d: smf.gee(
        f, "g", d, family=binomial("Probit"), cov_struct=sm.cov_struct.Exchangeable()
    ).fit(),
    "ols": lambda f, d: smf.ols(f, d).fit(cov_type="HC3"),
}
each_model = pytest.mark.parametrize("fit", MODELS.values(), ids=MODELS)


@each_model
def test_effects_match_statsmodels_own_predictions(fit, data):
    result = fit("y ~ x * C(kind) + I(x**2) + np.log(income) + flag + center(days)", data)

    def effects(params):
        def mean(**changes):
            spec = getattr(result.model.data, "model_spec", None) or result.model.data.design_info
            both = pd.concat([data, data.assign(**changes)], ignore_index=True)
            if hasattr(spec, "get_model_matrix"):
                design = spec.get_model_matrix(both)
            else:
                (design,) = patsy.build_design_matrices([spec], both)
            return result.model.predict(params, np.asarray(design)[len(data) :]).mean()

        slope = (mean(x=data["x"] + 1e-4) - mean(x=data["x"] - 1e-4)) / 2e-4
        return np.array([slope, mean(flag=True) - mean(flag=False)])

    ours, params = pm.wrap(result).average_marginal_effects(["x", "flag"]), result.params.to_numpy()
    slopes = jacobian(effects, params, 1e-4)
    assert_allclose(ours.estimate, effects(params), rtol=1e-6)
    assert_allclose(ours.cov(), slopes @ result.cov_params().to_numpy() @ slopes.T, rtol=1e-4)


@each_model
def test_coefficients_keep_their_errors_and_intervals(fit, data):
    result = fit("y ~ x + kind", data)
    frame = pickle.loads(pickle.dumps(pm.wrap(result))).marginal_coefs().summary_frame()
    assert_allclose(frame[["conf_low", "conf_high"]], result.conf_int())
    assert_allclose(frame["p_value"], result.pvalues)


@pytest.mark.parametrize("options", [{}, {"cov_type": "cluster", "use_t": True}])
def test_t_degrees_of_freedom_are_kept(data, options):
    options = options and options | {"cov_kwds": {"groups": data["site"]}}
    result = smf.wls("y ~ x", data, weights=data["income"]).fit(**options)
    assert_allclose(pm.wrap(result).conf_int(), result.conf_int())


def test_array_fits_match_get_margeff(data):
    for exog in (data[["x", "arm"]], data[["x", "arm"]].to_numpy()):
        result = sm.Probit(data["y"].to_numpy(), sm.add_constant(exog)).fit(disp=0)
        for discrete in (True, False):
            ours, theirs = (
                pm.wrap(result).average_marginal_effects(discrete=discrete),
                result.get_margeff(dummy=discrete),
            )
            assert_allclose(
                [ours.estimate, ours.std_error], [theirs.margeff, theirs.margeff_se], rtol=1e-5
            )


@each_model
@pytest.mark.parametrize("index", ["range", "text", "repeated"])
def test_dropped_rows_stay_out_of_averages(fit, index, data, engine):
    if (index, engine) == ("repeated", "formulaic"):
        pytest.skip("statsmodels cannot fit this")
    data.loc[[3, 50], "x"], data.loc[7, "y"], data.loc[90, "kind"] = np.nan, np.nan, None
    data.loc[11, "income"] = -1
    data.index = {
        "range": data.index,
        "text": [f"r{i}" for i in data.index],
        "repeated": data["g"].to_numpy(),
    }[index]
    complete = data[data["income"] > 0].dropna().reset_index(drop=True)
    formula = "y ~ x + kind + np.log(income)"
    ours, clean = (pm.wrap(fit(formula, each)) for each in (data, complete))
    assert_same(ours.average_marginal_effects(by="arm"), clean.average_marginal_effects(by="arm"))


def test_subset_and_dropped_columns(data):
    result = smf.probit(
        "y ~ x + kind", data, subset=data["days"] > 2, drop_cols=["kind[T.beta]"]
    ).fit(disp=0)
    assert_allclose(pm.wrap(result).pa_predict().estimate, result.predict())


def test_counts_and_weights_equal_the_expanded_rows(data):
    data["x"] = data["x"].round()
    expanded = data.loc[data.index.repeat(data["w"])].reset_index(drop=True)
    counts = expanded.groupby(["x", "kind"], as_index=False)["y"].agg(["sum", "size"])
    counts = counts.assign(
        s=counts["sum"], f=counts["size"] - counts["sum"], p=counts["sum"] / counts["size"]
    )
    expected = pm.wrap(
        smf.glm("y ~ x + kind", expanded, family=binomial()).fit()
    ).average_marginal_effects()
    for model in (
        smf.glm("y ~ x + kind", data, family=binomial(), freq_weights=data["w"]),
        smf.glm("s + f ~ x + kind", counts, family=binomial()),
        smf.glm("p ~ x + kind", counts, family=binomial(), var_weights=counts["size"]),
    ):
        assert_same(pm.wrap(model.fit()).average_marginal_effects(), expected, 1e-4)


@pytest.mark.parametrize("scale", [1, 1000, 0.37])
def test_sampling_weights_have_no_scale(data, scale):
    def fitted(weights):
        model = smf.glm("y ~ x + arm", data, family=binomial(), var_weights=weights)
        return pm.wrap(model.fit(cov_type="HC0"))

    fit, other = fitted(data["w"] * scale), fitted(data["w"] / 7)
    risk = fit.pa_predict(average=True, covariates="sampled")
    mean = np.average(data["y"], weights=data["w"])
    terms = data["w"] * (data["y"] - mean) / data["w"].mean()
    assert_allclose([*risk.estimate, *risk.std_error], [mean, terms.sem()], rtol=1e-6)
    table = pm.diagnose(fit).calibration("kind")
    variance = (
        (data["w"] ** 2 * (p := fit.pa_predict().estimate) * (1 - p)).groupby(data["kind"]).sum()
    )
    assert_allclose(table["std_error"], np.sqrt(variance) / data.groupby("kind")["w"].sum())
    boots = (pm.bootstrap(each, 5, kind="parametric", seed=0).bse for each in (fit, other))
    assert_allclose(*boots, rtol=1e-5)


def test_precisions_weight_the_fit_and_not_its_averages(data):
    result = smf.wls("y ~ x", data, weights=data["income"]).fit(cov_type="HC0")
    fit = pm.wrap(result)
    assert fit.pa_predict(average=True).estimate[0] == pytest.approx(result.fittedvalues.mean())
    assert_allclose(fit.refitter("cluster").reweighted(np.ones(360)), result.params)
    sampled = fit.average_marginal_effects(covariates="sampled")
    assert sampled.std_error[0] == pytest.approx(result.bse["x"] * np.sqrt(360 / 359))


def test_refits_keep_the_fits_options_and_dispersion(data):
    structure = sm.cov_struct.Exchangeable()
    structure.dep_params = 0.6
    result = smf.gee(
        "y ~ x", "g", data, family=binomial(), cov_struct=structure, update_dep=False
    ).fit()
    assert_allclose(
        pm.wrap(result).refitter("cluster").reweighted(np.ones(60, int)), result.params, 1e-5
    )
    counts = data.groupby(["g", "arm"], as_index=False)["y"].mean()
    model = smf.glm("y ~ arm", counts, family=binomial(), var_weights=np.full(60, 6))
    dispersed = model.fit(scale="X2")
    assert dispersed.scale > 2
    assert_allclose(
        pm.bootstrap(dispersed, 400, kind="parametric", seed=0).bse, dispersed.bse, 0.12
    )


def test_offsets_are_kept_and_asked_for(data):
    for result in (
        smf.probit("y ~ x", data, offset=data["dose"]).fit(disp=0),
        smf.glm("y ~ x", data, family=binomial(), offset=data["dose"]).fit(),
        smf.gee("y ~ x", "g", data, family=binomial(), offset=data["dose"].to_numpy()).fit(),
    ):
        fit = pm.wrap(result)
        assert_allclose(fit.pa_predict().estimate, result.predict())
        assert_allclose(fit.pa_predict(data, offset="dose").estimate, result.predict())
        with pytest.raises(pm.ProbitmargError, match="offset"):
            fit.pa_predict(data)


@pytest.mark.parametrize(("model", "place"), [("glm", 3), ("glm", 1), ("ols", 3), ("ols", 0)])
def test_unused_levels_change_nothing(data, model, place):
    levels = np.insert(["alpha", "beta", "gamma"], place, "none")
    padded = data.assign(kind=pd.Categorical(data["kind"], levels))
    ours, clean = (pm.wrap(MODELS[model]("y ~ x * kind", each)) for each in (padded, data))
    assert_same(ours.average_marginal_effects(), clean.average_marginal_effects(), 1e-5)
    assert_same(ours.marginal_coefs(), clean.marginal_coefs(), 1e-5)


def test_other_dtypes_and_frames(data):
    formula = "y ~ x + I(x**2) + days + kind"
    expected = pm.wrap(MODELS["probit"](formula, data)).average_marginal_effects()
    frames = [data.astype({"x": "float32", "days": "Int8", "kind": "string"})]
    for frame in frames + [pl.from_pandas(data)] * (len(ENGINES) > 1):
        assert_same(
            pm.wrap(MODELS["probit"](formula, frame)).average_marginal_effects(), expected, 1e-4
        )


def test_splines_odd_names_and_local_functions(data):
    def squash(values):
        return np.tanh(values)

    data["odd name"] = data["dose"]
    result = smf.probit('y ~ bs(x, df=4) + Q("odd name") + squash(income) + I(days > 5)', data).fit(
        disp=0
    )
    fit = pickle.loads(pickle.dumps(pm.wrap(result)))
    assert_allclose(fit.pa_predict(data[:7]).estimate, result.predict()[:7])
    labels = fit.average_marginal_effects().labels
    assert list(labels["term"]) == ["x", "odd name", "income", "days"]
    assert labels["contrast"].iloc[-1] == "True - False"
    with pytest.raises(pm.ProbitmargError, match="outer knots"):
        fit.pa_predict(at={"x": 50})


def test_constraints_are_kept(data):
    result = smf.glm("y ~ x + dose", data, family=binomial()).fit_constrained("x = dose")
    assert_allclose(pm.wrap(result).bse, result.bse)


def test_edits_after_wrapping_change_nothing(data):
    fit = pm.wrap(smf.glm("y ~ x + kind", data, family=binomial(), offset=data["dose"]).fit())
    before = fit.average_marginal_effects(by="arm").summary_frame()
    data.loc[:99, ["x", "dose", "arm"]] = 1
    assert fit.average_marginal_effects(by="arm").summary_frame().equals(before)


@each_model
def test_edits_before_wrapping_are_refused(fit, data):
    result = fit("y ~ x", data)
    data.loc[0, "x"] = 99
    with pytest.raises(pm.ProbitmargError, match="edited"):
        pm.wrap(result)


def test_edited_arrays_are_refused(data):
    exog, offset = sm.add_constant(data[["x"]].to_numpy()), data["dose"].to_numpy(copy=True)
    result = sm.GLM(data["y"].to_numpy(), exog, binomial(), offset).fit()
    result.model.offset[:100] += 1
    with pytest.raises(pm.ProbitmargError, match="edited"):
        pm.wrap(result)


@pytest.mark.parametrize("model", ["glm", "gee"])
def test_a_silently_reversed_outcome_is_refused(model, data):
    result = MODELS[model]("said ~ x", data.assign(said=np.where(data["y"], "yes", "no")))
    with pytest.raises(pm.ProbitmargError, match=r"said = no.*event='no'"):
        pm.wrap(result)
    assert "said = no" in str(pm.wrap(result, event=False).marginal_coefs())


def test_a_boolean_outcome_depends_on_the_engine(data, engine):
    result = MODELS["glm"]("y ~ x", data.astype({"y": bool}))
    if engine == "patsy":
        with pytest.raises(pm.ProbitmargError, match="y = False"):
            pm.wrap(result)
    else:
        assert pm.wrap(result).average_marginal_effects().estimate[0] > 0


def removed(data):
    result = smf.probit("y ~ x", data).fit(disp=0)
    result.remove_data()
    return result


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: smf.glm("y ~ x", d).fit(), "Gaussian family"),
        (lambda d: smf.glm("y ~ x", d, family=binomial("Cauchy")).fit(), "Cauchy link"),
        (lambda d: smf.poisson("y ~ x", d).fit(disp=0), "Poisson is not supported"),
        (lambda d: smf.mnlogit("y ~ x", d).fit(disp=0), "MNLogit is not supported"),
        (lambda d: smf.probit("y ~ x", d), "not fitted yet"),
        (lambda d: smf.probit("y ~ x", d).fit_regularized(alpha=1, disp=0), "regularized"),
        (
            lambda d: smf.glm("y ~ x", d, family=binomial()).fit_regularized(alpha=0.1),
            "regularized",
        ),
        (
            lambda d: smf.glm("y ~ x + dose", d, family=binomial()).fit_regularized(
                alpha=0.05, refit=True
            ),
            "regularized",
        ),
        (lambda d: smf.ols("y ~ x", d).fit_regularized(alpha=0.1), "regularized"),
        (lambda d: smf.glm("y ~ x", d, family=binomial()).fit(maxiter=1), "not converged"),
        (lambda d: smf.probit("y ~ x", d).fit(maxiter=1, disp=0), "not converged"),
        (removed, "removed"),
        (lambda d: smf.gee("y ~ x", "g", d, family=binomial()).fit_regularized(0.1), "regularized"),
        (lambda d: smf.glm("y ~ x", d, family=binomial(), var_weights=d["income"]).fit(), "HC0"),
        (
            lambda d: smf.glm("y ~ x", d, family=binomial(), freq_weights=d["income"]).fit(
                cov_type="HC0"
            ),
            "not whole counts",
        ),
        (lambda d: smf.probit("y ~ x", d, freq_weights=d["w"]).fit(disp=0), "ignores freq_weights"),
        (
            lambda d: smf.glm("y + w ~ x", d, family=binomial()).fit(scale="X2"),
            "leaves out the trials",
        ),
        (
            lambda d: smf.glm(
                "y ~ x", d, family=sm.families.Binomial(sm.families.links.Probit(stats.t(5)))
            ).fit(),
            "another distribution",
        ),
        (
            lambda d: MODELS["glm"]("y ~ x + I(2 * x)", d),
            r"collinear: 'I\(2 \* x\)' is a combination of 'x'",
        ),
        (
            lambda d: MODELS["glm"]("y ~ x + dose", d.assign(y=(d["x"] > 0) * 1)),
            "separation: 'x' predicts",
        ),
        (
            lambda d: MODELS["gee"](
                "y ~ x + kind", d.assign(y=d["y"] | (d["kind"] == "beta")).astype({"y": int})
            ),
            r"separation: 'kind\[T.beta\]'",
        ),
        (lambda d: MODELS["glm"]("y ~ x", d.assign(y=d["y"] + 1)), "'y' must be 0 or 1"),
        (lambda d: MODELS["glm"]("I(days / 10) ~ x", d), "must be 0 or 1"),
        (lambda d: MODELS["ols"]("days ~ x", d), "'days' must be 0 or 1"),
        (lambda d: MODELS["ols"]("y ~ x", d.assign(y=1)), "'y' is constant"),
        (lambda d: MODELS["gee"]("y + w ~ x", d), "one row per trial"),
        (
            lambda d: MODELS["ols"](
                "y ~ t", d.assign(t=[f"{x:.1f}".replace(".", ",") for x in d["x"]])
            ),
            "'t' holds numbers stored as text",
        ),
        (
            lambda d: MODELS["ols"]("y ~ kind", d.assign(kind=d["kind"].mask(d["flag"], "Beta "))),
            "differ only in case or spaces",
        ),
        (
            lambda d: MODELS["ols"]("y ~ I(v**2)", d.assign(v=(d["days"] * 6).astype("int8"))),
            "overflowed",
        ),
    ],
)
def test_fits_without_a_right_answer_are_refused(make, message, data):
    result = make(data)
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.wrap(result)


def test_an_unseen_level_is_refused(data):
    fit = pm.wrap(MODELS["probit"]("y ~ kind + C(w)", data))
    for change in ({"kind": "delta"}, {"w": 7}):
        with pytest.raises(pm.ProbitmargError, match="has not seen"):
            fit.pa_predict(data.assign(**change))


def test_proportions_rounded_to_three_decimals_still_count_their_trials():
    data = panel()
    rows = data.groupby(["site", "arm"], as_index=False)["y"].agg(["mean", "size"])
    rows = rows.assign(share=rows["mean"].round(3))
    model = smf.glm("share ~ arm", rows, family=sm.families.Binomial(), var_weights=rows["size"])
    risks = pm.wrap(model.fit()).pa_predict(by="arm")
    expected = data.groupby("arm")["y"].agg(["mean", "size"])
    assert_allclose(risks.estimate, expected["mean"], atol=5e-4)
    assert_allclose(risks.std_error**2, expected.eval("mean * (1 - mean) / size"), rtol=2e-3)


def test_small_units_are_not_taken_for_a_distant_origin():
    result = smf.logit("y ~ I(x / 1000)", panel()).fit(
        disp=0, cov_type="HAC", cov_kwds={"maxlags": 2}
    )
    assert_allclose(pm.wrap(result).bse, result.bse)


def test_the_scale_of_the_weights_does_not_decide_whether_a_fit_has_converged():
    data = panel().assign(w=10**6)
    model = smf.glm("y ~ x", data, family=sm.families.Binomial(), freq_weights=data["w"])
    result = model.fit()
    exact = result.params.copy()
    result._results.params += 1e-4  # as an optimizer might leave them, whatever the weights
    assert_allclose(pm.wrap(result).params, exact + 1e-4)
