"""The same averages under the other way to weight clusters, which tables show where it matters."""

from typing import NamedTuple

import numpy as np

from probitmarg.numerics.arrays import Array

_MATERIAL = 0.5  # standard errors: a bias this large takes 95% coverage down to 92%


class Alternative(NamedTuple):
    estimate: Array
    balanced: bool  # whether it is these that give each cluster the same weight

    @property
    def name(self) -> str:
        return "over_clusters" if self.balanced else "over_rows"

    def differs_from(self, estimate: Array, std_error: Array) -> bool:
        return bool((np.abs(self.estimate - estimate) > _MATERIAL * std_error + 1e-9).any())

    def note(self, place: str) -> str:
        meaning = "weights each cluster by its size, as the default does"
        if self.balanced:
            meaning = 'gives each cluster the same weight, as balance="clusters" does'
        return f"Large clusters differ from small ones here: {place} {meaning}."
