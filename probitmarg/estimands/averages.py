"""Weighted means over rows, and how they would differ in another sample of units."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from probitmarg.data.units import Units
from probitmarg.estimands.readings import Reading
from probitmarg.inference.leverage import MOST_LEVERAGE
from probitmarg.numerics.arrays import ONE, Array, pick


@dataclass(frozen=True)
class Cells:
    """The rows that share both a group and a unit, in order of group and then unit."""

    codes: Array  # (rows,)
    group: Array  # (cells,)
    unit: Array  # (cells,)
    scale: Array  # (cells,): makes up for deviations being taken from an estimated mean
    df: Array  # (groups,): the effective number of units, less one
    n_units: int

    def matrix(self, deviations: Array) -> sparse.csr_array:
        """One deviation per cell, as a matrix of groups by units."""
        starts = np.searchsorted(self.group, np.arange(len(self.df) + 1))
        shape = (len(self.df), self.n_units)
        return sparse.csr_array((deviations * self.scale, self.unit, starts), shape)


@dataclass(frozen=True)
class Averages:
    """Weighted means over all rows, or within groups of them."""

    shares: Array  # each row's share of its group; a single value if all are equal
    size: int
    groups: Array | None = None
    n_groups: int = 1
    strata: Array | None = None  # parts of groups whose total share is the same in any sample
    cells: Cells | None = None  # if the rows are taken as sampled
    reading: Reading | None = None  # what is averaged, if the outcome is ordinal

    @classmethod
    def weighted(cls, weights: Array | None, size: int, groups: Array | None = None) -> Averages:
        if groups is None:
            return cls(ONE / size if weights is None else weights / weights.sum(), size)
        weights = np.ones(size) if weights is None else weights
        totals = np.bincount(groups, weights)
        return cls(weights / totals[groups], size, groups, len(totals))

    def balanced(self, codes: Array, stratified: bool = False) -> Averages:
        """With the same total share for each code within each group.

        Clusters are sampled, but the combinations of factors are `stratified`: any sample has all.
        """
        parts = codes if self.groups is None else pd.factorize(self._crossed(codes))[0]
        shares = np.broadcast_to(self.shares, self.size)
        weights = shares / np.maximum(np.bincount(parts, shares), 1e-300)[parts]
        averages = Averages.weighted(weights, self.size, self.groups)
        return replace(averages, strata=parts) if stratified else averages

    def sampled_from(self, units: Units, corrected: bool) -> Averages:
        """Ready to give deviations. A unit's share of a mean is its leverage on it."""
        keys = self._crossed(units.codes, units.size)
        codes, found = keys, np.arange(self.n_groups * units.size)
        if len(found) > 2 * self.size:
            codes, found = pd.factorize(keys, sort=True)
        group, unit = np.divmod(found, units.size)
        copies = ONE if units.copies is None else np.maximum(units.copies[unit], 1e-300)
        share = np.bincount(codes, np.broadcast_to(self.shares, self.size), len(found)) / copies
        inflation = pick(units.inflation, unit)
        if corrected:
            inflation = 1 / (1 - np.minimum(share, MOST_LEVERAGE))
        df = np.maximum(1 / np.bincount(group, copies * share**2) - 1, 1)
        if units.strata is not None:
            df[:] = units.df
        scale = np.sqrt(inflation / copies)
        return replace(self, cells=Cells(codes, group, unit, scale, df, units.size))

    def redrawn(self, times: Array) -> Averages:
        """With each row counted this many times. A part that was not drawn stays as it is."""
        shares = self.shares * times
        parts = self._parts
        if parts is None:
            return replace(self, shares=shares / shares.sum()) if shares.any() else self
        before, after = np.bincount(parts, self.shares), np.bincount(parts, shares)
        scaled = shares * (before / np.maximum(after, 1e-300))[parts]
        return replace(self, shares=np.where(after[parts] > 0, scaled, self.shares))

    def of(self, values: Array) -> Array:
        return self.against([ONE], values)[:, 0]

    def against(self, columns: Iterable[Array], values: Array) -> Array:
        """The mean of each column times the values: shape (groups, columns)."""
        weighted = self.shares * values
        if self.groups is not None:
            total = np.bincount(self.groups, weighted, self.n_groups)
            means = [
                total * c if len(c) == 1 else np.bincount(self.groups, weighted * c, self.n_groups)
                for c in columns
            ]
        else:
            weighted = np.broadcast_to(weighted, self.size)
            total = weighted.sum()
            # einsum, unlike BLAS, is also quick on the strided columns of a user's frame.
            means = [
                total * c[0] if len(c) == 1 else np.einsum("i,i", weighted, c) for c in columns
            ]
        return np.reshape(means, (-1, self.n_groups)).T

    def deviations(self, values: Array) -> Array:
        """What each cell's rows add to their group's mean, beyond their share of it."""
        assert self.cells is not None
        if len(values) == 1:
            return np.zeros(len(self.cells.unit))
        if (parts := self._parts) is None:
            centre = self.of(values)
        else:
            totals = np.maximum(np.bincount(parts, self.shares), 1e-300)
            centre = (np.bincount(parts, self.shares * values) / totals)[parts]
        return np.bincount(self.cells.codes, self.shares * (values - centre), len(self.cells.unit))

    @property
    def _parts(self) -> Array | None:
        return self.groups if self.strata is None else self.strata

    def _crossed(self, codes: Array, n_codes: int | None = None) -> Array:
        if self.groups is None:
            return codes
        return self.groups * (n_codes or int(codes.max()) + 1) + codes
