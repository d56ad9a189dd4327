"""How fine a rule each partition needs."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from probitmarg.engines.propagation.correction import Integrals, tasks
from probitmarg.engines.propagation.partitions import Partition
from probitmarg.engines.propagation.sites import Sweep
from probitmarg.numerics.arrays import Array
from probitmarg.numerics.runtime import map_in_order
from probitmarg.numerics.spheres import n_levels, spherical_rule

# In standard errors, by the number of dimensions: nodes are cheap in one, and dear in three or
# more.
_BOUNDS = {1: 0.0015, 2: 0.005, 3: 0.02}
_VALUE_WEIGHT = 2  # with 100 sets, the log-likelihood is then held to 0.015 in one dimension
_LEAST_UNKNOWN = 0.25  # the other parameters move the rows too
_SAMPLE_ROWS = 6_000


@dataclass(frozen=True)
class Choice:
    """A partition's rule, and what the next finer one would change."""

    level: int | None = None  # None if the whole correction is too small to matter
    shift: float = 0.0  # of a variance, in standard errors
    gain: float = 0.0  # in the log-likelihood

    def n_nodes(self, partition: Partition) -> int:
        return 0 if self.level is None else len(spherical_rule(self.level, partition.dimension)[1])


def choose(sweep: Sweep, partition: Partition, least: int | None, rough: bool = False) -> Choice:
    """The first level, from `least`, that the next one confirms. A `rough` solver needs less.

    The test is on the slope in the log of the effects' scale. Chance gives that slope a variance
    of about 1 for each set whose effects are well known, and less for the others.
    """
    sample, bound = (
        partition.sample(_SAMPLE_ROWS // partition.dimension),
        _BOUNDS[3 if rough else min(partition.dimension, 3)],
    )

    def sums(level: int) -> Array:
        parts = map_in_order(partial(_figures, sweep, sample, level), list(tasks(sample, level)))
        return sum(parts, np.zeros(3)) * partition.size / sample.size

    level = least
    current = np.zeros(3) if level is None else sums(level)
    shift = gain = 0.0
    for finer in range(0 if level is None else level + 1, n_levels(partition.dimension)):
        following = sums(finer)
        gain, in_scale, _ = following - current
        shift = max(abs(in_scale), _VALUE_WEIGHT * abs(gain)) / np.sqrt(following[2] + 1)
        if shift < bound:
            break
        level, current, gain = finer, following, 0.0
    return Choice(level, float(shift), float(gain))


def finer(partition: Partition, level: int | None) -> int:
    """A level beyond this one, where nodes are cheap."""
    steps = {1: 2, 2: 2, 3: 1}.get(partition.dimension, 0)
    return min(0 if level is None else level + steps, n_levels(partition.dimension) - 1)


def _figures(sweep: Sweep, partition: Partition, level: int, sets: slice) -> Array:
    """The correction, its slope in the log of the effects' scale, and that slope's variance."""
    found, integrals = sweep.approximation, Integrals(sweep, partition, sets, level)
    slopes, rows, loadings = integrals.slopes(), integrals.rows, integrals.loadings
    # The share of each set's prior variance that its rows remove, summed over dimensions.
    learned = integrals.sets.sum(found.weights[rows] * (loadings**2).sum(0))
    in_scale = slopes.in_mean * (found.mean[rows] - found.setting.eta[rows])
    in_scale += 2 * slopes.in_variance * sweep.variance[rows] + (slopes.in_loadings * loadings).sum(
        0
    )
    # Only what the rows leave unknown follows the prior.
    unknown = (1 - learned / partition.dimension).clip(_LEAST_UNKNOWN)
    known = learned.clip(max=1)
    return np.array([slopes.values.sum(), unknown @ integrals.sets.sum(in_scale), known @ known])
