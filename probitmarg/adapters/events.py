"""Which value of the outcome a statsmodels fit gives the probability of."""

import re
from typing import Any

from probitmarg.data.outcome import outcome_key
from probitmarg.errors import ProbitmargError, listing


def modelled_event(model: Any, event: Any, counts: bool) -> str:
    """The event's name, if it is the one meant. GLM and GEE take the first level, even "no"."""
    name, level, other = _levels(model.endog_names)
    if outcome_key(level) == ("1" if event is None else outcome_key(event)):
        return name if counts else f"{name} = {level}"
    if level == "1":
        raise ProbitmargError(
            f"The fit models {name} = 1, not event={event!r}. Recode the outcome and refit."
        )
    confirm = level if level in ("False", "True", "0") else listing([level])
    raise ProbitmargError(
        f"statsmodels modelled the probability of {name} = {level}, not of {other}, because it "
        f"takes the first level of an outcome that is not numeric. To model {other}, recode the "
        f"outcome as 1 for {other} and 0 otherwise, with .astype(int), and refit. If {level} was "
        f"meant, pass event={confirm}."
    )


def _levels(names: str | list[str]) -> tuple[str, str, str]:
    """The outcome, its modelled level and the other. A factor's columns are y[no] and y[yes]."""
    if isinstance(names, str):
        return names, "1", "0"
    found = re.fullmatch(r"(.*)\[(.*)\]\0\1\[(.*)\]", "\0".join(names), re.DOTALL)
    return (found[1], found[2], found[3]) if found else (names[0], "1", "0")
