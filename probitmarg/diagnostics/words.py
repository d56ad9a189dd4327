"""The finding of each check in a sentence, with the next step."""

from dataclasses import replace

import numpy as np
import pandas as pd

from probitmarg.diagnostics.slopes import Slope
from probitmarg.errors import listing
from probitmarg.estimands.labels import OUTCOME
from probitmarg.inference.hypotheses import Test
from probitmarg.numerics.arrays import Array
from probitmarg.report.text import label, p_clause

ERRORS_AGREE = "Standard errors: the model-based and the sandwich ones agree well enough."
_LEVEL = 0.05


def on_lagged(names: list[str]) -> str:
    return (
        f"Calibration: not tested, because {listing(names)} is an earlier outcome, "
        "which is meant to depend on the random effect. Do not add its cluster mean. If "
        "the process began before the data did, add each cluster's first outcome to the "
        "model."
    )


def on_calibration(tables: list[pd.DataFrame]) -> str:
    table = min(tables, key=lambda each: each["p_value"].min())
    worst = table.loc[table["p_value"].idxmin()]
    pvalue = min(1.0, worst["p_value"] * sum(map(len, tables)))
    if pvalue >= _LEVEL:
        checked = ", ".join(each.columns[0] for each in tables)
        return f"Calibration: no sign of misfit, by bins of {checked} ({p_clause(pvalue)})."
    category = f" in category {label(worst.iloc[1])}" if table.columns[1] == OUTCOME else ""
    return (
        f"Calibration: where {table.columns[0]} is {label(worst.iloc[0])}, the model predicts "
        f"{worst['predicted']:.1%}{category} but {worst['observed']:.1%} is observed "
        f"({p_clause(pvalue)}, allowing for all bins). Try a spline, an interaction or another "
        "link."
    )


def on_influence(frame: pd.DataFrame, errors: Array, unit_name: str, kind: str) -> str:
    moves = np.abs(frame.to_numpy()[:, :-1]) / np.where(errors > 0, errors, np.inf)
    cluster, term = np.unravel_index(moves.argmax(), moves.shape)
    largest = (
        f"leaving out {unit_name} {label(frame.index[cluster])} moves "
        f"{frame.columns[term]} by {moves.max():.2f} standard errors"
    )
    if moves.max() < 1:
        return f"Influence: no single {kind} decides the result. At most, {largest}."
    return f"Influence: {largest}. Check its data, and report the fit without it too."


def on_exogeneity(test: Test, names: list[str]) -> str:
    return _finding(
        "Independence",
        test,
        "no sign that the random intercept depends on the covariates",
        "the random intercept depends on the covariates, which biases their effects",
        f"Refit with cluster_means={names!r}.",
    )


def on_size(outcome: Test, effects: Test) -> str:
    tests = [test for test in (outcome, effects) if not np.isnan(test.pvalue)] or [outcome]
    worst = min(tests, key=lambda test: test.pvalue)
    return _finding(
        "Cluster size",
        replace(worst, pvalue=np.minimum(worst.pvalue * len(tests), 1)),
        "no sign that it predicts the outcome or the effects",
        f"it predicts the {'outcome' if worst is outcome else 'effects'}",
        "Averages over rows and over clusters then differ, and the fit's are a blend of the "
        "two. Add the size to the model, and choose between them with balance=. If the size "
        "comes from dropout, leave it out, and use balance='clusters'.",
    )


def on_normality(test: Test) -> str:
    return _finding(
        "Normality",
        test,
        "no sign that the random effects are not normal",
        "the random effects do not look normal",
        "Check with pm.compare_gee whether that changes the population average.",
    )


def on_thresholds(test: Test, column: str) -> str:
    return _finding(
        "Thresholds",
        test,
        "no sign that a coefficient differs between them",
        f"the coefficient of {column} differs between them",
        "Try another link, or fit each split of the outcome as a binary one.",
    )


def on_slopes(test: Test, slope: Slope | None) -> str:
    found = (
        ""
        if slope is None
        else f"the effect of {slope.column.name} varies by {slope.grouping.name}"
    )
    return _finding(
        "Slopes",
        test,
        "no sign that an effect varies between clusters more than the model allows",
        found,
        "Its standard error is then too small. Add it to the bar term of those clusters.",
    )


def _finding(check: str, test: Test, passed: str, failed: str, remedy: str) -> str:
    if np.isnan(test.pvalue):
        return f"{check}: not tested, because {test.method}."
    if test.pvalue >= _LEVEL:
        return f"{check}: {passed} ({p_clause(test.pvalue)})."
    return f"{check}: {failed} ({p_clause(test.pvalue)}). {remedy}"
