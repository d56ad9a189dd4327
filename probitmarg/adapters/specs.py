"""The factors and columns of a fitted formula, from patsy's or formulaic's record of it.

This is the only code that reads formulaic's state.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy
lazy from formulaic.transforms import TRANSFORMS
lazy from formulaic.utils.stateful_transforms import stateful_eval

from probitmarg.data.expressions import Expression
from probitmarg.data.factors import Coded, Factor
from probitmarg.data.formula import LIBRARY, expand, read_coding, with_references, with_vectors
from probitmarg.data.frames import Frame
from probitmarg.data.patsy_state import Learned, scope_of
from probitmarg.data.rows import Column

# Numeric widths are known only once the factors have been evaluated.
ColumnReader = Callable[[list[Coded]], tuple[list[Factor], list[Column]]]


def read_spec(
    spec: Any, frame: Frame, scope: Mapping[str, Any]
) -> tuple[pd.DataFrame, list[Factor], ColumnReader]:
    """The frame with any variables from the formula's scope, the factors, and the columns."""
    if isinstance(spec, patsy.DesignInfo):
        return _read_patsy(spec, frame)
    return _read_formulaic(spec, frame, scope)


def _read_patsy(
    info: patsy.DesignInfo, frame: Frame
) -> tuple[pd.DataFrame, list[Factor], ColumnReader]:
    factors = []
    for factor in dict.fromkeys(factor for term in info.terms for factor in term.factors):
        known = info.factor_infos[factor]
        scope = scope_of(known.state)
        frame = with_vectors(frame, [factor.code], scope)
        expression = Expression.resolve(factor.code, frame.names, scope, LIBRARY)
        expression = replace(expression, learned=Learned.of(known.state))
        levels = None if known.categories is None else pd.Index(known.categories)
        factors.append(Factor(expression, levels))
    factors, (columns,) = read_coding([info], factors)
    return frame, factors, lambda coded: (factors, columns)


@dataclass
class _FormulaicExpression(Expression):
    state: Any = None

    def _execute(self, scope: dict[str, Any]) -> Any:
        scope["Q"] = scope.__getitem__
        result = stateful_eval(self.code, scope, None, deepcopy(self.state), None)
        result = getattr(result, "__wrapped__", result)
        return np.column_stack(list(result.values())) if isinstance(result, dict) else result


def _read_formulaic(
    spec: Any, frame: Frame, scope: Mapping[str, Any]
) -> tuple[pd.DataFrame, list[Factor], ColumnReader]:
    # formulaic keeps no scope, so the caller's stands in. The rebuilt design is checked afterwards.
    library = {**TRANSFORMS, "pd": pd}
    groups = [group.factors for term in spec.structure for group in term.scoped_terms]
    codes = list(dict.fromkeys(part.factor.expr for group in groups for part in group))
    frame = with_vectors(frame, [code for code in codes if code not in frame], scope)
    states = [spec.encoder_state[code][1] for code in codes]
    factors = []
    for code, state in zip(codes, states, strict=True):
        expression = Expression.of_variable(code)
        if code not in frame:
            resolved = Expression.resolve(code, frame.names, scope, library)
            expression = _FormulaicExpression(**vars(resolved), state=spec.transform_state)
        factors.append(Factor(expression, pd.Index(state["categories"]) if state else None))

    def columns(coded: list[Coded]) -> tuple[list[Factor], list[Column]]:
        def code_of(part: Any) -> tuple[int, Any]:
            at = codes.index(part.factor.expr)
            if not states[at]:
                return at, len(coded[at])
            return at, np.asarray(states[at]["contrasts"].get_coding_matrix(part.reduced), float)

        coding = [[code_of(part) for part in group] for group in groups]
        return with_references(factors, coding), expand(coding, spec.column_names, spec.term_slices)

    return frame, factors, columns
