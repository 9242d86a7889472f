"""What `tools.seeds` does inside a chapter's kernel: reseed the samplers, and record the claims."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from unittest import mock

import numpy as np
import nutpie
import pymc
import stochtree
from IPython.display import display

from bci_helpers import claims

# Bambi and the package's NUTS call the first two. Every forest draws from the third.
SAMPLERS = [
    (nutpie, "sample", "seed"),
    (pymc, "sample", "random_seed"),
    (stochtree.RNG, "__init__", "random_seed"),
]


def start(run: int, mime_type: str) -> None:
    """Give the samplers this run's seeds. Records are shown as outputs of type ``mime_type``."""

    def record(**fields: object) -> None:
        display({mime_type: fields}, raw=True)

    def about(value: float, stated: str, *, within: float = 0.0) -> None:
        line = inspect.stack(0)[1].lineno
        # As text, since JSON has no NaN.
        record(kind="about", line=line, value=str(float(value)), stated=stated, within=within)

    def holds(condition: bool, text: str) -> None:
        record(kind="holds", line=inspect.stack(0)[1].lineno, value=bool(condition), text=text)

    mock.patch.stopall()
    mock.patch.multiple(claims, about=about, holds=holds).start()
    for owner, name, argument in SAMPLERS:
        sampler = _reseeded(getattr(owner, name), argument, run, partial(record, kind="sampler"))
        mock.patch.object(owner, name, sampler).start()


def _reseeded(sampler: Callable, argument: str, run: int, on_call: Callable) -> Callable:
    """Within a run, equal seeds stay equal and different seeds stay different."""

    @wraps(sampler)
    def reseeded(*args: object, **kwargs: object) -> object:
        on_call()
        call = inspect.signature(sampler).bind(*args, **kwargs)
        seed = call.arguments.get(argument)
        if seed is not None and not np.array_equal(seed, -1):  # stochtree's "no seed"
            given = int(np.random.default_rng(seed).integers(2**31))
            call.arguments[argument] = int(np.random.default_rng([run, given]).integers(2**31))
        return sampler(*call.args, **call.kwargs)

    return reseeded
