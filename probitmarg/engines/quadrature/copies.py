"""Clusters that are the same in every row, and so need to be integrated only once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from probitmarg.data.groupings import Grouping
from probitmarg.numerics.arrays import Array, Columns, Members

# These affect only the time.
_FEW_ROWS, _GLANCE, _MOST_DISTINCT = 1_000, 256, 0.85
_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


@dataclass(frozen=True)
class Copies:
    """The kind of each cluster. One of each kind is packed, under the kind's number."""

    kinds: Array  # (G,)

    @classmethod
    def find(cls, columns: Columns, clusters: Grouping) -> Copies | None:
        """None unless many clusters repeat. The order of a cluster's rows does not matter.

        They are told apart by 64 bits, so among a million two are confused with chance 3e-8.
        """
        size, varying = len(clusters.codes), [each for each in columns if len(each) > 1]
        glances = (each[:: size // _GLANCE] for each in varying)
        if size < _FEW_ROWS or any(len(np.unique(x)) > 0.95 * len(x) for x in glances):
            return None
        keys, totals = np.ones(size, np.uint64), np.zeros(clusters.size, np.uint64)
        for column in varying:
            keys ^= np.asarray(column, float).view(np.uint64)
            for _ in range(2):
                keys ^= keys >> _HALF
                keys *= _ODD
        np.add.at(totals, clusters.codes, keys ^ (keys >> _HALF))
        kinds, distinct = pd.factorize(totals)
        return cls(kinds) if len(distinct) <= _MOST_DISTINCT * clusters.size else None

    @cached_property
    def members(self) -> Members:
        return Members(self.kinds)

    def packed(self, codes: Array) -> Array:
        """For each row, its cluster's kind if that cluster is the first of it; otherwise −1."""
        numbers = np.full(len(self.kinds), -1)
        numbers[self.members.order[self.members.starts]] = np.arange(len(self.members.starts))
        return numbers[codes]
