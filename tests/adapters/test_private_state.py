"""What we read of dependencies beyond their documented interfaces. Failures name the module."""

import numpy as np
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from probitmarg.adapters import gee, specs, statsmodels_state
from probitmarg.data import patsy_state
from probitmarg.data.frames import Frame
from tests.support import panel

DATA = panel().assign(x=lambda d: d["x"].mask(d.index == 3))


def test_data_patsy_state():
    marked = patsy.builtins.C([1], "contrast", [2, 1])
    assert (marked.data, marked.contrast, marked.levels) == ([1], "contrast", [2, 1])
    learned = patsy_state.Learned.from_data(
        "center(v)", {"center": patsy.center}, {"v": np.array([1.0, 3])}
    )
    assert eval(learned.code, learned.objects() | {"v": np.array([7.0])}) == 5
    (known,) = patsy.dmatrix("0 + np.log(w)", DATA).design_info.factor_infos.values()
    assert patsy_state.scope_of(known.state)["np"] is np
    tree, expanded = patsy_state.parse_right_side("0 + a + (b:c)**2")
    assert [term.name() for term in expanded()] == ["a", "b:c"]
    assert [each.operator or each.text for each in tree.operands] == ["0", "a", "**"]


def test_adapters_statsmodels_state():
    model = smf.glm("y ~ x + dose", DATA, family=sm.families.Binomial())
    source = statsmodels_state.Source.of(model)
    assert (source.dropped, len(source.row_labels), len(source.frame)) == ([3], 359, 360)
    assert list(source.spec.column_names) == ["Intercept", "x", "dose"]
    assert statsmodels_state.results_kind(model.fit()) == "GLMResults"
    assert statsmodels_state.inner_result(model.fit_constrained("x = dose")).params.shape == (2,)


def test_adapters_gee():
    result = smf.gee("y ~ dose", "g", DATA[::-1], family=sm.families.Binomial()).fit()
    solution = gee.SolvedGEE(result, np.eye(2))
    eta = result.model.exog @ result.params.to_numpy()
    assert_allclose(gee.last_predictor(result.model), eta[np.concatenate(solution.clusters)])
    for name in ("time_li", "exog_li", "endog_li", "ddof_scale", "scaling_factor", "scaletype"):
        assert hasattr(result.model, name)
    assert (result.first_dep_update, result.maxiter) == (0, 60)


def test_adapters_specs_with_formulaic():
    formulaic = pytest.importorskip("formulaic")
    matrix = formulaic.model_matrix("center(dose) + kind", DATA)
    _, factors, _ = specs.read_spec(matrix.model_spec, Frame.of(DATA), {})
    assert list(factors[1].levels) == ["alpha", "beta", "gamma"]
    assert_allclose(factors[0].evaluate({"dose": np.zeros(1)}), -DATA["dose"].mean())
