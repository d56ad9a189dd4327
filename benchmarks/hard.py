"""Work that is hard for the engines, as a multiple of the same work on ordinary data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import probitmarg as pm
from benchmarks.tools import NOISE, seconds, show, simulate

Rows = Iterator[dict[str, Any]]


def effects_data(
    seed: int, n_clusters: int, size: int, variance: float, link: str, q: int
) -> pd.DataFrame:
    """The first q of an intercept and two slopes vary between the clusters g."""
    rng, g = np.random.default_rng(seed), np.arange(n_clusters).repeat(size)
    z = np.column_stack([np.ones(len(g)), rng.normal(size=(len(g), 2))])
    b = np.sqrt(variance) * rng.normal(size=(n_clusters, q))
    latent = z @ [-0.3, 0.5, -0.4] + (z[:, :q] * b[g]).sum(1)
    y = latent > NOISE[link](rng, size=len(g))
    return pd.DataFrame({"y": y, "x": z[:, 1], "w": z[:, 2], "g": g, "site": g // 4})


def fitted(formula: str, data: pd.DataFrame, link: str, summary: bool = False) -> None:
    with suppress(pm.ConvergenceError):
        fit = pm.glmm(formula, data, link=link).fit()
        str(fit.summary() if summary else fit.bse)


def compared(
    name: str,
    work: Callable[[pd.DataFrame], Any],
    make: Callable[..., pd.DataFrame],
    variance: float,
    n_sets: int,
) -> dict[str, Any]:
    usual, hard = (
        [seconds(partial(work, make(seed, variance=each)), most=0.3) for seed in range(n_sets)]
        for each in (1, variance)
    )
    unit = np.median(usual)
    return {
        "Work": name,
        "Ordinary, s": unit,
        "Median": np.median(hard) / unit,
        "Worst": max(hard) / unit,
    }


def three() -> Rows:
    """Three effects with variances of 15, over variances of 1; the target is 10"""
    for link in NOISE:
        for n_clusters, size in ((60, 10), (200, 20)):
            make = partial(effects_data, n_clusters=n_clusters, size=size, link=link, q=3)
            work = partial(fitted, "y ~ x + w + (1 + x + w | g)", link=link)
            yield compared(f"{link}, {n_clusters} clusters of {size}", work, make, 15, 3)


def small() -> Rows:
    """Small data with very large variances, over variances of 1; the target is 10"""
    for link in NOISE:
        make = partial(effects_data, n_clusters=25, size=4, link=link, q=2)
        work = partial(fitted, "y ~ x + (1 + x | g)", link=link)
        yield compared(f"Fit or refusal, slope, 100 rows, {link}", work, make, 400, 10)
    for link in NOISE:
        make = partial(effects_data, n_clusters=32, size=4, link=link, q=1)
        work = partial(fitted, "y ~ x + (1 | site/g)", link=link, summary=True)
        yield compared(f"Fit and summary, nested, 128 rows, {link}", work, make, 16, 10)


def wide() -> Rows:
    """Effects of a factor, over the fit's time; the target is 1"""
    for n_levels in (50, 250, 500, 950):
        data = simulate(40 * n_levels, 3)[0]
        data["level"] = np.random.default_rng(0).permutation(len(data)) % n_levels
        model = partial(pm.glmm, "y ~ x1 + C(level)", data, "g")
        unit, fit = seconds(lambda model=model: model().fit().bse), model().fit()
        effects = seconds(lambda fit=fit: fit.average_marginal_effects().summary_frame())
        risks = seconds(
            lambda fit=fit, n=n_levels: fit.pa_predict(at={"level": range(n)}).summary_frame()
        )
        yield {"Levels": n_levels, "Fit, s": unit, "Effects": effects / unit, "Risks": risks / unit}


if __name__ == "__main__":
    for section in (three, small, wide):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            show(str(section.__doc__), section())
