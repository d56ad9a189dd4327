"""Factors: the expressions that a design's columns are products of, with their slopes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from probitmarg.data.expressions import Expression
from probitmarg.data.patsy_state import Marked
from probitmarg.data.slopes import slope_of
from probitmarg.data.spellings import label_of
from probitmarg.data.syntax import parse
from probitmarg.data.values import Value, as_numbers, require_factor_levels
from probitmarg.data.variables import Variable
from probitmarg.errors import ProbitmargError, listing
from probitmarg.numerics.arrays import Array, pick

type Coded = Array  # level numbers (rows,), or numeric columns (k, rows)


@dataclass(frozen=True)
class Factor:
    """An expression that gives levels or numbers."""

    expression: Expression
    levels: pd.Index | None = None
    reference: int = 0
    rowwise: bool = True  # each row's result depends on that row alone
    is_step: bool = False  # it is flat between jumps, as I(days > 5) and np.floor(age / 10) are

    @property
    def variables(self) -> tuple[str, ...]:
        return self.expression.variables

    def encode(self, result: Any) -> Coded:
        """Level numbers or columns. Missing results become -1 or NaN."""
        result = result.data if isinstance(result, Marked) else result
        if self.levels is None:
            if isinstance(result, pd.Categorical):
                result = as_numbers(self.expression.code, result)
            if np.iscomplexobj(result) or np.ndim(result) > 2:
                raise ProbitmargError(f"The term {self.expression.code!r} must give real numbers.")
            numbers = np.asarray(result, dtype=float)
            return numbers.reshape(1, -1) if numbers.ndim < 2 else np.ascontiguousarray(numbers.T)
        result = result.array if isinstance(result, pd.Series) else result
        if isinstance(result, pd.Categorical):
            codes, found = result.codes, result.categories
        else:
            codes, found = pd.factorize(
                pd.Series(result if np.ndim(result) == 1 else np.ravel(result))
            )
        position = {level: index for index, level in enumerate(self.levels)}
        return np.array([*(position.get(level, -2) for level in found), -1], np.int32)[codes]

    def evaluate(self, values: Mapping[str, Value]) -> Coded:
        """The factor on rows other than those that it was fitted on."""
        self.require_rowwise()
        result = self.expression.evaluate(values)
        return self.require_defined(self.encode(result), values)

    def label(self, coded: Coded, values: Mapping[str, Value]) -> str:
        """The name of one row's value."""
        if self.levels is not None:
            return label_of(self.levels[coded[0]])
        first = {name: value[:1] for name, value in values.items()}
        boolean = np.asarray(self.expression.evaluate(first)).dtype == bool
        return label_of(bool(coded.flat[0]) if boolean else coded.flat[0])

    def undefined(self, coded: Coded) -> Array:
        return np.logical_not(np.isfinite(coded).all(0)) if self.levels is None else coded < 0

    def require_defined(self, coded: Coded, values: Mapping[str, Value]) -> Coded:
        wrong = np.flatnonzero(self.undefined(coded))
        if not len(wrong):
            return coded
        where = " and ".join(
            f"{name} is {listing(pd.unique(np.asarray(pick(values[name], wrong))), 3)}"
            for name in self.variables
        )
        code = self.expression.code
        if self.levels is not None and (coded == -2).any():
            raise ProbitmargError(
                f"{code!r} has a level that the fit has not seen, where {where}. Its levels are "
                f"{listing(self.levels, 20)}."
            )
        raise ProbitmargError(
            f"The term {code!r} is infinite or undefined where {where or 'its data are missing'}. "
            "Change the term, or leave out those values."
        )

    def require_intended(self, values: Mapping[str, Value]) -> None:
        """Refuse a column that has become a factor by accident, without C() or a Categorical."""
        name, code = self.expression.sole, self.expression.code
        if name is None or self.levels is None or (name != code and "C" in parse(code).functions):
            return
        numeric = self.levels.inferred_type.startswith(("int", "float"))
        if not (numeric and isinstance(values[name], pd.Categorical)):
            require_factor_levels(name, self.levels)

    def require_rowwise(self) -> None:
        if self.rowwise:
            return
        name = self.variables[0] if self.variables else "x"
        raise ProbitmargError(
            f"The term {self.expression.code!r} does not come from each row's own columns, so its "
            f"meaning changes with the rows. Write center({name}) or standardize({name}), which "
            "remember the fitted data, or compute the term as a column of the frame and refit."
        )

    def checked(self, values: Mapping[str, Value], coded: Coded) -> Factor:
        """The factor, with what a few of its rows show about it."""
        if self.expression.sole is not None:
            return self
        line, size = np.atleast_2d(coded)[0], coded.shape[-1]
        numeric = [name for name in self.variables if not isinstance(values[name], pd.Categorical)]
        lines = [line, *(values[name] for name in numeric)]
        ends = sorted({int(f(each)) for each in lines for f in (np.nanargmin, np.nanargmax)})
        spread = np.linspace(size - 1, 0, min(size // 2, 40)).astype(int)

        scale = line.std()

        def repeats(rows: Any, shift: float = 0.0, tolerance: float = 1e-7) -> Any:
            some = {name: values[name][rows] for name in self.variables}
            if shift:
                some |= {
                    name: some[name] + shift * np.std(values[name][spread]) for name in numeric
                }
            try:
                alone, among = self.encode(self.expression.evaluate(some)), coded[..., rows]
            except ProbitmargError:
                # A term that takes whole numbers only, as a & b does, has no slope.
                return np.array([bool(shift)])
            if alone.shape != among.shape:
                return np.array([False])
            return np.atleast_2d(np.isclose(alone, among, tolerance**2, tolerance * scale)).all(0)

        if not all(repeats(rows).all() for rows in [spread, *([row] for row in ends)]):
            return replace(self, rowwise=False)
        probes = np.array([*spread, *ends])
        flat = (
            self.levels is not None or (repeats(probes, 1e-6, 0) | repeats(probes, -1e-6, 0)).all()
        )
        return replace(self, is_step=bool(flat) and not self._has_slope(values, numeric, probes))

    def _has_slope(self, values: Mapping[str, Value], numeric: list[str], probes: Array) -> bool:
        """Whether a term that seemed flat slopes after all.

        A spline seems so because it cannot be shifted past its ends, and shows its slope at the
        probes. A clipped term may show it only in other rows.
        """
        variables = [Variable(name, values[name]) for name in numeric]
        some = {name: values[name][probes] for name in self.variables}
        try:
            return self.levels is None and any(
                self.slope(rows, x).any() for rows in (some, values) for x in variables
            )
        except ProbitmargError:
            return False

    def slope(self, values: Mapping[str, Value], variable: Variable) -> Array:
        """The derivative of each column in one variable. Jumps add nothing."""
        if self.expression.sole is not None:
            return np.ones((1, 1))
        size = max(len(values[name]) for name in self.variables)

        def term(rows: Array | slice, x: Array) -> Array:
            others = {name: pick(values[name], rows) for name in self.variables}
            return self.evaluate({**others, variable.name: x})

        x = np.broadcast_to(values[variable.name], size).astype(float)
        slope, infinite = slope_of(term, x, variable.span)
        if infinite.any():
            name = variable.name
            raise ProbitmargError(
                f"The term {self.expression.code!r} has an infinite slope where {name} is "
                f"{listing(np.unique(pick(values[name], infinite)), 3)}. Ask for a stated change, "
                f"as in variables={{{name!r}: (0, 1)}}, or for the slope at= other values."
            )
        return slope
