"""The one loop by which every estimator avoids holding a whole rows × draws matrix."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

type Array = NDArray[Any]
type Block = Callable[[Any], Array]
"""A function from some rows (a slice, or positions) to their values, usually rows × draws."""

BLOCK_CELLS = 2**17  # 1 MB of floats: a block and its temporaries stay in the CPU's cache
BLOCKS_PER_THREAD = 4  # fewer do not repay starting a thread
# While BLAS is held to one thread, the caller may start as many as BLAS had. Those start none.
_LENT_THREADS: ContextVar[int] = ContextVar("lent_threads", default=0)


def sum_blocks(block: Block, length: int, width: int) -> Array:
    """Add up ``block`` over slices of ``range(length)``, each item costing ``width`` cells."""
    return reduce(np.add, _run(lambda share: reduce(np.add, map(block, share)), length, width))


def stack_blocks(block: Block, length: int, width: int) -> Array:
    """Concatenate ``block`` over slices of ``range(length)``, along the first axis."""
    return np.concatenate(_run(lambda share: np.concatenate([*map(block, share)]), length, width))


def _run(work: Callable[[list[slice]], Array], length: int, width: int) -> list[Any]:
    """Give each thread an equal share of the blocks."""
    step = max(1, BLOCK_CELLS // width)
    slices = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    threads = max(1, min(_allowed_threads(), len(slices) // BLOCKS_PER_THREAD))
    cuts = np.linspace(0, len(slices), threads + 1).astype(int)

    def share(thread: int) -> Array:
        with np.errstate(over="ignore"):  # exp(η) = inf is the right limit wherever it arises
            return work(slices[cuts[thread] : cuts[thread + 1]])

    return in_parallel(share, range(threads))


def in_parallel[T, R](work: Callable[[T], R], items: Sequence[T], cells: float = np.inf) -> list[R]:
    """Do the items on as many threads as BLAS may use, unless all together are a few ``cells``."""
    if len(items) == 1 or cells < BLOCKS_PER_THREAD * BLOCK_CELLS or _allowed_threads() == 1:
        return [work(item) for item in items]
    with serial_blas(), ThreadPoolExecutor(_allowed_threads()) as pool:
        return list(pool.map(work, items))


def alongside[L, S](long: Callable[[], L], short: Callable[[], S]) -> tuple[L, S]:
    """Do ``short`` on a second thread while ``long`` runs. If both raise, ``short`` is heard."""
    if _allowed_threads() == 1:
        early = short()
        return long(), early
    with serial_blas(), ThreadPoolExecutor(1) as pool:
        pending = pool.submit(short)
        try:
            late = long()
        finally:
            early = pending.result()
    return late, early


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread for a while."""
    token = _LENT_THREADS.set(_allowed_threads())
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        _LENT_THREADS.reset(token)


def _allowed_threads() -> int:
    counts = (library.num_threads for library in _blas().lib_controllers)
    return _LENT_THREADS.get() or min(counts, default=1)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
