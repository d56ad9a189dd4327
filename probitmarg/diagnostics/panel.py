"""The diagnostic checks as one panel of figures."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from probitmarg.estimands.labels import OUTCOME
from probitmarg.report import plots

_N_NAMED = 3  # of the most influential units


def draw_panel(drawings: Sequence[Callable[[Any], None]], axes: Any) -> Any:
    """Four panels make a square, and fewer a row."""
    if axes is None:
        rows, columns = (2, 2) if len(drawings) == 4 else (1, len(drawings))
        size = (5 * columns, 3.8 * rows)
        _, axes = plots.pyplot().subplots(
            rows, columns, figsize=size, layout="constrained", squeeze=False
        )
    for ax, drawing in zip(np.ravel(axes), drawings, strict=False):
        ax.spines[["top", "right"]].set_visible(False)
        drawing(ax)
    return axes


def draw_calibration(table: pd.DataFrame, event: str, ax: Any) -> None:
    ax.axline((table["predicted"].mean(),) * 2, slope=1, color=plots.GREY, linewidth=0.8)
    is_ordinal, handles = table.columns[1] == OUTCOME, []
    parts = table.groupby(table.iloc[:, 1], sort=False) if is_ordinal else [("", table)]
    for (name, part), colour in zip(parts, cycle(plots.COLOURS), strict=False):
        margin, name = 1.96 * part["std_error"], plots.literal(name)
        handles.append(
            ax.errorbar(
                part["predicted"], part["observed"], margin, fmt="o", color=colour, label=name
            )
        )
    if is_ordinal:
        plots.legend(ax, handles)
    plots.name_axes(ax, f"Predicted probability of {event}", "Observed proportion")
    ax.set_title("Calibration")


def draw_influence(distance: pd.Series, unit_name: str, ax: Any) -> None:
    ax.plot(distance.to_numpy(), ".", color=plots.COLOURS[0], rasterized=len(distance) > 5000)
    for at in np.argsort(distance.to_numpy())[-_N_NAMED:]:
        name = plots.literal(distance.index[at])
        ax.annotate(name, (at, distance.iloc[at]), (4, 0), textcoords="offset points", va="center")
    plots.name_axes(ax, f"{unit_name}, in order", "Cook's distance")
    ax.set_title("Influence")


def draw_gradient(table: pd.DataFrame | None, grouping: str, ax: Any) -> None:
    ax.set_title("Normality: should stay near 1")
    if table is None:
        ax.text(
            0.5,
            0.5,
            "The gradient function needs one random\neffect, with a variance above 0.",
            ha="center",
            transform=ax.transAxes,
        )
        ax.set_axis_off()
        return
    plots.curves(ax, table, "effect", [])
    ax.axhline(1, color=plots.GREY, linewidth=0.8)
    plots.name_axes(ax, f"Random effect of {grouping}", "Gradient function")


def draw_errors(table: pd.DataFrame, ax: Any) -> None:
    table = table.head(plots.MAX_FOREST_ROWS)
    ratio = table["ratio"]
    bars = table.assign(estimate=ratio, conf_low=ratio.clip(upper=1), conf_high=ratio.clip(lower=1))
    plots.forest(ax, bars, list(table["term"]))
    ax.axvline(1, color=plots.GREY, linewidth=0.8)
    ax.set(xlabel="Sandwich over model-based", title="Standard errors")
