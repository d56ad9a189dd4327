"""Exact binary mixed models and population-averaged effects, as a companion to statsmodels."""

from probitmarg import datasets
from probitmarg.adapters.external import from_estimates
from probitmarg.adapters.wrapped import (
    GEEAdapter,
    GLMAdapter,
    LinearAdapter,
    LogitAdapter,
    OrderedAdapter,
    ProbitAdapter,
    wrap,
)
from probitmarg.compare.gee import GEEComparison, SideBySide, compare_gee
from probitmarg.compare.links import compare_links
from probitmarg.compare.pooling import pool
from probitmarg.compare.stacking import stack
from probitmarg.compare.tables import table
from probitmarg.data.survey import Survey
from probitmarg.diagnostics.diagnosis import Diagnosis, diagnose
from probitmarg.errors import ConvergenceError, ProbitmargError, ProbitmargWarning, SeparationError
from probitmarg.estimands.estimates import Estimates
from probitmarg.estimands.table import Table
from probitmarg.inference.hypotheses import Test
from probitmarg.numerics.runtime import get_num_threads, set_num_threads
from probitmarg.resampling.bootstrap import bootstrap
from probitmarg.results.base import Results
from probitmarg.results.glm import GLM, GLMResults, glm
from probitmarg.results.glmm import GLMM, glmm
from probitmarg.results.mixed import GLMMResults
from probitmarg.results.pooled import PooledResults

__version__ = "0.2.0"

__all__ = [
    "GLM",
    "GLMM",
    "ConvergenceError",
    "Diagnosis",
    "Estimates",
    "GEEAdapter",
    "GEEComparison",
    "GLMAdapter",
    "GLMMResults",
    "GLMResults",
    "LinearAdapter",
    "LogitAdapter",
    "OrderedAdapter",
    "PooledResults",
    "ProbitAdapter",
    "ProbitmargError",
    "ProbitmargWarning",
    "Results",
    "SeparationError",
    "SideBySide",
    "Survey",
    "Table",
    "Test",
    "bootstrap",
    "compare_gee",
    "compare_links",
    "datasets",
    "diagnose",
    "from_estimates",
    "get_num_threads",
    "glm",
    "glmm",
    "pool",
    "set_num_threads",
    "stack",
    "table",
    "wrap",
]
