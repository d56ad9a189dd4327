"""Reasons to refuse a statsmodels result, including those that it does not report itself."""

from typing import Any

import numpy as np

from probitmarg.adapters.gee import last_predictor
from probitmarg.adapters.statsmodels_state import results_kind
from probitmarg.engines.independent import IndependentEngine
from probitmarg.errors import ConvergenceError, ProbitmargError
from probitmarg.model.links import LOG_BINOMIAL, Identity
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array

WRAPPABLE = (
    "pm.wrap takes Probit, Logit, OrderedModel, GLM and GEE with the Binomial family (probit, "
    "logit, cloglog or log link) or the Poisson family (log link), and OLS or WLS. Fit mixed "
    "models with pm.glmm."
)
_LARGEST_REMAINING_STEP = 0.1  # standard errors; statsmodels' default tolerances leave far less


def usable_model(result: Any, kinds: tuple[str, ...]) -> Any:
    model: Any = getattr(result, "model", None)
    if model is None and hasattr(result, "fit"):
        raise ProbitmargError(f"This {type(result).__name__} is not fitted yet. Call .fit() first.")
    if type(model).__name__ not in kinds:
        name = type(result if model is None else model).__name__
        raise ProbitmargError(f"{name} is not supported here. {WRAPPABLE}")
    kind = results_kind(result)
    # Only an ordinary fit of a GEE has the model-based covariance too.
    penalized_gee = type(model).__name__ == "GEE" and not hasattr(result, "cov_naive")
    if "Regularized" in kind or kind.startswith("L1") or penalized_gee:
        raise ProbitmargError(
            "A regularized fit has no valid standard errors. Refit the chosen terms with .fit()."
        )
    if model.exog is None or model.endog is None:
        raise ProbitmargError(
            "The fit's data were removed by remove_data(), and effects are averages over them. "
            "Refit, and wrap the result first."
        )
    return model


def require_identified(problem: Problem) -> None:
    _ = problem.transform  # refuses collinear columns
    if not isinstance(problem.link, Identity):
        problem.require_overlap()


def require_converged(result: Any) -> None:
    flags = getattr(result, "mle_retvals", None) or {
        "converged": getattr(result, "converged", True)
    }
    if not flags.get("converged", True) or not np.isfinite(result.params).all():
        raise ConvergenceError(
            "The statsmodels fit has not converged. Refit with a larger maxiter or with "
            "method='newton', remove unused category levels, or use standardize() on columns that "
            "are very large or far from 0."
        )


def require_solution(problem: Problem, params: Array) -> None:
    """Refuse parameters that do not solve the score equations on the data as they are."""
    if problem.link is LOG_BINOMIAL and problem.sample.predictor(params).max() > -1e-6:
        raise ConvergenceError(
            "The log-binomial fit has reached a risk of 1, where it has no standard errors. Fit "
            "the Poisson family with robust errors, which estimates the same risk ratios."
        )
    at = IndependentEngine(problem).evaluate(problem.from_user(params), None)
    outcome = problem.outcome
    weight = np.mean(outcome.trials * (1 if outcome.precision is None else outcome.precision))
    if not np.isfinite(at.hessian).all():
        raise _not_solved()
    step = np.linalg.lstsq(-at.hessian, at.gradient, rcond=None)[0]
    if not step @ at.gradient < _LARGEST_REMAINING_STEP**2 * weight:
        raise _not_solved()


def require_same_predictor(problem: Problem, params: Array, gee: Any) -> None:
    ours, theirs = problem.sample.predictor(params), last_predictor(gee)
    if not np.allclose(np.sort(ours), np.sort(theirs), atol=1e-4):
        raise _not_solved()


def _not_solved() -> ProbitmargError:
    return ConvergenceError(
        "The fit's parameters are not the solution for its data. It has not converged or was "
        "regularized, or its data, weights or offset were edited afterwards. Refit it with .fit()."
    )
