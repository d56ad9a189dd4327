"""The model without random effects, from a formula or from arrays."""

from typing import Any

from probitmarg.data.frames import Frame
from probitmarg.data.grammar import Formula
from probitmarg.data.observations import Options, caller_scope, observe_arrays
from probitmarg.data.survey import Survey
from probitmarg.errors import ProbitmargError
from probitmarg.model.links import get_link
from probitmarg.numerics.process import serial_blas
from probitmarg.results.likelihood import LikelihoodResults
from probitmarg.results.specification import Model


class GLMResults(LikelihoodResults):
    """A fitted model without random effects. It answers the same questions as a mixed one.

    Examples
    --------
    >>> fit = pm.glm("inlf ~ educ + age", pm.datasets.mroz()).fit()
    >>> round(fit.llf, 2), fit.nobs
    (-500.03, 753)
    """


class GLM(Model[GLMResults]):
    r"""A binary model without random effects, :math:`P(y = 1) = F(x'\beta)`.

    This constructor takes arrays, and each column of `exog` is a variable. For formulas, use `glm`.

    Parameters
    ----------
    endog : array_like
        The outcome, or two columns that count events and non-events.
    exog : array_like or DataFrame
        The design, with its own column of ones.
    link, event, trials, freq_weights, offset, missing
        As in `glm`.
    cluster_means, cluster, ordinal, survey, penalty
        As in `glm`.

    Examples
    --------
    >>> data = pm.datasets.mroz().assign(const=1)
    >>> pm.GLM(data["inlf"], data[["const", "educ"]]).fit().params.round(2).to_dict()
    {'const': -1.15, 'educ': 0.11}
    """

    results = GLMResults

    @serial_blas()
    def __init__(
        self,
        endog: Any,
        exog: Any,
        *,
        link: str = "probit",
        event: Any = None,
        trials: Any = None,
        freq_weights: Any = None,
        offset: Any = None,
        cluster_means: Any = None,
        cluster: Any = None,
        ordinal: Any = None,
        survey: Survey | None = None,
        penalty: str | None = None,
        missing: str = "drop",
    ) -> None:
        options = Options(
            event, trials, freq_weights, offset, missing, {}, cluster, ordinal, survey
        )
        self._specify(
            get_link(link), observe_arrays(endog, exog, options), [], cluster_means, penalty
        )


def glm(
    formula: str,
    data: Any,
    *,
    link: str = "probit",
    event: Any = None,
    trials: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    cluster_means: Any = None,
    cluster: Any = None,
    ordinal: Any = None,
    survey: Survey | None = None,
    penalty: str | None = None,
    missing: str = "drop",
) -> GLM:
    r"""A binary model without random effects, :math:`P(y = 1) = F(x'\beta)`.

    Its default errors are robust. The independent units are the rows, each with all its trials,
    unless `cluster` names others.

    Parameters
    ----------
    formula : str
        A patsy formula, without bar terms.
    data, link, event, trials, freq_weights, offset, ordinal, survey, penalty, missing
        As in `glmm`.
    cluster : str or array_like, optional
        The units whose rows may depend on one another.
    cluster_means : list of str, optional
        Variables whose means within those units become further predictors.

    Returns
    -------
    GLM
        Call ``.fit()`` on it.

    Examples
    --------
    >>> fit = pm.glm("wheeze ~ age + smoke", pm.datasets.ohio(), cluster="child").fit()
    >>> fit.average_marginal_effects("smoke").estimate.round(3)
    array([0.036])
    """
    frame = Frame.of(data)
    parts = Formula.of(formula, frame.names)
    if parts.bars:
        raise ProbitmargError(
            "pm.glm has no random effects. Use pm.glmm, or name units with cluster=."
        )
    options = Options(event, trials, freq_weights, offset, missing, {}, cluster, ordinal, survey)
    return GLM.of_formula(
        formula, parts, frame, caller_scope(), link, options, cluster_means, penalty
    )
