"""Simulated data, and slow ways to the right answer that share no code with the package."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import special

import probitmarg as pm

DATA = Path(__file__).parent / "reference"
LINKS = ["probit", "logit", "cloglog"]
CDF = {
    "probit": special.ndtr,
    "logit": special.expit,
    "cloglog": lambda eta: -np.expm1(-np.exp(np.minimum(eta, 50))),
    "linear": lambda eta: eta,
}


def load(file):
    name = file.removesuffix(".csv")
    return (
        getattr(pm.datasets, name)()
        if name in pm.datasets.__all__
        else pd.read_csv(DATA / f"{name}.csv")
    )


def panel(seed=0, n_clusters=60, size=6, tau=1.0, slope_sd=0.0, outer_sd=0.0, link="probit"):
    """Clusters g within clusters site, with covariates of every kind."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(n_clusters), size)
    n = len(g)
    data = pd.DataFrame(
        {
            "g": g,
            "site": g // 4,
            "arm": g % 2,
            "x": rng.normal(size=n),
            "income": rng.lognormal(size=n),
            "days": rng.integers(0, 11, n),
            "flag": rng.random(n) < 0.4,
            "kind": rng.choice(["alpha", "beta", "gamma"], n),
            "dose": rng.uniform(-0.4, 0.4, n),
            "w": rng.integers(1, 4, n),
        }
    )
    intercept, slope, outer = rng.normal(size=(3, n_clusters))
    effect = tau * intercept[g] + slope_sd * slope[g] * data["x"] + outer_sd * outer[g // 4]
    eta = -0.4 + 0.5 * data["x"] + 0.5 * data["arm"] + 0.4 * (data["kind"] == "beta") + effect
    return data.assign(y=(rng.random(n) < CDF[link](eta)).astype(int))


def planted(fault, seed=0, n_clusters=500, size=10):
    """Clusters from a probit model with one assumption broken, or none."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(n_clusters), size)
    b = rng.normal(size=n_clusters)
    b = {
        "skewed": rng.exponential(size=n_clusters) * 1.3 - 1.3,
        "two peaks": np.sign(b) + b / 9,
    }.get(fault, b)
    x = rng.normal(size=len(g)) + (fault == "dependent") * 0.5 * b[g]
    eta = 0.5 * x + b[g] + (fault == "curve") * 0.3 * x**2
    eta += (fault == "slopes") * 1.5 * rng.normal(size=n_clusters)[g] * x
    return pd.DataFrame({"g": g, "x": x, "y": eta > rng.normal(size=len(g))})


def normal_grid(step):
    nodes = np.arange(-8, 8 + step / 2, step)
    return nodes, np.exp(-(nodes**2) / 2) * step / np.sqrt(2 * np.pi)


def brute_mean(link, eta, variance):
    nodes, weights = normal_grid(0.02)
    shifts = np.sqrt(np.asarray(variance, float))[..., None] * nodes
    return CDF[link](np.asarray(eta)[..., None] + shifts) @ weights


def row_probability(link, y, eta):
    p = CDF[link](eta)
    return np.where(np.reshape(y, (-1, *[1] * (eta.ndim - 1))) == 1, p, 1 - p)


def brute_llf(link, y, eta, loadings, groups, step=0.04):
    """The log-likelihood on a dense grid. `loadings` (rows, q) multiply standard normals."""
    nodes, weights = normal_grid(step)
    dimension = loadings.shape[1]
    grid = np.reshape(np.meshgrid(*[nodes] * dimension), (dimension, -1))
    mass = np.prod(np.meshgrid(*[weights] * dimension), axis=0).ravel()
    return sum(
        np.log(
            row_probability(link, y[rows], eta[rows, None] + loadings[rows] @ grid).prod(0) @ mass
        )
        for rows in pd.Series(y).groupby(np.asarray(groups)).indices.values()
    )


def brute_nested_llf(link, y, eta, deviations, outer, inner, step=0.06):
    nodes, weights = normal_grid(step)
    shifts = deviations[0] * nodes[:, None] + deviations[1] * nodes
    totals = {}
    for (parent, _), rows in (
        pd.Series(y).groupby([np.asarray(outer), np.asarray(inner)]).indices.items()
    ):
        given_outer = (
            row_probability(link, y[rows], eta[rows, None, None] + shifts).prod(0) @ weights
        )
        totals[parent] = totals.get(parent, 1) * given_outer
    return sum(np.log(total @ weights) for total in totals.values())


def jacobian(function, point, step=1e-5):
    moves = step * np.eye(len(point))
    return np.transpose([(function(point + h) - function(point - h)) / (2 * step) for h in moves])


def cr2_blocks(x, groups, contrasts):
    """From least squares' n × n hat matrix: each cluster's weights on the outcomes, and Ω."""
    bread = np.linalg.inv(x.T @ x)
    residual_maker = np.eye(len(x)) - x @ bread @ x.T
    weights = np.zeros((groups.max() + 1, len(contrasts), len(x)))
    for g, rows in pd.Series(groups).groupby(groups).indices.items():
        values, axes = np.linalg.eigh(residual_maker[np.ix_(rows, rows)])
        adjustment = axes / np.sqrt(np.maximum(values, 0.25)) @ axes.T
        weights[g] = contrasts @ bread @ x[rows].T @ adjustment @ residual_maker[rows]
    return weights, np.einsum("gsn,htn->ghst", weights, weights, optimize=True)


def linear_cr2(x, y, groups, contrasts):
    """Bell and McCaffrey's standard errors and degrees of freedom, as they define them."""
    weights, blocks = cr2_blocks(x, groups, contrasts)
    omega = np.einsum("ghss->sgh", blocks)
    df = np.einsum("sgg->s", omega) ** 2 / (omega**2).sum((1, 2))
    return np.linalg.norm(weights @ y, axis=0), df


def assert_same(first, second, rtol=1e-6):
    """Two sets of estimates agree, relative to their standard errors."""
    assert first.estimate.shape == second.estimate.shape
    assert (np.abs(first.estimate - second.estimate) <= rtol * second.std_error + 1e-14).all()
    assert_allclose(first.std_error, second.std_error, rtol=rtol, atol=1e-14)
