"""The links: F with its derivatives and log tails, and the marginal mean that each implies."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from probitmarg.errors import require_choice
from probitmarg.model.mean import integrated_link_scale, integrated_mean
from probitmarg.numerics.arrays import Array

_ROOT_TWO_PI = np.sqrt(2 * np.pi)


class Link(ABC):
    """How the linear predictor becomes a probability."""

    name: str
    exponentiated = "Exponentiated coefficient"  # what exp β is
    family = "Binomial"  # whose likelihood is maximised
    latent_variance: float
    most_information = 1.0  # on η, from one trial: the maximum of F′²/(F(1 − F)) for a likelihood
    trapezoid_step = 0.5  # in η, for an integration error near 1e-12
    keeps_linearity = False  # whether F⁻¹(m) is a multiple of η, whatever the variance

    @abstractmethod
    def derivatives(self, eta: Array, order: int) -> Array:
        """F and its derivatives up to the given order (at most 4), along a new first axis."""

    @abstractmethod
    def inverse(self, probability: Array) -> Array:
        """F⁻¹."""

    def cdf(self, eta: Array) -> Array:
        return self.derivatives(eta, 0)[0]

    def mean(self, eta: Array, variance: Array, order: int) -> Array:
        """m(η, v) and its derivatives in η: shape (order + 1, rows)."""
        return self.derivatives(eta, order)

    def link_scale(self, eta: Array, variance: Array) -> Array:
        """F⁻¹(m) and its derivatives in η and in v: shape (3, rows)."""
        return np.array([eta, np.ones_like(eta), np.zeros_like(eta)])

    def mills_ratios(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        """m′/m and m′/(1 − m)."""
        mean, density = self.mean(eta, variance, 1)
        return density / mean, density / (1 - mean)


class Identity(Link):
    """The linear probability model."""

    name = "linear"
    latent_variance = 1.0

    def derivatives(self, eta: Array, order: int) -> Array:
        result = np.zeros((order + 1, *eta.shape))
        result[0], result[1:2] = eta, 1
        return result

    def inverse(self, probability: Array) -> Array:
        return probability


class Log(Link):
    """F = exp η, whose coefficients are log risk ratios. It can exceed 1."""

    exponentiated = "Risk ratio"
    latent_variance = 1.0

    def __init__(self, family: str) -> None:
        self.family, self.name = (
            family,
            "log-binomial" if family == "Binomial" else "modified Poisson",
        )

    def derivatives(self, eta: Array, order: int) -> Array:
        return np.stack([np.exp(np.minimum(eta, 700))] * (order + 1))

    def inverse(self, probability: Array) -> Array:
        return np.log(probability)


LOG_BINOMIAL, POISSON = Log("Binomial"), Log("Poisson")


class LogConcaveLink(Link):
    """A link that is a log-concave distribution function, so that it has a likelihood."""

    @abstractmethod
    def log_cdf(self, eta: Array) -> Array: ...

    @abstractmethod
    def from_log_cdf(self, log_probability: Array) -> Array: ...

    @abstractmethod
    def hazard(self, eta: Array) -> Array:
        """F′/(1 − F)."""

    # The next three hold for a symmetric link.
    def log_sf(self, eta: Array) -> Array:
        return self.log_cdf(-eta)

    def from_log_sf(self, log_probability: Array) -> Array:
        return -self.from_log_cdf(log_probability)

    def reversed_hazard(self, eta: Array) -> Array:
        """F′/F."""
        return self.hazard(-eta)

    def mean(self, eta: Array, variance: Array, order: int) -> Array:
        if not variance.any():
            return self.derivatives(eta, order)
        return integrated_mean(self, eta, variance, order)

    def link_scale(self, eta: Array, variance: Array) -> Array:
        if variance.any():
            return integrated_link_scale(self, eta, variance)
        curvature = self.density_slope(eta) / 2
        return np.array([eta, np.ones_like(eta), curvature])

    def mills_ratios(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        value, slope, _ = self.link_scale(eta, variance)
        return slope * self.reversed_hazard(value), slope * self.hazard(value)

    @abstractmethod
    def density_slope(self, eta: Array) -> Array:
        """F″/F′."""


class Probit(LogConcaveLink):
    """F = Φ. Its marginal mean is exactly Φ(η/√(1 + v))."""

    name = "probit"
    keeps_linearity = True
    latent_variance = 1.0
    most_information = 2 / np.pi

    def derivatives(self, eta: Array, order: int) -> Array:
        result = np.empty((order + 1, *eta.shape))
        result[0] = special.ndtr(eta)
        if order:
            result[1] = np.exp(-0.5 * eta * eta) / _ROOT_TWO_PI
        for k in range(2, order + 1):
            result[k] = -eta * result[k - 1] - (k - 2) * result[k - 2]
        return result

    def inverse(self, probability: Array) -> Array:
        return special.ndtri(probability)

    def log_cdf(self, eta: Array) -> Array:
        return special.log_ndtr(eta)

    def from_log_cdf(self, log_probability: Array) -> Array:
        return special.ndtri_exp(log_probability)

    def hazard(self, eta: Array) -> Array:
        return np.sqrt(2 / np.pi) / special.erfcx(eta / np.sqrt(2))

    def mean(self, eta: Array, variance: Array, order: int) -> Array:
        shrinkage = 1 / np.sqrt(1 + variance)
        result = self.derivatives(eta * shrinkage, order)
        for k in range(1, order + 1):
            result[k] *= shrinkage**k
        return result

    def link_scale(self, eta: Array, variance: Array) -> Array:
        shrinkage = 1 / np.sqrt(1 + variance)
        value = eta * shrinkage
        return np.array(np.broadcast_arrays(value, shrinkage, -value * shrinkage**2 / 2))

    def density_slope(self, eta: Array) -> Array:
        return -eta


class Logit(LogConcaveLink):
    """F = 1/(1 + exp(−η))."""

    name = "logit"
    exponentiated = "Odds ratio"
    latent_variance = np.pi**2 / 3
    most_information = 0.25

    def derivatives(self, eta: Array, order: int) -> Array:
        p = special.expit(eta)
        if order == 0:
            return p[None]
        q = special.expit(-eta)
        density = p * q
        result = [p, density, density * (q - p)]
        if order > 2:
            result += [density * (1 - 6 * density), result[2] * (1 - 12 * density)]
        return np.array(result[: order + 1])

    def inverse(self, probability: Array) -> Array:
        return special.logit(probability)

    def log_cdf(self, eta: Array) -> Array:
        return special.log_expit(eta)

    def from_log_cdf(self, log_probability: Array) -> Array:
        return log_probability - np.log(-np.expm1(log_probability))

    def hazard(self, eta: Array) -> Array:
        return special.expit(eta)

    def density_slope(self, eta: Array) -> Array:
        return -np.tanh(eta / 2)


class CLogLog(LogConcaveLink):
    """F = 1 − exp(−exp η), which SAS calls gompit."""

    name = "cloglog"
    exponentiated = "Hazard ratio"
    latent_variance = np.pi**2 / 6
    trapezoid_step = 0.25
    most_information = 0.648

    def derivatives(self, eta: Array, order: int) -> Array:
        t = np.exp(np.minimum(eta, 10))
        result = [-np.expm1(-t)]
        if order:
            density = t * np.exp(-t)
            result += [density, density * (1 - t)]
        if order > 2:
            result += [density * (1 + t * (t - 3)), density * (1 + t * (t * (6 - t) - 7))]
        return np.array(result[: order + 1])

    def inverse(self, probability: Array) -> Array:
        return np.log(-np.log1p(-probability))

    def log_cdf(self, eta: Array) -> Array:
        t = self.hazard(eta)
        below = eta + np.log(special.exprel(-np.minimum(t, 1)))
        return np.where(eta < 0, below, np.log1p(-np.exp(-np.maximum(t, 1))))

    def log_sf(self, eta: Array) -> Array:
        return -self.hazard(eta)

    def from_log_cdf(self, log_probability: Array) -> Array:
        p = np.exp(np.maximum(log_probability, -100))
        return log_probability + np.log(-np.log1p(-p) / p)

    def from_log_sf(self, log_probability: Array) -> Array:
        return np.log(-log_probability)

    def hazard(self, eta: Array) -> Array:
        return np.exp(np.minimum(eta, 100))

    def reversed_hazard(self, eta: Array) -> Array:
        return 1 / special.exprel(self.hazard(eta))

    def density_slope(self, eta: Array) -> Array:
        return 1 - self.hazard(eta)


LINKS: dict[str, LogConcaveLink] = {"probit": Probit(), "logit": Logit(), "cloglog": CLogLog()}
LINKS["gompit"] = LINKS["cloglog"]


def get_link(name: str) -> LogConcaveLink:
    """The link with this name, in any letter case."""
    key = name.strip().lower() if isinstance(name, str) else name
    require_choice("link", key, LINKS)
    return LINKS[key]
