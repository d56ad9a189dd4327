import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from probitmarg.engines.rows import TICKS, row_likelihood
from probitmarg.inference.intervals import critical_value
from probitmarg.model.links import get_link
from probitmarg.model.mean import integrated_link_scale, integrated_mean
from tests.support import LINKS, brute_mean

EXACT = {
    "probit": mpmath.ncdf,
    "logit": lambda x: 1 / (1 + mpmath.exp(-x)),
    "cloglog": lambda x: -mpmath.expm1(-mpmath.exp(x)),
}
each_link = pytest.mark.parametrize("name", LINKS)


@each_link
@pytest.mark.parametrize("eta", [-30.0, -8.3, -1.1, 0.0, 0.7, 3.2])
def test_derivatives_and_log_tails_against_mpmath(name, eta):
    link, point, exact = get_link(name), np.array([eta]), EXACT[name]
    with mpmath.workdps(250):
        derivatives = [float(mpmath.diff(exact, eta, order)) for order in range(5)]
        tails = [float(mpmath.log(exact(eta))), float(mpmath.log(1 - exact(eta)))]
        slope = float(mpmath.diff(lambda x: mpmath.log(exact(x)), eta))
    assert_allclose(link.derivatives(point, 4)[:, 0], derivatives, rtol=1e-10, atol=1e-240)
    assert_allclose([link.log_cdf(point)[0], link.log_sf(point)[0]], tails, rtol=1e-11)
    table = row_likelihood(name)
    value, per_tick, _ = table.derivatives(point * TICKS, table.origins(np.ones(1)))
    assert_allclose([value[0], per_tick[0] * TICKS], [tails[0], slope], rtol=1e-7, atol=1e-9)


@each_link
@given(eta=st.floats(-15, 15), tau=st.floats(0.001, 8), constant=st.booleans())
def test_mean_matches_a_dense_grid(name, eta, tau, constant):
    eta = eta + np.array([0, 0.37])
    variance = np.array([tau**2] if constant else [tau**2, tau**2 / 2])
    link = get_link(name)
    mean = link.mean(eta, variance, 2)
    assert_allclose(mean[0], brute_mean(name, eta, variance), atol=1e-9)
    up, down = (brute_mean(name, eta + h, variance) for h in (1e-4, -1e-4))
    assert_allclose(mean[1], (up - down) / 2e-4, atol=1e-7)
    assert_allclose(link.cdf(link.link_scale(eta, variance)[0]), mean[0], atol=1e-8)


@pytest.mark.parametrize("variance", [0.01, 1.0, 35.0])
def test_numerical_mean_matches_the_probit_closed_form(variance):
    probit, eta, variance = get_link("probit"), np.linspace(-25, 25, 301), np.array([variance])
    assert_allclose(
        integrated_mean(probit, eta, variance, 3), probit.mean(eta, variance, 3), atol=1e-8
    )
    assert_allclose(
        integrated_link_scale(probit, eta, variance), probit.link_scale(eta, variance), atol=1e-7
    )


@pytest.mark.parametrize(
    "df", [np.geomspace(2, 1e6, 500), np.linspace(5e3, 9e3, 500), np.full(500, 7.0)]
)
def test_interpolated_t_quantiles(df):
    assert_allclose(critical_value(0.01, df), stats.t.ppf(0.995, df), rtol=1e-8)
