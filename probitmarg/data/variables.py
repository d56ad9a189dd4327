"""What a fit knows about each raw variable, so that it can read new values of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from probitmarg.data.outcome import outcome_key
from probitmarg.data.slopes import Span
from probitmarg.data.spellings import MOST_NAMED_LEVELS, has_digits, spelling, trimmed
from probitmarg.data.values import (
    Value,
    are_whole,
    as_numbers,
    categorize,
    is_missing,
    read,
    unmasked,
)
from probitmarg.errors import ProbitmargError, listing


@dataclass(frozen=True)
class Variable:
    """A variable, with its values in the estimation sample."""

    name: str
    fitted: Value
    held: bool = False  # a cluster mean: it has no effect of its own, and others leave it fixed

    @property
    def levels(self) -> pd.Index | None:
        return self.fitted.categories if isinstance(self.fitted, pd.Categorical) else None

    @cached_property
    def span(self) -> Span:
        return Span(float(self.fitted.min()), float(self.fitted.max()), float(self.fitted.std()))

    @cached_property
    def two_values(self) -> tuple[Any, Any] | None:
        """The lower and the higher value of a number that has just two."""
        if self.levels is not None or len(np.unique(self.fitted[:100])) > 2:
            return None
        low, high = self.fitted.min(), self.fitted.max()
        only = low < high and ((self.fitted == low) | (self.fitted == high)).all()
        return (low, high) if only else None

    def conform(self, series: pd.Series, identifiers: bool = False) -> Value:
        """New values, in the form that the fitted ones have. Unseen `identifiers` are missing."""
        if self.levels is None:
            value = read(series)
            if self.fitted.dtype.kind == "f" or value.dtype.kind not in "iu":
                return self._typed(as_numbers(self.name, value))
            return value
        given = categorize(series.rename(self.name), tidy=False).remove_unused_categories()
        positions = [self._position(level, identifiers) for level in given.categories]
        codes = np.array([*positions, -1])[given.codes]
        return pd.Categorical.from_codes(codes, dtype=self.fitted.dtype)

    def complete(self, value: Value) -> Value:
        """Conformed values whose gaps have been left out, as integers if the fitted ones are."""
        return value if self.levels is not None else self._typed(unmasked(value))

    def single(self, value: Any) -> Value:
        """One value that stands for every row."""
        conformed = self.conform(pd.Series([value], name=self.name))
        if is_missing(conformed).any():
            raise ProbitmargError(f"{self.name!r} cannot be set to a missing value.")
        return conformed

    def _typed(self, numbers: Value) -> Value:
        restore = self.fitted.dtype.kind != "f" and numbers.dtype.kind == "f" and are_whole(numbers)
        return numbers.astype(np.int64) if restore else numbers

    def _position(self, level: Any, identifiers: bool) -> int:
        levels = self.fitted.categories
        if levels.dtype.kind in "mM" and isinstance(level, str):
            with suppress(KeyError, ValueError):
                return int(
                    levels.get_loc(
                        (pd.Timestamp if levels.dtype.kind == "M" else pd.Timedelta)(level)
                    )
                )
        is_code = (identifiers or len(levels) > MOST_NAMED_LEVELS) and has_digits(str(level))
        for key, positions in self._positions[: 2 if is_code else None]:
            if len(matches := positions.get(key(level), [])) == 1:
                return matches[0]
        if identifiers or not spelling(level):
            return -1
        raise ProbitmargError(
            f"{self.name!r} has the level {listing([level])}, which the fit has not seen. Its "
            f"levels are {listing(levels, 20)}."
        )

    @cached_property
    def _positions(self) -> list[tuple[Callable[[Any], str], dict[str, list[int]]]]:
        """Ways to match a level, from the strictest to the loosest."""
        tables: list[tuple[Callable[[Any], str], dict[str, list[int]]]] = []
        for key in (str, trimmed, spelling, outcome_key):
            positions: dict[str, list[int]] = {}
            for index, level in enumerate(self.fitted.categories):
                positions.setdefault(key(level), []).append(index)
            tables.append((key, positions))
        return tables
