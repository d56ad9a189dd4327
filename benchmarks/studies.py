"""Surveys, imputed data and sparse cells. Give a number of data sets, and any sections."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import probitmarg as pm
from benchmarks.tools import in_parallel, seconds, show, simulate

Rows = Iterator[dict[str, Any]]
INTERCEPT, EFFECT, SLOPE, TAU = -0.6, 0.5, 0.4, 0.6
ESTIMANDS = ["Prevalence", "Difference", "Slope"]


def population(rng: np.random.Generator, n_clusters: int, size: int) -> pd.DataFrame:
    g = np.arange(n_clusters).repeat(size)
    x, noise = rng.normal(size=(2, len(g)))
    treated, b = rng.integers(2, size=len(g)), TAU * rng.normal(size=n_clusters)[g]
    latent = INTERCEPT + EFFECT * treated + SLOPE * x + b + noise
    return pd.DataFrame({"g": g, "x": x, "treated": treated, "b": b, "y": 1 * (latent > 0)})


def true_values() -> np.ndarray:
    spread = np.sqrt(1 + TAU**2 + SLOPE**2)
    z = (INTERCEPT + EFFECT * np.arange(2)) / spread
    risks, densities = special.ndtr(z), np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    return np.array([risks.mean(), risks[1] - risks[0], SLOPE / spread * densities.mean()])


def covers(fit: pm.Results) -> np.ndarray:
    answers = fit.pa_predict(average=True), fit.average_marginal_effects(["treated", "x"])
    low, high = np.vstack([each.conf_int().iloc[:, -2:] for each in answers]).T
    return (low <= true_values()) & (true_values() <= high)


def two_stage(rng: np.random.Generator, n_psus: int, take: int) -> pd.DataFrame:
    """Four strata. Clusters with a high effect, and people with the event, are taken more often."""
    data = population(rng, 20 * n_psus, 1)
    of_clusters, strata = np.where(data["b"] > 0, 2.0, 1.0), data["g"] % 4
    drawn = [
        rng.choice(rows, n_psus // 4, p=of_clusters[rows] / of_clusters[rows].sum())
        for rows in strata.groupby(strata).indices.values()
    ]
    chosen = data.iloc[np.concatenate(drawn)]
    rows = population(rng, len(chosen), 2 * take)
    b = chosen["b"].to_numpy()[rows["g"]]
    latent = INTERCEPT + EFFECT * rows["treated"] + SLOPE * rows["x"] + b + rng.normal(size=len(b))
    chance, cw = np.where(latent > 0, 0.7, 0.4), np.where(b > 0, 0.5, 1.0)
    rows = rows.assign(y=latent > 0, cw=cw, wt=cw / chance, stratum=rows["g"] // (n_psus // 4))
    return rows[rng.random(len(b)) < chance]


def surveys(n_sets: int, n_psus: int, take: int) -> list[dict[str, Any]]:
    rng, formula = np.random.default_rng([n_psus, take]), "y ~ treated + x"
    survey = pm.Survey("wt", strata="stratum", psu="g", cluster_weights="cw")
    models: dict[str, Callable[..., Any]] = {
        "glm": partial(pm.glm, survey=survey),
        "glmm": partial(pm.glmm, groups="g", survey=survey),
        "glmm, unweighted": partial(pm.glmm, groups="g"),
    }
    samples = (two_stage(rng, n_psus, take) for _ in range(n_sets))
    found = [[covers(model(formula, x).fit()) for model in models.values()] for x in samples]
    return [
        {
            "PSUs": n_psus,
            "Rows in each": take,
            "Fit": name,
            **dict(zip(ESTIMANDS, each, strict=True)),
        }
        for name, each in zip(models, 100 * np.mean(found, 0), strict=True)
    ]


def imputed(rng: np.random.Generator, data: pd.DataFrame) -> pd.DataFrame:
    """A proper draw of x, from its regression on the rest and their cluster means."""
    known = data["x"].notna().to_numpy()
    columns = data[["y", "treated"]].assign(one=1, mean=data.groupby("g")["y"].transform("mean"))
    design, x = columns.to_numpy(float), data["x"].to_numpy()
    beta, (squares,), *_ = np.linalg.lstsq(design[known], x[known], rcond=None)
    variance = squares / rng.chisquare(known.sum() - len(beta))
    beta = rng.multivariate_normal(beta, variance * np.linalg.inv(design[known].T @ design[known]))
    return data.assign(x=np.where(known, x, rng.normal(design @ beta, np.sqrt(variance))))


def imputation(n_sets: int, n_clusters: int, m: int) -> list[dict[str, Any]]:
    rng, found = np.random.default_rng([n_clusters, m]), []
    for _ in range(n_sets):
        data = population(rng, n_clusters, 8)
        data["x"] = data["x"].mask(
            rng.random(len(data)) < 0.15 + 0.3 * data["y"] + 0.1 * data["treated"]
        )
        sets = [data, *(imputed(rng, data) for _ in range(m))]
        fits = [pm.glmm("y ~ treated + x", each, "g").fit() for each in sets]
        found.append([covers(pm.pool(fits[1:])), covers(fits[0])])
    return [
        {"Clusters": n_clusters, "Fit": name, **dict(zip(ESTIMANDS, each, strict=True))}
        for name, each in zip(
            [f"{m} imputations", "complete rows"], 100 * np.mean(found, 0), strict=True
        )
    ]


def sparse_cells(
    n_sets: int, name: str, risks: tuple[float, float], n_rows: int, tau: float
) -> list[dict[str, Any]]:
    """A logit trial, in clusters of 10 if τ is above 0. The risks are the median cluster's."""
    rng, g = np.random.default_rng([n_rows, int(10 * tau)]), np.arange(n_rows) // 10
    treated, eta = g % 2, special.logit(risks)
    means = special.expit(eta[:, None] + tau * special.ndtri(np.arange(0.5, 4000) / 4000)).mean(1)
    truth, found = np.array([eta[1] - eta[0], means[1] - means[0]]), {None: [], "firth": []}
    for _ in range(n_sets):
        latent = eta[treated] + tau * rng.normal(size=n_rows)[g] + rng.logistic(size=n_rows)
        data = pd.DataFrame({"y": latent > 0, "treated": treated, "g": g})
        for penalty, results in found.items():
            model = partial(pm.glmm, groups="g") if tau else pm.glm
            try:
                fit = model("y ~ treated", data, link="logit", penalty=penalty).fit()
            except pm.ProbitmargError:
                continue
            answers = fit.conditional_coefs()["treated"], fit.average_marginal_effects()
            value, low, high = np.vstack(
                [x.summary_frame()[["estimate", "conf_low", "conf_high"]] for x in answers]
            ).T
            results.append([*(value - truth), *((low <= truth) & (truth <= high))])
    headings = ["Bias, log OR", "Bias, points", "Covers log OR", "Covers difference"]
    return [
        {
            "Situation": name,
            "Penalty": penalty or "none",
            "Refused": 100 - 100 * len(results) / n_sets,
        }
        | dict(zip(headings, np.mean(results, 0) * [1, 100, 100, 100], strict=True))
        for penalty, results in found.items()
    ]


def speed() -> Rows:
    for n_rows in (2_000, 100_000, 1_000_000):
        (data, formula), rng = simulate(n_rows), np.random.default_rng(0)
        cw = rng.lognormal(0, 0.5, n_rows)[data["g"]]
        data = data.assign(cw=cw, wt=cw * rng.lognormal(0, 0.7, n_rows), stratum=data["site"] % 5)
        design = pm.Survey("wt", strata="stratum", psu="site", cluster_weights="cw")
        for name, model, plain, survey in [
            ("glm, rows", pm.glm, {}, pm.Survey("wt", strata="stratum")),
            ("glm, PSUs", pm.glm, {"cluster": "site"}, design),
            ("glmm", partial(pm.glmm, groups="g"), {}, design),
        ]:
            times = [
                seconds(
                    partial(
                        lambda m, d, f, x: m(f, d, **x).fit().bse, model, data, formula, options
                    )
                )
                for options in (plain, {"survey": survey}, plain | {"penalty": "firth"})
            ]
            ratios = {"Survey": times[1] / times[0], "Penalty": times[2] / times[0]}
            yield {"Rows": f"{n_rows:,}", "Fit": name, "Plain, s": times[0], **ratios}


SECTIONS = {
    surveys: [(200, 20), (40, 40), (100, 40), (40, 10)],
    imputation: [(30, 10), (150, 10)],
    sparse_cells: [
        ("rare events", (0.04, 0.02), 400, 0),
        ("rare events, clustered", (0.04, 0.02), 400, 0.8),
        ("an arm often empty", (0.15, 0.01), 120, 0),
        ("an arm often empty, clustered", (0.12, 0.005), 200, 0.8),
        ("common events, clustered", (0.3, 0.5), 200, 0.8),
    ],
}

if __name__ == "__main__":
    n_sets, chosen = int(sys.argv[1]) if sys.argv[1:] else 2000, sys.argv[2:]
    for section, settings in SECTIONS.items():
        if section.__name__ in chosen or not chosen:
            tables = in_parallel(section, [(n_sets, *each) for each in settings])
            title = f"{section.__name__}: percent of {n_sets:,} sets; the target is 93 to 97"
            show(title, (row for table in tables for row in table), ".2f")
    if "speed" in chosen or not chosen:
        show("Times over the plain fit's; the target for a survey is 1.5", speed())
