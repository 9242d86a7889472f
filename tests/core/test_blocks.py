"""Threads share BLAS's limit and the global random generators, and must leave both as found."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bci_helpers.core import blocks


def blas_threads():
    return min(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")


@contextmanager
def held_by_another_thread():
    """Yield a function by which that thread leaves early. It lives on, as a pool's threads do."""
    with ThreadPoolExecutor(1) as pool, ExitStack() as cleanup:
        hold = blocks.serial_blas()
        pool.submit(hold.__enter__).result()
        cleanup.callback(lambda: pool.submit(hold.__exit__, None, None, None).result())
        yield cleanup.close


def test_blas_is_held_until_the_last_holder_leaves_and_is_then_restored():
    script = """
from test_blocks import blas_threads, blocks, held_by_another_thread
before = blas_threads()
with held_by_another_thread() as first_leaves:
    with blocks.serial_blas():
        first_leaves()
        assert blas_threads() == 1
    assert blas_threads() == before
"""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "2", "PYTHONPATH": path}
    result = subprocess.run([sys.executable, "-c", script], env=settings, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_another_threads_hold_does_not_change_how_a_sum_is_rounded():
    values = np.random.default_rng(0).normal(size=(64, 100))

    def total():
        return blocks.sum_blocks(lambda rows: values[rows].sum(axis=0), 64, blocks.BLOCK_CELLS)

    with threadpool_limits(2, "blas"):
        alone = total()
        with blocks.serial_blas(), ThreadPoolExecutor(1) as pool:
            np.testing.assert_array_equal(pool.submit(total).result(), alone)


@pytest.fixture
def drawing_module(tmp_path, monkeypatch):
    """Name a library that draws from both global generators as it loads."""
    source = "import random, numpy\ndrawn = random.random(), numpy.random.rand()\n"
    (tmp_path / "draws_on_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield "draws_on_import"
    del sys.modules["draws_on_import"]


def next_draws():
    return random.random(), np.random.rand()  # noqa: NPY002


def test_a_lone_threads_import_leaves_the_generators_alone(drawing_module, monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
    assert blocks.import_quietly(drawing_module).drawn == next_draws()


def test_an_import_beside_another_thread_rewinds_nothing(drawing_module):
    with ThreadPoolExecutor(1) as pool:
        drawn = pool.submit(blocks.import_quietly, drawing_module).result().drawn
    assert not set(drawn) & set(next_draws())
