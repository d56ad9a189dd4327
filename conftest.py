"""Set-up for the tests, and for the examples in docstrings and pages."""

import os
import sys

import numpy as np
import pytest
from hypothesis import settings

import probitmarg as pm

os.environ["MPLBACKEND"] = "Agg"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _examples(doctest_namespace):
    doctest_namespace.update(pm=pm, np=np)
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
