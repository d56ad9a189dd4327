"""Whether the random effects are normal, by the gradient function and a score test."""

import numpy as np
import pandas as pd

from probitmarg.diagnostics.added import CROSSED
from probitmarg.engines.base import Solution
from probitmarg.inference.hypotheses import Test
from probitmarg.numerics.arrays import Array, sum_by

_HYPOTHESIS = "the random effects are normal"
# For each effect. Of normal samples, the test rejected 33% and 15% with one effect in 12 and 20
# clusters, and 38% with three in 40.
_LEAST_CLUSTERS = 30
# With several effects, some blend of the waves hardly varies in the sample. This floor on its
# standard deviation keeps it from deciding the test.
_LEAST_SPREAD = 0.07
_FREQUENCY = 2.0  # the waves then change sign about where the cubic and the quartic do
_GRID = np.linspace(-2.5, 2.5, 41)  # standard deviations, which hold 99% of the clusters


def normality_test(solution: Solution) -> Test:
    """A score test against densities φ(u)(1 + a sin ωu + b cos ωu), for skewness and for shape.

    These waves are bounded. With the usual cubic and quartic, a few clusters decide the estimated
    variance, and the test rejects far too often.
    """
    problem = solution.problem
    if not problem.has_units:
        return Test.not_applicable(_HYPOTHESIS, CROSSED)
    active, n_clusters = (
        np.flatnonzero(solution.theta[problem.random.sigma.diagonal]),
        problem.units.size,
    )
    if not len(active):
        return Test.not_applicable(_HYPOTHESIS, "their variance is 0")
    if n_clusters < max(
        _LEAST_CLUSTERS * len(active), 2 * (len(solution.params) + 2 * len(active))
    ):
        return Test.not_applicable(_HYPOTHESIS, "there are too few clusters")
    waves, scores = _wave_scores(solution)[:, active].reshape(-1, n_clusters), solution.scores
    unexplained = (
        waves - np.linalg.lstsq(scores @ scores.T, scores @ waves.T, rcond=1e-10)[0].T @ scores
    )
    variances, axes = np.linalg.eigh(unexplained @ unexplained.T)
    informative = variances > 1e-7 * n_clusters
    if not informative.any():
        return Test.not_applicable(_HYPOTHESIS, "these clusters say nothing about their shape")
    if len(active) > 1:
        variances += _LEAST_SPREAD**2 * n_clusters
    # The share of a column of ones that the waves explain, as Hotelling's T² on what is left.
    explained = ((unexplained.sum(1) @ axes)[informative] ** 2 / variances[informative]).sum()
    wishart_df = n_clusters - len(scores) - 1
    statistic = wishart_df * explained / max(n_clusters - explained, 1e-9)
    return Test.hotelling(_HYPOTHESIS, float(statistic), int(informative.sum()), wishart_df)


def _wave_scores(solution: Solution) -> Array:
    """Posterior means of the two waves, less their prior means, summed by unit: (2, q, units)."""
    random, units = solution.problem.random, solution.problem.units

    def waves(effects: Array) -> Array:
        angle = (_FREQUENCY * effects).astype(np.float32)  # much quicker, and ample for a test
        return np.array([np.sin(angle), np.cos(angle) - float(np.exp(-(_FREQUENCY**2) / 2))])

    means = solution.posterior.expectations(waves, standard=True)
    pairs = zip(means, random.grouping_of_each_effect, strict=True)
    return np.stack([sum_by(units.codes[x.examples], each, units.size) for each, x in pairs], 1)


def gradient_function(solution: Solution) -> pd.DataFrame:
    """The mean over clusters of L(b)/L, which is 1 at every b if the distribution is right."""
    deviation, n_clusters = solution.factor[0, 0], solution.problem.random.outermost.size
    parts = solution.posterior.likelihood_ratios(np.sign(deviation) * _GRID)
    mean, square = np.sum([(each.sum(1), (each**2).sum(1)) for each in parts], 0) / n_clusters
    margin = 1.96 * np.sqrt((square - mean**2).clip(0) / n_clusters)
    effect = _GRID * abs(deviation)
    ends = {"conf_low": (mean - margin).clip(0), "conf_high": mean + margin}
    return pd.DataFrame({"effect": effect, "estimate": mean, **ends})
