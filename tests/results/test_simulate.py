import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probitmarg as pm
from tests.support import LINKS, panel

DATA = panel(1, 64, 8, 1.0, 0.8, 0.8)
BARS = ["(1 | g)", "(1 + x | g)", "(1 | site/g)"]


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("bars", BARS)
def test_the_mean_of_the_draws_is_the_population_average(bars, link):
    fit = pm.glmm(f"y ~ x + {bars}", DATA, link=link, offset="dose").fit()
    draws = fit.simulate(1000, seed=0)
    assert draws.index.equals(DATA.index)
    assert_allclose(draws.mean(axis=1), fit.pa_predict().estimate, atol=0.06)


@pytest.mark.parametrize("bars", BARS)
def test_two_rows_share_the_effects_of_their_clusters(bars):
    fit = pm.glmm(f"y ~ 1 + {bars}", DATA).fit()
    new = pd.DataFrame({"site": [*"aaab"], "g": [1, 1, 2, 3], "x": [1.0, -0.5, 1, 1]})
    draws = fit.simulate(30_000, new, seed=0).to_numpy()
    z = np.column_stack([np.ones(4), new["x"] if "x" in bars else np.ones(4)])[:, : len(fit.cov_re)]
    latent = z @ fit.cov_re.to_numpy() @ z.T
    shared = [latent[0, 1], fit.cov_re.iloc[0, 0] if "site" in bars else 0, 0]
    for row, covariance in enumerate(shared, 1):
        cov = [[1 + latent[0, 0], covariance], [covariance, 1 + latent[row, row]]]
        both = stats.multivariate_normal.cdf([fit.params["Intercept"]] * 2, cov=cov)
        assert (draws[0] * draws[row]).mean() == pytest.approx(both, abs=0.008)


def test_trials_gaps_and_seeds():
    counts = DATA.assign(n=DATA["w"] * 20, s=DATA["y"] * 9 + DATA["days"])
    fit = pm.glmm("s / n ~ x", counts, "g").fit()
    new = counts[:3].assign(x=[0, np.nan, 0], n=[1000, 5, 1])
    draws = fit.simulate(2000, new, seed=1)
    assert draws.equals(fit.simulate(2000, new, seed=1))
    assert_allclose(draws.mean(axis=1), new["n"] * fit.pa_predict(new).estimate, rtol=0.1)
    assert_allclose(fit.simulate(50, seed=0).sum().mean(), counts["s"].sum(), rtol=0.05)
    for rows, message in ((new.drop(columns="n"), "in 'n'"), (new.drop(columns="g"), "'g'")):
        with pytest.raises(pm.ProbitmargError, match=message):
            fit.simulate(data=rows)


def test_fits_from_elsewhere():
    plain = pm.wrap(smf.logit("y ~ x", DATA).fit(disp=0))
    given = pm.from_estimates("~ x + (1 | g)", DATA, [0.2, 0.5], tau2=2.0)
    for fit in (plain, given):
        assert_allclose(
            fit.simulate(4000, seed=0).mean(axis=1), fit.pa_predict().estimate, atol=0.04
        )
    for fit in (
        pm.wrap(smf.gee("y ~ x", "g", DATA, family=sm.families.Binomial()).fit()),
        pm.from_estimates("~ x", DATA, [0.2, 0.5], tau2=2.0),
    ):
        with pytest.raises(pm.ProbitmargError, match="no model of it"):
            fit.simulate()
    with pytest.raises(pm.ProbitmargError, match="limit"):
        plain.simulate(10**9)
