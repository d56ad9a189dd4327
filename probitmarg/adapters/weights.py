"""What the weights of a statsmodels fit mean: trials, repeats, sampling weights or precisions."""

from dataclasses import replace
from typing import Any

import numpy as np

from probitmarg.adapters.events import modelled_event
from probitmarg.data.outcome import Outcome, require_variation
from probitmarg.errors import ProbitmargError, listing
from probitmarg.numerics.arrays import Array

# statsmodels takes any keyword, and ignores those that a model does not know.
_IGNORED = {
    "Probit": ("weights", "freq_weights", "var_weights"),
    "Logit": ("weights", "freq_weights", "var_weights"),
    "OLS": ("freq_weights", "var_weights", "weights"),
    "WLS": ("freq_weights", "var_weights"),
    "GEE": ("freq_weights", "var_weights"),
}
_ROUNDED = 5.1e-4  # proportions are often stored with three decimals


def varying(weights: Any) -> Array | None:
    """A copy of the weights, unless they are all 1."""
    if weights is None or (np.asarray(weights) == 1).all():
        return None
    return np.array(weights, float).ravel()


def repeats_of(model: Any) -> Array | None:
    """How many rows each one stands for. Fractions are not counts."""
    repeats = varying(getattr(model, "freq_weights", None))
    return repeats if repeats is not None and _are_whole(repeats) else None


def offset_of(model: Any) -> Array | None:
    """With any exposure, which statsmodels keeps as its log."""
    given = (getattr(model, name, None) for name in ("offset", "exposure"))
    parts = [np.array(each, float).ravel() for each in given if each is not None]
    return np.sum(parts, axis=0) if parts else None


def read_outcome(result: Any, cov_type: str, event: Any) -> Outcome:
    """The outcome, with each kind of weight in its place."""
    model, kind = result.model, type(result.model).__name__
    for name in _IGNORED.get(kind, ()):
        if varying(getattr(model, name, None)) is not None:
            raise ProbitmargError(
                f"statsmodels' {kind} ignores {name}=, so this fit does not use those weights. Use "
                "a GLM with freq_weights= or var_weights=, or WLS or GEE with weights=."
            )
    share = np.array(model.endog, float)
    name = model.endog_names if isinstance(model.endog_names, str) else model.endog_names[0]
    is_binary, ones = ((share == 0) | (share == 1)).all(), np.ones(len(share))
    trials = ones * getattr(model, "n_trials", 1)
    given = varying(getattr(model, "var_weights" if kind == "GLM" else "weights", None))
    weights = ones if given is None else ones * given
    repeats = ones * getattr(model, "freq_weights", 1)
    if share.min() < 0 or share.max() > 1:
        raise ProbitmargError(
            f"The outcome {name!r} must be 0 or 1, or a share between them, but has "
            f"{listing(np.unique(share), 5)}. Recode it and refit; counts need a two-column "
            "outcome, 'events + others ~ x', in a GLM."
        )
    if (trials != 1).any():
        _require_trials_used(result, kind)
    label, model_based = (
        modelled_event(model, event, not is_binary),
        cov_type.lower() in ("nonrobust", "fixed scale", "naive"),
    )
    if model_based and type(getattr(model, "family", None)).__name__ == "Poisson":
        raise _needs_sandwich("A Poisson model of a 0/1 outcome")
    if kind == "WLS" and is_binary:
        outcome = Outcome(label, share, precision=varying(weights))
    else:
        if not _are_whole(repeats):
            if cov_type != "cluster":
                raise _not_counts("freq_weights")
            weights, repeats = weights * repeats, ones
        counts_trials = _are_whole(weights) and _are_whole(
            share * trials * weights, _ROUNDED * trials * weights
        )
        if kind == "GLM" and model_based and not counts_trials and varying(weights) is not None:
            raise _not_counts("var_weights")
        has_trials = (trials != 1).any() or (counts_trials and varying(weights) is not None)
        is_fractional = not (is_binary or has_trials)
        if is_fractional and model_based:
            raise _needs_sandwich(
                f"The outcome {name!r} must be 0 or 1 for model-based errors. A share"
            )
        # With robust errors, the weights of single trials have no scale of their own.
        if counts_trials and not is_fractional and (model_based or not is_binary):
            trials, weights = trials * weights, ones
        totals, sampling = trials * repeats, varying(weights / weights.mean())
        totals = totals if sampling is None else totals * sampling
        outcome = Outcome(label, share * totals, varying(totals), sampling=sampling)
        if is_fractional:
            outcome = replace(outcome, totals=totals, is_fractional=True)
    require_variation(name, outcome)
    return outcome


def _are_whole(values: Array, within: Any = 1e-6) -> bool:
    return bool((np.abs(values - values.round()) <= within).all())


def _require_trials_used(result: Any, kind: str) -> None:
    if kind == "GEE":
        raise ProbitmargError(
            "statsmodels' GEE ignores the trials of a two-column outcome. Expand the data to one "
            "row per trial, and refit."
        )
    if (
        str(getattr(result.model, "scaletype", "")).lower() == "x2"
        and result.cov_type == "nonrobust"
    ):
        raise ProbitmargError(
            "With a two-column outcome, statsmodels' scale='X2' leaves out the trials, so its "
            "errors are too small. Fit the proportion, with the trials as var_weights=."
        )


def _needs_sandwich(subject: str) -> ProbitmargError:
    return ProbitmargError(
        f"{subject} has a variance that the model gets wrong, and needs robust errors. Refit with "
        "cov_type='HC0' or 'cluster'; or for a GEE, with its default."
    )


def _not_counts(argument: str) -> ProbitmargError:
    return ProbitmargError(
        f"The fit's {argument} are not whole counts, yet its standard errors treat them as counts. "
        "If they are sampling weights, refit with var_weights= and cov_type='HC0' or 'cluster'."
    )
