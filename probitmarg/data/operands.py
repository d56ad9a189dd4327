"""Variables as a formula's expressions see them: with their own dtype, and safe arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from probitmarg.data.values import Value


def _kind(values: Any) -> str:
    return values.dtype.kind if hasattr(values, "dtype") else np.asarray(values).dtype.kind


def _without_overflow(name: str) -> Callable[..., Any]:
    def operator(self: Operand, other: Any) -> Any:
        plain = getattr(pd.Series, name)
        if _kind(self) not in "iu" or _kind(other) not in "iuO":
            return plain(self, other)
        # Integers wrap around silently, and refuse negative powers.
        floats = plain(self.astype(float), other)
        negative = "pow" in name and np.any((self if name == "__rpow__" else other) < 0)
        return floats if negative or floats.abs().max() >= 2.0**62 else plain(self, other)

    return operator


def _counting(name: str) -> Callable[..., Any]:
    def operator(self: Operand, other: Any) -> Any:
        # NumPy adds Booleans as "or", where R, SAS and Stata count them.
        both = _kind(self) == _kind(other) == "b"
        return getattr(pd.Series, name)(self.astype(np.int64) if both else self, other)

    return operator


def _logical(name: str) -> Callable[..., Any]:
    def operator(self: Operand, other: Any) -> Any:
        # One empty row is enough to make pandas read 0 and 1 as floats.
        sides = [
            x.astype(np.int64) if _kind(x) == "f" and np.isin(x, (0, 1)).all() else x
            for x in (self, other)
        ]
        return getattr(pd.Series, name)(*sides)

    return operator


class Operand(pd.Series):
    """A Series whose arithmetic is that of numbers. Results are Operands too."""

    __mul__, __rmul__, __pow__, __rpow__ = map(
        _without_overflow, ("__mul__", "__rmul__", "__pow__", "__rpow__")
    )
    __add__, __sub__ = map(_counting, ("__add__", "__sub__"))
    __and__, __or__ = map(_logical, ("__and__", "__or__"))

    @property
    def _constructor(self) -> type[Operand]:
        return Operand

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc in (np.square, np.reciprocal):
            return self ** (2 if ufunc is np.square else -1)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    @classmethod
    def of(cls, value: Value, size: int) -> Operand:
        """An ordered Categorical keeps its comparisons; any other becomes its values."""
        if len(value) != size:
            value = value.repeat(size)
        if isinstance(value, pd.Categorical) and not value.ordered:
            if value.categories.dtype.kind in "mM":
                return cls(value.categories.array.take(value.codes, allow_fill=True))
            value = np.asarray(value)
            return cls(value, dtype=value.dtype, copy=False)
        return cls(value, copy=False)
