"""A statsmodels fit again on whitened columns, where its own have cost it too many digits."""

from typing import Any

import numpy as np

from probitmarg.adapters.weights import offset_of
from probitmarg.errors import ProbitmargError
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array, stack
from probitmarg.numerics.process import quietly

# A covariance matrix loses the square of the columns' condition number: here, half its digits.
_MOST_CONDITION = 1e4


def is_ill_conditioned(problem: Problem) -> bool:
    """Whether the columns nearly cancel, as a date and the intercept do."""
    sizes = np.array([np.sqrt(np.mean(column[:3000] ** 2)) for column in problem.predictors])
    return bool(np.abs(problem.whitening * sizes).max() > _MOST_CONDITION)


def whitened_fit(result: Any, problem: Problem, start: Array) -> Any:
    """The same model, with the same kind of errors, on the problem's whitened columns."""
    rows, transform = problem.rows, problem.transform
    model, kind = result.model, type(result.model).__name__
    exog, errors = (transform @ stack(rows.fixed, rows.size)).T, {"cov_type": result.cov_type}
    if result.cov_type == "cluster":
        errors["cov_kwds"] = {name: result.cov_kwds[name] for name in ("groups", "use_correction")}
    elif result.cov_type != "nonrobust" and not result.cov_type.upper().startswith("HC"):
        raise far_from_zero()
    start = np.linalg.solve(transform.T, start)
    offset = offset_of(model)
    with quietly():
        if kind in ("OLS", "WLS"):
            weights = {"weights": model.weights} if kind == "WLS" else {}
            return type(model)(model.endog, exog, **weights).fit(**errors)
        if kind != "GLM":
            return type(model)(model.endog, exog, offset=offset).fit(start, disp=0, **errors)
        weights = {
            "freq_weights": model.freq_weights,
            "var_weights": model.var_weights * model.n_trials,
        }
        again = type(model)(
            model.endog, exog, type(model.family)(model.family.link), offset, **weights
        )
        # Fits by IRLS use the expected information, and others the observed.
        method = "IRLS" if result.method == "IRLS" else "newton"
        return again.fit(start, method=method, scale=model.scaletype, **errors)


def far_from_zero() -> ProbitmargError:
    return ProbitmargError(
        "A variable is so far from 0, for its spread, that the fit's covariance matrix has lost "
        "its digits. Use center() on that variable, and refit."
    )
