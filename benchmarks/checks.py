"""Size and power of the GEE comparison and the diagnostics. The argument is data sets per row."""

import sys
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

import probitmarg as pm
from benchmarks.tools import in_parallel, show

TAU = 1.5
FAULTS = [
    "none",
    "skewed intercepts",
    "intercepts follow x",
    "missing square",
    "missing slope",
    "informative size",
]
ALARMS = {
    "Calibration": "Try a spline",
    "Mundlak": "cluster_means=",
    "Size": "Cluster size: it predicts",
    "Normality": "do not look normal",
    "Sandwich": "disagree beyond chance",
}


def simulate(rng: np.random.Generator, n_clusters: int, fault: str) -> pd.DataFrame:
    sizes = rng.integers(2, 11, n_clusters)
    g = np.repeat(np.arange(n_clusters), sizes)
    u = (
        rng.exponential(size=n_clusters) - 1
        if fault == "skewed intercepts"
        else rng.normal(size=n_clusters)
    )
    x = rng.normal(size=len(g)) + (fault == "intercepts follow x") * 0.3 * u[g]
    eta = -0.8 + 0.7 * x + 0.6 * (g % 2) + TAU * u[g] + (fault == "missing square") * 0.2 * x**2
    eta += (fault == "missing slope") * rng.normal(size=n_clusters)[g] * x
    eta += (fault == "informative size") * 0.8 * np.log(sizes[g] / 6)
    return pd.DataFrame({"y": eta > rng.normal(size=len(g)), "x": x, "arm": g % 2, "g": g})


def rejections(n_sets: int, fault: str, n_clusters: int) -> dict[str, Any]:
    rng, found = np.random.default_rng([n_clusters, FAULTS.index(fault)]), []
    for _ in range(n_sets if fault == "none" else n_sets // 4):
        try:
            fit = pm.glmm("y ~ x + arm", simulate(rng, n_clusters, fault), "g").fit()
            row = {
                f"GEE, {x}": pm.compare_gee(fit, x).joint_test().pvalue < 0.05
                for x in ("exchangeable", "independence")
            }
        except pm.ProbitmargError:
            continue
        text = " ".join(str(pm.diagnose(fit).summary()).split())
        found.append(row | {name: phrase in text for name, phrase in ALARMS.items()})
    return {
        "Fault": fault,
        "Clusters": n_clusters,
        "Data sets": len(found),
        **(100 * pd.DataFrame(found).mean()),
    }


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 480
    settings = [(size, "none", 12), (size, "none", 20), *product([size], FAULTS, (50, 300))]
    rows = in_parallel(rejections, settings)
    show("Percent of data sets in which each check raises its alarm", rows, ".1f")
