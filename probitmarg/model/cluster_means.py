"""Cluster means as extra predictors, which lets the random intercept depend on covariates."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from probitmarg.data.frames import Frame
from probitmarg.data.groupings import Grouping
from probitmarg.data.rows import Column, Part, Rows, require_size
from probitmarg.data.sample import Sample, complete_rows
from probitmarg.data.spellings import label_of
from probitmarg.data.values import categorize
from probitmarg.data.variables import Variable
from probitmarg.errors import ProbitmargError, listing
from probitmarg.model.identification import without_dependent
from probitmarg.numerics.arrays import Array


@dataclass(frozen=True)
class ClusterMeans:
    """The means of some columns in each fitted cluster, and their values for new data."""

    grouping: Grouping
    variables: Collection[str]
    rows: Rows
    columns: list[Column]  # each named for its mean
    means: dict[str, Array]

    def __call__(self, frame: Frame) -> Mapping[str, Array]:
        """Known clusters keep their means. New ones get the means of their rows in the frame."""
        if not all(key.name in frame for key in self.grouping.keys):
            raise ProbitmargError(
                f"The fit has cluster means, so new data need the column {self.grouping.name!r}, "
                f"or the columns {listing(self.means)}."
            )
        clusters = self.grouping.locate(frame)
        means = {name: mean[clusters] for name, mean in self.means.items()}
        if (new := clusters < 0).any():
            keys = [categorize(frame.column(x.name), identifiers=True) for x in self.grouping.keys]
            for column in self.columns:
                values = pd.Series(self._on(frame, column))
                means[column.name][new] = values.groupby(keys, observed=True).transform("mean")[new]
        return means

    def _on(self, frame: Frame, column: Column) -> Array:
        design = self.rows.design
        used = {index: design.factors[index] for index, _ in column.parts}
        variables = [design.variables[name] for each in used.values() for name in each.variables]
        values = {each.name: each.conform(frame.column(each.name)) for each in variables}
        kept = complete_rows(values.items(), len(frame), "drop")
        rows = slice(None) if kept is None else kept
        values = {each.name: each.complete(values[each.name][rows]) for each in variables}
        coded = {index: factor.evaluate(values) for index, factor in used.items()}
        result = np.full(len(frame), np.nan)
        result[rows] = self.rows.overriding(coded).build(column)
        return result


def with_cluster_means(sample: Sample, grouping: Grouping, names: Any) -> Sample:
    """The sample with the cluster mean of each column that varies through these variables alone.

    In x:arm only x varies within clusters, so the mean is mean(x):arm, and still follows the arm.
    """
    rows, design = sample.rows, sample.rows.design
    names = list(names) if pd.api.types.is_list_like(names) else [names]
    chosen = {design.variable(name).name for name in names}
    weights = np.ones(rows.size) if sample.weights is None else sample.weights
    totals = np.bincount(grouping.codes, weights)
    products = _products(rows, grouping, chosen)
    require_size(rows.size, len(design.fixed) + sum(map(len, products.values())))
    columns, means, added = [], {}, []
    for parts, multipliers in products.items():
        column = Column(f"mean({_name(rows, parts)})", parts)
        means[column.name] = np.bincount(grouping.codes, weights * rows.build(column)) / totals
        columns.append(column)
        variable = Variable(column.name, means[column.name][grouping.codes], held=True)
        named = [":".join(filter(None, [column.name, _name(rows, x)])) for x in multipliers]
        added.append((variable, list(map(Column, named, multipliers, strict=True))))
    wider = without_dependent(rows.extended(added), keep=len(design.fixed))
    used = {
        index for column in wider.design.fixed[len(design.fixed) :] for index, _ in column.parts
    }
    kept = [each for index, each in enumerate(columns, len(design.factors)) if index in used]
    if idle := chosen - {
        x for each in kept for at, _ in each.parts for x in design.factors[at].variables
    }:
        raise ProbitmargError(
            f"The cluster means of {listing(sorted(idle))} add nothing to the model: they are "
            "collinear with its columns. They need a fixed effect that varies both within and "
            "between clusters."
        )
    return replace(sample, rows=wider, derive=ClusterMeans(grouping, chosen, rows, columns, means))


def varying_variables(rows: Rows, grouping: Grouping) -> set[str]:
    """Those that change within some cluster."""
    return {
        name
        for name, each in rows.design.variables.items()
        if not grouping.is_constant(each.fitted if each.levels is None else each.fitted.codes)
    }


def _products(
    rows: Rows, grouping: Grouping, chosen: Collection[str]
) -> dict[tuple[Part, ...], list[tuple[Part, ...]]]:
    """Each varying product whose mean is wanted, with the constant parts that multiply it."""
    varying, products = varying_variables(rows, grouping), {}  # type: ignore[var-annotated]
    moving = [varying.intersection(factor.variables) for factor in rows.design.factors]
    for column in rows.design.fixed:
        within = tuple(part for part in column.parts if moving[part[0]])
        if within and all(moving[index].issubset(chosen) for index, _ in within):
            between = tuple(part for part in column.parts if part not in within)
            products.setdefault(within, []).append(between)
    return products


def _name(rows: Rows, parts: tuple[Part, ...]) -> str:
    names = []
    for index, which in parts:
        factor = rows.design.factors[index]
        name = factor.expression.sole or factor.expression.code
        if isinstance(which, int):
            names.append(f"{name}[{which}]" if len(rows.coded[index]) > 1 else name)
        else:
            assert factor.levels is not None
            level = np.flatnonzero(which)
            code = (
                label_of(factor.levels[level[0]])
                if len(level) == 1
                else ", ".join(map("{:.3g}".format, which))
            )
            names.append(f"{name}[{code}]")
    return ":".join(names)
