"""Where statsmodels keeps what its documented interface does not give. `gee.py` has the GEE's."""

from typing import Any, NamedTuple

import pandas as pd


class Source(NamedTuple):
    """What a model remembers of the data that it was built from."""

    spec: Any  # patsy's or formulaic's record of the right side; None for arrays
    frame: Any  # the caller's own frame, before rows with missing values were dropped
    row_labels: pd.Index | None
    dropped: list[int]  # positions in the frame; a GEE leaves out those that its formula dropped

    @classmethod
    def of(cls, model: Any) -> Source:
        data = model.data
        spec = getattr(data, "model_spec", None)
        dropped = list(getattr(data, "missing_row_idx", None) or [])
        return cls(spec, getattr(data, "frame", None), data.row_labels, dropped)


def results_kind(result: Any) -> str:
    """The name of the class inside the wrapper."""
    return type(getattr(result, "_results", result)).__name__


def inner_result(result: Any) -> Any:
    """After fit_constrained, the flags and the covariance's name are on an inner fit."""
    return getattr(result, "results_constrained", result)
