"""Simulated panels, clocks and tables for the benchmarks."""

import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import joblib
import numpy as np
import pandas as pd
from tabulate import tabulate

NOISE = {
    "probit": np.random.Generator.normal,
    "logit": np.random.Generator.logistic,
    "cloglog": lambda rng, size: -rng.gumbel(size=size),
}


def cluster_numbers(rng: np.random.Generator, n_rows: int, shape: str) -> np.ndarray:
    if shape == "ragged":
        sizes = np.ceil(rng.lognormal(1.5, 1, n_rows)).astype(int)
        return np.searchsorted(np.cumsum(sizes), np.arange(n_rows), side="right")
    return np.arange(n_rows) // {"pairs": 2, "tens": 10, "huge": n_rows // 20}[shape]


def simulate(
    n_rows: int,
    n_columns: int = 8,
    shape: str = "tens",
    link: str = "probit",
    slope_sd: float = 0.0,
    outer_sd: float = 0.0,
    seed: int = 20,
) -> tuple[pd.DataFrame, str]:
    """A panel with τ = 1 and an intercept among its columns; and its fixed-effects formula."""
    rng = np.random.default_rng(seed)
    g = cluster_numbers(rng, n_rows, shape)
    intercept, slope, outer, arm = rng.normal(size=(4, g[-1] + 1))
    columns = {f"x{j}": rng.normal(size=n_rows) for j in range(1, n_columns - 1)}
    columns["arm"] = (arm[g] > 0).astype(float)
    eta = intercept[g] + slope_sd * slope[g] * columns["x1"] + outer_sd * outer[g // 10] - 0.4
    for column in columns.values():
        eta += rng.normal(0, 0.8 / np.sqrt(n_columns)) * column
    y = (eta > NOISE[link](rng, size=n_rows)).astype(int)
    data = pd.DataFrame({"y": y, **columns, "g": g, "site": g // 10})
    return data, "y ~ " + " + ".join(columns)


def discrete_panel(n_rows: int, seed: int = 3) -> tuple[pd.DataFrame, str]:
    """Five visits, two arms and two sexes, so that many clusters are the same."""
    rng = np.random.default_rng(seed)
    g, visit = np.divmod(np.arange(n_rows), 5)
    arm, sex = rng.integers(2, size=(2, g[-1] + 1))[:, g]
    latent = -0.5 + 0.2 * visit - 0.1 * arm * visit + 0.3 * sex + rng.normal(size=n_rows)[g]
    y = 1 * (latent > rng.normal(size=n_rows))
    return pd.DataFrame(
        {"y": y, "visit": visit, "arm": arm, "sex": sex, "g": g}
    ), "y ~ arm * visit + sex"


def with_text(data: pd.DataFrame) -> pd.DataFrame:
    rng = np.random.default_rng(1)
    regions = ["north", "south", "east", "west", "centre"]
    return data.assign(
        region=rng.choice(regions, len(data)), job=rng.choice(["no", "yes"], len(data))
    )


def seconds(
    work: Callable[[], Any], prepare: Callable[[], Any] | None = None, most: float = 2
) -> float:
    """The best of up to seven runs, within about `most` seconds. `prepare` gives work its input."""
    times: list[float] = []
    while len(times) < 7 and sum(times) < most:
        arguments = [prepare()] if prepare else []
        start = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes(work: Callable[[], Any], prepare: Callable[[], Any] | None = None) -> float:
    """The most memory that the work holds at once, beyond what it was given."""
    arguments = [prepare()] if prepare else []
    tracemalloc.start()
    work(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def in_parallel(work: Callable[..., Any], settings: Iterable[Sequence[Any]]) -> list[Any]:
    return joblib.Parallel(-1)(joblib.delayed(work)(*setting) for setting in settings)


def show(title: str, rows: Iterable[dict[str, Any]], digits: str = ".3g") -> None:
    print(f"\n{title}\n\n{tabulate(list(rows), 'keys', 'pipe', floatfmt=digits)}", flush=True)
