"""The time of a fit with five categories, over that of the binary fit to the same rows."""

from functools import partial

import numpy as np
import pandas as pd

import probitmarg as pm
from benchmarks.tools import seconds, show, simulate


def fit(formula: str, data: pd.DataFrame, link: str, ordinal: bool) -> pd.Series:
    return pm.glmm(formula, data, "g", link=link, ordinal=ordinal).fit().bse


def ratio(n_rows: int, link: str) -> dict[str, object]:
    data, formula = simulate(n_rows)
    rng = np.random.default_rng(0)
    latent = 0.4 * data["x1"] + rng.normal(size=n_rows)[data["g"]] + rng.normal(size=n_rows)
    grades = np.searchsorted([-1.5, -0.4, 0.4, 1.5], latent)
    binary = seconds(partial(fit, formula, data.assign(y=grades > 2), link, False))
    ordinal = seconds(partial(fit, formula, data.assign(y=grades), link, True))
    return {"Rows": f"{n_rows:,}", "Link": link, "Binary, s": binary, "Ratio": ordinal / binary}


if __name__ == "__main__":
    settings = [(n, link) for n in (2000, 1_000_000) for link in ("probit", "logit", "cloglog")]
    show(f"{__doc__} The target is 3", (ratio(*each) for each in settings))
