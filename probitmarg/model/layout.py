"""Where each kind of parameter stands in the vector of all of them."""

from dataclasses import dataclass

import numpy as np

from probitmarg.numerics.arrays import Array


@dataclass(frozen=True)
class Layout:
    """The coefficients, then the variance parameters.

    An ordinal outcome's thresholds are the last of the coefficients.
    """

    n_coefficients: int
    n_variances: int
    n_thresholds: int = 0

    @property
    def size(self) -> int:
        return self.n_coefficients + self.n_variances

    @property
    def coefficients(self) -> slice:
        return slice(0, self.n_coefficients)

    @property
    def fixed(self) -> slice:
        """The coefficients of η."""
        return slice(0, self.n_coefficients - self.n_thresholds)

    @property
    def thresholds(self) -> slice:
        return slice(self.fixed.stop, self.n_coefficients)

    @property
    def variances(self) -> slice:
        return slice(self.n_coefficients, self.size)

    def positions(self, part: slice) -> Array:
        return np.arange(self.size)[part]

    def join(self, coefficients: Array | float, variances: Array | float) -> Array:
        """All the parameters, along the last axis. A single number fills its part."""
        leading = np.broadcast_shapes(np.shape(coefficients)[:-1], np.shape(variances)[:-1])
        joined = np.empty((*leading, self.size))
        joined[..., self.coefficients], joined[..., self.variances] = coefficients, variances
        return joined
