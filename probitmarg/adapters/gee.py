"""statsmodels' GEE, fitted on whitened columns so that their origins and units cannot matter."""

from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
lazy from statsmodels.genmod import cov_struct, families
lazy from statsmodels.genmod import generalized_estimating_equations as theirs
lazy from statsmodels.genmod.families import links

from probitmarg.adapters.weights import offset_of
from probitmarg.data.units import Units
from probitmarg.engines.gee.structures import no_gee, require_within
from probitmarg.errors import ProbitmargError
from probitmarg.inference.influence import Influence, Information
from probitmarg.inference.leverage import NEGLIGIBLE
from probitmarg.model.links import Link
from probitmarg.model.problem import Problem
from probitmarg.numerics.arrays import Array, Members, stack, sum_by
from probitmarg.numerics.process import quietly

_CORRELATIONS = ("Exchangeable", "Autoregressive", "Unstructured", "Stationary")


class _Normal:
    """What statsmodels' probit link asks of scipy.stats.norm, without its overhead per cluster."""

    cdf, ppf = special.ndtr, special.ndtri

    @staticmethod
    def pdf(eta: Array) -> Array:
        return np.exp(-0.5 * np.square(eta)) / np.sqrt(2 * np.pi)


def family_of(link: Link) -> Any:
    """A new family each time, because statsmodels' keep the trials of their last fit."""
    kinds = {"probit": links.Probit(_Normal), "logit": links.Logit(), "cloglog": links.CLogLog()}
    return getattr(families, link.family)(kinds.get(link.name, links.Log()))


def is_structure(given: Any) -> bool:
    """Whether it is one of statsmodels' working structures."""
    return any(each.__name__ == "CovStruct" for each in type(given).__mro__)


def new_structure(kind: str) -> Any:
    return getattr(cov_struct, kind)(**({"grid": True} if kind == "Autoregressive" else {}))


def unfitted(cov_struct: Any) -> Any:
    """A copy of a working correlation structure, without the model that it last served."""
    bare = copy(cov_struct)
    served = vars(bare).pop("model", None) is not None
    if hasattr(bare, "designx"):
        bare.designx = None
    # Equivalence renumbers its pairs for the model, so only its labels can be used again.
    if hasattr(bare, "labels") or served:
        vars(bare).pop("pairs", None)
    return deepcopy(bare)


@dataclass(frozen=True)
class GEE:
    """A GEE on some of a problem's rows, in a given order. A row may occur several times."""

    problem: Problem
    rows: Array
    endog: Array
    groups: Array
    cov_struct: Any
    per_row: Mapping[str, Array]  # time, weights, offset and dep_data, where it has them
    update_dep: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)  # of statsmodels' fit()

    @classmethod
    def of_result(cls, result: Any, problem: Problem) -> GEE:
        """The model behind a user's result, with the options that it was fitted with."""
        model = result.model
        given = {name: getattr(model, name, None) for name in ("weights", "dep_data")}
        given["offset"] = offset_of(model)
        per_row = {name: np.array(x) for name, x in given.items() if x is not None}
        # Times are always there cluster by cluster, also where statsmodels has made them up.
        order = np.concatenate([model.group_indices[label] for label in model.group_labels])
        per_row["time"] = np.concatenate(model.time_li)[np.argsort(order)]
        options = {name: getattr(model, name) for name in ("ddof_scale", "scaling_factor")}
        options |= {"scale": model.scaletype, "maxiter": result.maxiter}
        updates = model.update_dep and result.first_dep_update < result.maxiter
        endog, structure = np.array(model.endog, float), unfitted(model.cov_struct)
        rows = np.arange(len(order))
        return cls(problem, rows, endog, problem.units.codes, structure, per_row, updates, options)

    def with_clusters(self, counts: Array) -> GEE:
        """With each cluster this many times, and its rows in their own order."""
        groups, rows = Members(self.groups).of(np.repeat(np.arange(len(counts)), counts))
        structure = unfitted(self.cov_struct)
        if hasattr(structure, "labels"):
            structure.labels = structure.labels[rows]
        return replace(
            self,
            rows=self.rows[rows],
            endog=self.endog[rows],
            groups=groups,
            cov_struct=structure,
            per_row={name: values[rows] for name, values in self.per_row.items()},
        )

    def solve(self, start: Array) -> SolvedGEE:
        rows, transform = self.problem.rows, self.problem.transform
        exog = (transform @ stack(rows.fixed, rows.size, self.rows)).T
        result = self._fit(self.endog, exog, np.linalg.solve(transform.T, start))
        return SolvedGEE(result, transform)

    def in_users_columns(self, start: Array) -> Any:
        """statsmodels' own result, with named coefficients."""
        exog = stack(self.problem.rows.fixed, self.problem.rows.size, self.rows).T
        endog = pd.Series(self.endog, name=self.problem.event)
        return self._fit(endog, pd.DataFrame(exog, columns=self.problem.rows.design.names), start)

    def _fit(self, endog: Any, exog: Any, start: Array) -> Any:
        structure = unfitted(self.cov_struct)
        if type(structure).__name__ == "Equivalence" and not {"pairs", "labels"} & {
            *vars(structure)
        }:
            raise ProbitmargError(
                "An Equivalence structure with pairs= serves one fit only. Make it with labels=."
            )
        family, extras = family_of(self.problem.link), {"update_dep": self.update_dep}
        with quietly():
            try:
                model = theirs.GEE(
                    endog,
                    exog,
                    self.groups,
                    family=family,
                    cov_struct=structure,
                    **self.per_row,
                    **extras,
                )
                if self.update_dep:
                    # Its first step would otherwise assume independence, and undo the start.
                    model.ddof_scale, model.scaletype = len(start), None
                    model.update_cached_means(start)
                    structure.update(start)
                # statsmodels stops on the score's norm, which has the columns' units.
                size = np.linalg.norm(model.exog, axis=0)
                ctol = max(1e-6 * size.min(), 1e-11 * size.max())
                result = model.fit(start_params=start, ctol=ctol, **self.options)
            except (np.linalg.LinAlgError, ValueError, ArithmeticError, LookupError) as error:
                raise no_gee(f"statsmodels stopped with {error!r}") from error
            if result is None or not result.converged or not np.isfinite(result.bse).all():
                raise no_gee("its iteration did not settle")
        require_correlations(model)
        return result


@dataclass(frozen=True)
class SolvedGEE:
    """statsmodels' result on the columns `transform` times the design's."""

    result: Any
    transform: Array

    @property
    def params(self) -> Array:
        return np.asarray(self.result.params) @ self.transform

    @property
    def clusters(self) -> list[Array]:
        """The GEE's rows in each cluster, in the order of statsmodels' lists."""
        model = self.result.model
        return [model.group_indices[label] for label in model.group_labels]

    def influence(self, units: Units, rows: Array) -> tuple[Influence, Information | None]:
        """With mean slopes D and working covariance V, the score is D′V⁻¹r and information D′V⁻¹D.

        `rows` has the sample's row behind each of the GEE's.
        """
        model, naive = self.result.model, np.asarray(self.result.cov_naive) / self.result.scale
        unit = units.codes[rows[[members[0] for members in self.clusters]]]
        scores, traces = [], []
        with quietly():
            for index, (mean, _) in enumerate(model.cached_means):
                slopes = self._slopes(index)
                both = self._solved(index, np.column_stack([model.endog_li[index] - mean, slopes]))
                scores.append(both[:, 0] @ slopes)
                traces.append(np.vdot(both[:, 1:] @ naive, slopes))
            if not np.isfinite(traces).all() or np.linalg.eigvalsh(naive + naive.T)[0] <= 0:
                raise no_gee("its estimates are infinite")
            root = np.linalg.cholesky((naive + naive.T) / 2)
            moves = naive @ sum_by(unit, np.transpose(scores), units.size)
            influence = Influence(self.transform.T @ root, np.linalg.solve(root, moves), units)
            if np.bincount(unit, traces).max() < NEGLIGIBLE:
                return influence, None
            factors = [self._information_rows(index, root) for index in range(len(unit))]
        model_df = max(len(unit) - len(root), 1)
        return influence, Information(
            np.vstack(factors), unit.repeat([*map(len, factors)]), model_df
        )

    def working_pairs(self) -> tuple[Array, Array, Array]:
        """The pairs of rows to which the working structure gives a correlation, and its values."""
        model, pairs = self.result.model, []
        for index, members in enumerate(self.clusters):
            matrix, _ = model.cov_struct.covariance_matrix(model.cached_means[index][0], index)
            spread = np.sqrt(np.diag(matrix))
            a, b = np.nonzero(np.triu(matrix, 1))
            pairs.append((members[a], members[b], matrix[a, b] / spread[a] / spread[b]))
        first, second, values = map(np.concatenate, zip(*pairs, strict=True))
        require_within(values, -1)
        return first, second, values

    def _information_rows(self, index: int, root: Array) -> Array:
        basis, upper = np.linalg.qr(self._slopes(index) @ root)
        values, axes = np.linalg.eigh(basis.T @ self._solved(index, basis))
        return np.sqrt(values.clip(0))[:, None] * axes.T @ upper

    def _slopes(self, index: int) -> Array:
        model = self.result.model
        density = model.family.link.inverse_deriv(model.cached_means[index][1])
        return density[:, None] * model.exog_li[index]

    def _solved(self, index: int, values: Array) -> Array:
        model = self.result.model
        mean = model.cached_means[index][0]
        weighted = values if model.weights is None else values * model.weights_li[index][:, None]
        spread = np.sqrt(model.family.variance(mean))
        return model.cov_struct.covariance_matrix_solve(mean, index, spread, (weighted,))[0]


def last_predictor(model: Any) -> Array:
    """The values of η that a GEE ended with, cluster by cluster."""
    return np.concatenate([eta for _, eta in model.cached_means])


def require_correlations(model: Any) -> None:
    """statsmodels' moment estimates can leave the range that correlations have."""
    kind, largest = type(model.cov_struct).__name__, max(map(len, model.endog_li))
    if kind in _CORRELATIONS and model.cov_struct.dep_params is not None:
        least = -1 / max(largest - 1, 1) if kind == "Exchangeable" else -1
        require_within(np.ravel(model.cov_struct.dep_params), least)
