"""Calls leave the process as they found it."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier, local

import statsmodels.api  # noqa: F401  (it sets filters when it is first imported)
from threadpoolctl import threadpool_info

import probitmarg as pm
from probitmarg.numerics import process, runtime
from tests.support import panel


def state():
    return list(warnings.filters), [each["num_threads"] for each in threadpool_info()]


def test_calls_from_several_threads():
    def work(seed):
        return pm.compare_gee(pm.glmm("y ~ x", panel(seed), "g").fit())

    work(0)
    before = state()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    assert state() == before


def test_a_thread_that_leaves_last_does_not_restore_the_others_limit():
    entered, left = Barrier(2), Barrier(2)

    def stay():
        with process.serial_blas():
            saved = warnings.catch_warnings()
            saved.__enter__()
            entered.wait()
            left.wait()
            saved.__exit__()

    before = state()
    with ThreadPoolExecutor(1) as pool:
        with process.serial_blas(), process.quietly():
            later = pool.submit(stay)
            entered.wait()
        left.wait()
        later.result()
    assert state() == before


class PerThread(local):
    """A BLAS as OpenMP and MKL builds have it."""

    num_threads = 8

    @property
    def lib_controllers(self):
        return [self]

    @contextmanager
    def limit(self, limits):
        before, self.num_threads = self.num_threads, limits
        yield
        self.num_threads = before


def test_workers_obey_a_limit_that_is_kept_per_thread(monkeypatch):
    library = PerThread()
    monkeypatch.setattr(process, "_libraries", lambda: [library])
    monkeypatch.setattr(runtime, "get_num_threads", lambda: 2)
    with process.serial_blas():
        assert set(runtime.map_in_order(lambda _: library.num_threads, range(20))) == {1}
    assert library.num_threads == 8
