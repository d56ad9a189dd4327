"""Designs from formulas. patsy parses them and chooses the coding; it never codes a row."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins

from probitmarg.data.expressions import Expression, vectors_in_scope
from probitmarg.data.factors import Factor
from probitmarg.data.frames import Frame, per_row
from probitmarg.data.operands import Operand
from probitmarg.data.patsy_state import Marked
from probitmarg.data.rows import Column, Rows, require_size
from probitmarg.data.syntax import name_in, parse
from probitmarg.data.values import Value, as_numbers, categorize, is_missing, keep, read
from probitmarg.errors import ProbitmargError

LIBRARY = {name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__}
LIBRARY |= {"np": np, "pd": pd}


class Terms:
    """Lists of terms whose names have been found in a frame, or in the formula's scope."""

    def __init__(
        self, termlists: Sequence[Sequence[patsy.Term]], frame: Frame, scope: Mapping
    ) -> None:
        self.termlists = termlists
        codes = [each.code for terms in termlists for term in terms for each in term.factors]
        self.frame = with_vectors(frame, codes, scope)
        self.expressions = {
            code: Expression.resolve(code, self.frame.names, scope, LIBRARY) for code in codes
        }

    def read(self) -> dict[str, Value]:
        return read_variables(self.expressions.values(), self.frame)

    def learn(self, values: Mapping[str, Value], size: int) -> tuple[Rows, list[list[Column]]]:
        """Rows with the first term list as their design, and the columns of every list."""
        factors, coded, examples = [], [], {}
        for code, expression in self.expressions.items():
            factor, result, contrast = self._learn_factor(expression, values, size)
            factors.append(factor)
            coded.append(factor.require_defined(factor.encode(result), values))
            if coded[-1].shape[-1] != size:
                raise ProbitmargError(
                    f"The term {code!r} has {coded[-1].shape[-1]:,} values for {size:,} complete "
                    "rows. Write it in terms of the frame's columns."
                )
            examples[code] = (
                _Example(code, len(coded[-1]), np.zeros((1, len(coded[-1]))))
                if factor.levels is None
                else _Example(
                    code, len(factor.levels), patsy.builtins.C([], contrast, list(factor.levels))
                )
            )
        infos = _choose_coding(self.termlists, examples, size)
        factors, columns = read_coding(infos, factors)
        return Rows.fitted(factors, columns[0], values, coded, size), columns

    def _learn_factor(
        self, expression: Expression, values: Mapping[str, Value], size: int
    ) -> tuple[Factor, Any, Any]:
        code, sole, contrast, levels = expression.code, expression.sole, None, None
        for name in expression.variables:
            if not isinstance(values[name], pd.Categorical) and name != sole:
                as_numbers(name, values[name])
        require_size(size, _spline_width(expression), code)
        if sole is None:
            expression = expression.having_learned(values)
        result = expression.evaluate(values)
        marked = result
        if sole is not None and "C" in parse(code).functions:
            marked = expression.run({sole: Operand.of(values[sole][:1], 1)})
        if isinstance(marked, Marked):
            contrast, levels = marked.contrast, marked.levels
            result = result if sole else marked.data
        elif not _is_categorical(result):
            return Factor(expression), as_numbers(sole, result) if sole else result, None
        if np.ndim(result) != 1:
            raise ProbitmargError(f"The term {code!r} must give numbers, or one label per row.")
        labels = categorize(pd.Series(result, name=code), tidy=False)
        found = labels.remove_unused_categories().categories
        if levels is not None:
            if not pd.api.types.is_list_like(levels):
                raise ProbitmargError(f"In {code!r}, levels= must be a list.")
            found = found[[found.get_loc(level) for level in levels if level in found]]
        factor = Factor(expression, found)
        factor.require_intended(values)
        if len(found) < 2:
            raise ProbitmargError(
                f"The term {code!r} has only one level in the rows used, so it is collinear with "
                "the intercept. Remove it."
            )
        return factor, result, contrast


def with_vectors(frame: Frame, codes: Sequence[str], scope: Mapping) -> Frame:
    """The frame, with any variables that the formula takes from its scope as columns."""
    vectors = vectors_in_scope(codes, frame, scope)
    return frame.with_columns({name: per_row(name, x, frame).array for name, x in vectors.items()})


def read_variables(expressions: Iterable[Expression], frame: Frame) -> dict[str, Value]:
    """The columns that these expressions use, with text spelled as they spell it."""
    quoted: dict[str, set[str]] = {}
    for expression in expressions:
        for name in expression.variables:
            quoted.setdefault(name, set()).update(expression.quoted)
    return {name: read(frame.column(name), quoted=text) for name, text in quoted.items()}


def evaluate_outcome(code: str, frame: Frame, scope: Mapping) -> pd.Series:
    """An expression on the left side. It is missing wherever its variables are."""
    frame = with_vectors(frame, [code], scope)
    expression = Expression.resolve(code, frame.names, scope, LIBRARY)
    if expression.sole is not None:
        return frame.column(expression.sole)
    values = read_variables([expression], frame)
    absent = np.any([np.zeros(len(frame), bool), *map(is_missing, values.values())], axis=0)
    rows = np.flatnonzero(~absent)
    result = expression.evaluate({name: keep(value, rows) for name, value in values.items()})
    result = result.data if isinstance(result, Marked) else result
    if np.shape(result) not in ((), rows.shape):
        raise ProbitmargError(f"The outcome {code!r} must give one value for each row.")
    series = pd.Series(getattr(result, "array", result), rows, name=code)
    return series.astype(object).reindex(range(len(frame))) if absent.any() else series


def _spline_width(expression: Expression) -> int:
    """About how many columns a term's splines ask for, known before any is built."""
    width = 1
    for call in ast.walk(parse(expression.code).tree):
        if isinstance(call, ast.Call) and name_in(call.func) in ("bs", "cr", "cc"):
            given = dict(zip(("x", "df", "knots", "degree"), call.args, strict=False))
            given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
            sizes = [
                _size_of(given[x], expression) for x in ("df", "knots", "degree") if x in given
            ]
            width *= max(sizes, default=1)
    return width


def _size_of(argument: ast.expr, expression: Expression) -> int:
    """A whole number's value, or a list's length. One that needs the data is left to the spline."""
    try:
        value = eval(ast.unparse(argument), dict(expression.namespace))
        return len(value) if hasattr(value, "__len__") else int(value)
    except Exception:
        return 1


def _is_categorical(result: Any) -> bool:
    dtype = result.dtype if hasattr(result, "dtype") else np.asarray(result).dtype
    return pd.api.types.is_bool_dtype(dtype) or not pd.api.types.is_numeric_dtype(dtype)


@dataclass(frozen=True, eq=False)
class _Example:
    """A patsy factor that shows its width or its levels, and has no rows to scan."""

    code: str
    width: int
    value: Any
    origin = None

    def name(self) -> str:
        return self.code

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return self.value


def _choose_coding(
    termlists: Sequence[Sequence[patsy.Term]], examples: dict[str, _Example], size: int
) -> list[patsy.DesignInfo]:
    def width(term: patsy.Term) -> int:
        return prod(examples[factor.code].width for factor in term.factors)

    if "Intercept" in examples and any(patsy.INTERCEPT in terms for terms in termlists):
        raise ProbitmargError(
            "The name 'Intercept' belongs to the model's own. Rename that column."
        )
    if not termlists[0]:
        raise ProbitmargError("The formula has no fixed effects. Keep at least the intercept, 1.")
    for terms in filter(None, termlists):
        require_size(size, sum(map(width, terms)), max(terms, key=width).name())
    shown = [
        [patsy.Term([examples[factor.code] for factor in term.factors]) for term in terms]
        for terms in termlists
    ]
    try:
        return patsy.design_matrix_builders(shown, lambda: iter([{}]), patsy.EvalEnvironment([]))
    except Exception as error:  # a contrast may be any object
        raise ProbitmargError(f"The formula's factors cannot be coded: {error}") from error


def read_coding(
    infos: Sequence[patsy.DesignInfo], factors: Sequence[Factor]
) -> tuple[list[Factor], list[list[Column]]]:
    """The columns that patsy has chosen, and the factors with their reference levels."""
    position = {factor.expression.code: index for index, factor in enumerate(factors)}
    codings = [
        [
            [
                (position[factor.name()], subterm.contrast_matrices[factor].matrix)
                if factor in subterm.contrast_matrices
                else (position[factor.name()], info.factor_infos[factor].num_columns)
                for factor in subterm.factors
            ]
            for subterms in info.term_codings.values()
            for subterm in subterms
        ]
        for info in infos
    ]
    columns = [
        expand(coding, info.column_names, info.term_name_slices)
        for coding, info in zip(codings, infos, strict=True)
    ]
    return with_references(factors, codings[0]), columns


# For each group of columns: its factors' positions, each with a contrast matrix or a width.
Coding = list[list[tuple[int, Any]]]


def expand(coding: Coding, names: Sequence[str], terms: Mapping[Any, slice]) -> list[Column]:
    """Every column of every group. The leftmost factor varies fastest."""
    products = []
    for group in coding:
        choices = [
            [(index, each) for each in range(code)]
            if isinstance(code, int)
            else [(index, tuple(each)) for each in code.T.tolist()]
            for index, code in group
        ]
        products += [parts[::-1] for parts in product(*reversed(choices))]
    term_of = {name: str(term) for term, own in terms.items() for name in names[own]}
    return [
        Column(x, parts, term=term_of[x] if parts else x)
        for x, parts in zip(names, products, strict=True)
    ]


def with_references(factors: Sequence[Factor], coding: Coding) -> list[Factor]:
    """Each factor's reference is the level that its contrasts code as all zeros, or the first."""
    result = list(factors)
    for index, code in (pair for group in coding for pair in group):
        if not isinstance(code, int) and len(zero := np.flatnonzero(~code.any(1))) == 1:
            result[index] = replace(result[index], reference=int(zero[0]))
    return result
