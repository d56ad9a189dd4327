"""How often default 95% intervals cover the truth, and how often joint tests reject a true null.

The first argument is the number of data sets per setting. Name situations to run only those.
"""

import sys
from dataclasses import dataclass, replace
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from scipy import special

import probitmarg as pm
from benchmarks.tools import in_parallel, show

ESTIMANDS = ["prevalence", "risk", "difference", "slope"]
N_LEVELS = {"within": 7, "between": 4}  # of the factors that have no effect


@dataclass(frozen=True)
class Situation:
    """A probit population, and the random effects that the fitted model has."""

    clusters: tuple[int, ...] = (6, 20, 50, 200)
    size: int = 10
    raggedness: float = 0.0  # the standard deviation of the log size
    treated_by: str = "cluster"  # or "row", or "period" for a stepped wedge
    intercept: float = -0.4
    x_effect: float = 0.4
    x_between: float = 0.0  # the share of the variance of x that lies between clusters
    tau: float = 0.8
    slope_sd: float = 0.0
    treatment_sd: float = 0.0
    period_sd: float = 0.0  # of four periods within each cluster
    serial: float = 0.0  # the latent errors' correlation at lag 1; x is then time
    bars: str = "(1 | g)"


SITUATIONS = {
    "right model": Situation(),
    "no variance": Situation(tau=0),
    "large variance": Situation((20, 50), tau=3, intercept=-1, x_effect=1),
    "rare events": Situation((20, 50), intercept=-2),
    "ragged clusters": Situation(raggedness=1),
    "large clusters": Situation((6, 20, 50), size=200, tau=0.4),
    "cluster trial": Situation((4, 6, 8, 12), size=40, raggedness=0.7, tau=0.25),
    "strong covariate": Situation((6, 20, 200), x_effect=1.5, x_between=0.5, tau=0.4),
    "slope, modelled": Situation((6, 20, 50), size=16, slope_sd=0.5, bars="(1 + x | g)"),
    "nesting, modelled": Situation((6, 20, 50), size=20, period_sd=0.6, bars="(1 | g/period)"),
    "slope, left out": Situation(size=16, slope_sd=0.5),
    "serial correlation": Situation(serial=0.7),
    "cluster-period effects": Situation(size=60, treated_by="period", tau=0.4, period_sd=0.3),
    "varying treatment effect": Situation(size=40, treated_by="row", tau=0.5, treatment_sd=0.6),
    "meta-analysis": Situation(
        (13,), 300, 0.9, "row", intercept=-1.3, x_effect=0.2, tau=0.5, treatment_sd=0.3
    ),
}


def design(rng: np.random.Generator, situation: Situation, n_clusters: int) -> pd.DataFrame:
    spread = situation.raggedness
    sizes = np.ceil(situation.size * rng.lognormal(-(spread**2) / 2, spread, n_clusters))
    g = np.repeat(np.arange(n_clusters), sizes.astype(int))
    place = (pd.Series(g).groupby(g).cumcount().to_numpy() + 0.5) / sizes[g]
    period, between = (4 * place).astype(int), situation.x_between
    x = np.sqrt(between) * rng.normal(size=n_clusters)[g]
    x += np.sqrt(1 - between) * rng.normal(size=len(g))
    treated = {"cluster": g % 2, "row": rng.integers(2, size=len(g)), "period": period > g % 3}
    return pd.DataFrame(
        {
            "g": g,
            "period": period,
            "x": np.sqrt(12) * (place - 0.5) if situation.serial else x,
            "treated": treated[situation.treated_by] * 1,
            "within": rng.integers(N_LEVELS["within"], size=len(g)),
            "between": g // 2 % N_LEVELS["between"],
        }
    )


def fixed_part(situation: Situation, data: pd.DataFrame) -> np.ndarray:
    return (situation.intercept + 0.5 * data["treated"] + situation.x_effect * data["x"]).to_numpy()


def simulate(rng: np.random.Generator, situation: Situation, n_clusters: int) -> pd.DataFrame:
    data = design(rng, situation, n_clusters)
    g = data["g"].to_numpy()
    intercept, slope, treatment = rng.normal(size=(3, n_clusters))[:, g]
    latent = fixed_part(situation, data) + situation.tau * intercept
    latent += situation.slope_sd * slope * data["x"]
    latent += situation.treatment_sd * treatment * (data["treated"] - 0.5)
    latent += situation.period_sd * rng.normal(size=(n_clusters, 4))[g, data["period"]]
    noise, rho = rng.normal(size=len(g)), situation.serial
    for row in np.flatnonzero(g[1:] == g[:-1]) if rho else ():
        noise[row + 1] = rho * noise[row] + np.sqrt(1 - rho**2) * noise[row + 1]
    return data.assign(y=latent > noise)


def population_values(situation: Situation) -> np.ndarray:
    """The population's values, from the exact marginal probabilities of two million rows."""
    even = replace(situation, raggedness=0)
    data = design(np.random.default_rng(0), even, 6 * (2_000_000 // 6 // situation.size))
    constant = 1 + situation.tau**2 + situation.period_sd**2 + situation.treatment_sd**2 / 4

    def predictor(rows: pd.DataFrame) -> np.ndarray:
        return fixed_part(situation, rows) / np.sqrt(
            constant + (situation.slope_sd * rows["x"]) ** 2
        )

    def risk(**changes: Any) -> float:
        return special.ndtr(predictor(data.assign(**changes))).mean()

    slope = (risk(x=data["x"] + 1e-4) - risk(x=data["x"] - 1e-4)) / 2e-4
    controls = special.ndtr(predictor(data))[data["treated"] == 0].mean()
    return np.array([controls, risk(treated=1), risk(treated=1) - risk(treated=0), slope])


def intervals(fit: pm.GLMMResults, **options: Any) -> np.ndarray:
    answers = (
        fit.pa_predict(by="treated", **options),
        fit.pa_predict(at={"treated": 1}, **options),
        fit.average_marginal_effects(["treated", "x"], **options),
    )
    figures = [each.figures() for each in answers]
    ends = np.hstack([[each["conf_low"], each["conf_high"]] for each in figures])
    return np.delete(ends, 1, axis=1)  # the prevalence is the control arm's


def one_data_set(situation: Situation, data: pd.DataFrame, truth: np.ndarray) -> dict[str, Any]:
    try:
        model = pm.glmm(f"y ~ treated + x + {situation.bars}", data)
        fit, trusting = model.fit(), model.fit(cov_type="nonrobust")
    except pm.ProbitmargError:
        return {"Refused": True}
    ends, model_ends = intervals(fit), intervals(trusting, covariates="fixed")
    covers, model_covers = ((low <= truth) & (truth <= high) for low, high in (ends, model_ends))
    widths = np.diff(intervals(fit, covariates="fixed"), axis=0) / np.diff(model_ends, axis=0)
    row = {"Refused": False, **dict(zip(ESTIMANDS, covers, strict=True)), "Width": widths.mean()}
    return row | {f"model {name}": x for name, x in zip(ESTIMANDS, model_covers, strict=True)}


def seeded(name: str, n_clusters: int) -> np.random.Generator:
    return np.random.default_rng([crc32(name.encode()), n_clusters])


def coverage(n_sets: int, name: str, n_clusters: int) -> dict[str, Any]:
    rng, situation = seeded(name, n_clusters), SITUATIONS[name]
    truth = population_values(situation)
    sets = (simulate(rng, situation, n_clusters) for _ in range(n_sets))
    means = (
        100
        * pd.DataFrame([one_data_set(situation, data, truth) for data in sets]).astype(float).mean()
    )
    model_based = means[[f"model {each}" for each in ESTIMANDS]]
    return {
        "Situation": name,
        "Clusters": n_clusters,
        **means[["Refused", *ESTIMANDS]],
        "Model-based": f"{model_based.min():.0f} to {model_based.max():.0f}",
        "Width": means["Width"],
    }


def size(n_sets: int, name: str, n_clusters: int) -> dict[str, Any]:
    """The joint test of a factor that has no effect. Refused tests count as not rejecting."""
    rng, situation, row = seeded(name, n_clusters), SITUATIONS[name], {}
    for factor, n_levels in N_LEVELS.items():
        pvalues = np.full(n_sets, np.nan)
        for at in range(n_sets):
            data = simulate(rng, situation, n_clusters)
            try:
                fit = pm.glmm(f"y ~ C({factor}) + x + {situation.bars}", data).fit()
                pvalues[at] = fit.average_marginal_effects(factor).joint_test().pvalue
            except pm.ProbitmargError:
                continue
        row[f"{n_levels - 1} {factor}"] = 100 * np.mean(pvalues < 0.05)
        row[f"Refused, {factor}"] = 100 * np.isnan(pvalues).mean()
    return {"Situation": name, "Clusters": n_clusters, **row}


def misses(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The target is 93 to 97 from 20 clusters, and at least 92 from 6."""
    table = pd.DataFrame(rows).melt(["Situation", "Clusters"], ESTIMANDS, "Estimand", "Coverage")
    value, clusters = table["Coverage"].round(1), table["Clusters"]
    missed = (clusters >= 20) & ~value.between(93, 97) | (clusters >= 6) & (value < 92)
    return table[missed].to_dict("records")


if __name__ == "__main__":
    n_sets = int(sys.argv[1]) if sys.argv[1:] else 1000
    names = sys.argv[2:] or list(SITUATIONS)
    settings = [(n_sets, name, each) for name in names for each in SITUATIONS[name].clusters]
    rows = in_parallel(coverage, settings)
    show(f"Coverage in percent, {n_sets:,} data sets per setting", rows, ".1f")
    show("Figures that miss the target", misses(rows), ".1f")
    tested = [
        name for name in ("right model", "ragged clusters", "slope, left out") if name in names
    ]
    settings = [(n_sets, name, each) for name in tested for each in (8, 12, 20, 50)]
    show(
        "Percent of true nulls rejected at 5%; the target is 7", in_parallel(size, settings), ".1f"
    )
