"""An ordinal row as a predictor and a width.

P(y > k) = F(η − cut_k). So a row in a middle category has probability F(t + w/2) − F(t − w/2),
where t is η less the midpoint of its two thresholds, and w is the gap between them. An end category
has one threshold, and is a binary row with t = η − cut. Both t and w are linear in the parameters.
"""

import numpy as np

from probitmarg.model.links import LogConcaveLink
from probitmarg.numerics.arrays import Array


def midpoints(n_thresholds: int) -> Array:
    """Each category's share of each threshold, in its midpoint: shape (thresholds, categories)."""
    bounds = np.eye(n_thresholds, n_thresholds + 1) + np.eye(n_thresholds, n_thresholds + 1, 1)
    return bounds / bounds.sum(0)


def widths(n_thresholds: int) -> Array:
    """The same for its width, which counts as 0 at the ends."""
    signs = np.eye(n_thresholds, n_thresholds + 1) - np.eye(n_thresholds, n_thresholds + 1, 1)
    signs[:, [0, -1]] = 0
    return signs


def log_interval(link: LogConcaveLink, t: Array, width: Array) -> tuple[Array, Array]:
    """The log of a middle category's probability, from the nearer tail; and its slope in w."""
    upper, lower = t + width / 2, t - width / 2
    outer = np.where(t < 0, link.log_cdf(upper), link.log_sf(lower))
    inner = np.where(t < 0, link.log_cdf(lower), link.log_sf(upper))
    gap = np.minimum(inner - outer, -1e-300)
    near = np.where(t < 0, link.reversed_hazard(upper), link.hazard(lower))
    far = np.where(t < 0, link.reversed_hazard(lower), link.hazard(upper))
    share = -np.expm1(gap)
    return outer + np.log(share), (near + np.exp(gap) * far) / (2 * share)
