import numpy as np
import pytest
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import assert_same, panel

DATA, FORMULA = panel(), "y ~ x * kind + I(x**2) + C(w) + (1 | g)"
LME4 = [
    "(Intercept)",
    "kindbeta",
    "kindgamma",
    "factor(w)2",
    "factor(w)3",
    "x",
    "kindbeta:x",
    "x:kindgamma",
    "I(x^2)",
]
STATA = [
    "_cons",
    "kindbeta",
    "kindgamma",
    "2.w",
    "3.w",
    "x",
    "kindbeta#c.x",
    "kindgamma#c.x",
    "c.x#c.x",
]


@pytest.fixture(scope="module")
def fit():
    return pm.glmm(FORMULA, DATA, link="logit").fit(cov_type="nonrobust")


@pytest.mark.parametrize("names", [LME4, STATA])
def test_it_repeats_our_own_fit(fit, names):
    params, cov = fit.fe_params.to_numpy(), fit.cov_params().to_numpy()
    order = [*range(8, -1, -1), 9]
    params, cov = dict(zip(names[::-1], params[::-1], strict=True)), cov[np.ix_(order, order)]
    other = pm.from_estimates(FORMULA, DATA, params, tau2=fit.tau2, cov=cov, link="logit")
    for question in ("marginal_coefs", "pa_predict", "average_marginal_effects"):
        assert_same(getattr(other, question)(), getattr(fit, question)())


def test_without_a_covariance_it_says_why(fit):
    effects = pm.from_estimates(
        FORMULA, DATA.drop(columns=["y", "g"]), fit.fe_params, tau2=1
    ).average_marginal_effects()
    assert np.isfinite(effects.estimate).all()
    assert effects.summary_frame()[["std_error", "conf_low"]].isna().all(axis=None)
    assert "no cov=" in str(effects)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": [1]}, "a finite value for each"),
        ({"params": {"Intercept": 0, "z": 1}}, "include 'z'"),
        ({"tau2": -1}, "0 or more"),
        ({"tau2": 1, "cov": np.eye(2)}, "3 x 3"),
        ({"cov": [[1, 2], [2, 1]]}, "positive semi-definite"),
        ({"cov": [[1, 0], [0.5, 1]]}, "symmetric"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(pm.ProbitmargError, match=message):
        pm.from_estimates("y ~ x", DATA, **{"params": [0, 1]} | options)


def test_a_variance_of_zero_may_keep_its_row_of_the_covariance():
    fits = [
        pm.from_estimates("~ x", panel(), [0.2, 0.5], tau2=0, cov=np.diag(variances))
        for variances in ([0.01, 0.04], [0.01, 0.04, 0])
    ]
    for fit in fits:
        assert_allclose(fit.marginal_coefs().std_error, [0.1, 0.2])
