"""Exceptions and warnings, and helpers for their messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

import numpy as np


class ProbitmargError(ValueError):
    """A request that has no right answer. The message names the cause and the remedy.

    Examples
    --------
    >>> pm.glmm("severe ~ mnth", pm.datasets.toenail(), groups="patient")
    Traceback (most recent call last):
    probitmarg.errors.ProbitmargError: There is no column 'mnth'. Did you mean 'month'?
    """


class ConvergenceError(ProbitmargError):
    """A fit did not reach a maximum, or did not reach the required accuracy."""


class SeparationError(ProbitmargError):
    """Some columns predict the outcome perfectly, so their estimates are infinite."""


class ProbitmargWarning(UserWarning):
    """The result is usable, but something about it should be reported with it."""


def listing(values: Iterable[Any], most: int = 8) -> str:
    """Quote the first few values, for a message."""
    shown = [repr(value.item() if isinstance(value, np.generic) else value) for value in values]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def unknown(kind: str, name: Any, known: Iterable[Any]) -> ProbitmargError:
    """The error for a name that is not among the known ones, with the nearest match."""
    by_spelling = {str(option).strip().casefold(): option for option in known}
    near = get_close_matches(str(name).strip().casefold(), by_spelling, n=1)
    remedy = (
        f"Did you mean {listing([by_spelling[near[0]]])}?"
        if near
        else f"Choose from {listing(by_spelling.values(), 20)}."
    )
    return ProbitmargError(f"There is no {kind} {listing([name])}. {remedy}")


def require_flag(argument: str, value: Any) -> None:
    if not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise ProbitmargError(f"{argument} must be True or False, not {value!r:.40}.")


def require_choice(argument: str, value: Any, choices: Collection[str]) -> None:
    """Refuse an argument that is not one of its choices."""
    if not isinstance(value, str) or value not in choices:
        raise ProbitmargError(
            f"{argument}={value!r} is not supported. Choose from {listing(choices)}."
        )
