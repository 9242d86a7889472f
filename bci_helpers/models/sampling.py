"""Prior draws, importance weights and chain diagnostics, shared across the package."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from bci_helpers.core.blocks import Array


@dataclass(frozen=True, eq=False)
class Sample:
    """What a sampler returns, with one row for each draw, chain after chain."""

    theta: Array
    auxiliary: dict[str, Array]
    diagnostics: dict[str, Any]
    chains: int = 1
    effects: tuple[Array, ...] = ()  # for each group-level term


@contextmanager
def keep_random_state() -> Iterator[None]:
    """Put back the global generators, from which importing ArviZ or stochtree draws."""
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


@keep_random_state()
def draw_prior(prior: Any, size: int, seed: Any) -> Array:
    """Draw from a `bambi.Prior` whose arguments are numbers."""
    import pymc as pm

    variable = getattr(pm, prior.name).dist(**prior.args, size=size)
    return pm.draw(variable, random_seed=seed, mode="FAST_COMPILE")


def effective_size(weights: Array) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights))


def resample(weights: Array, size: int, rng: np.random.Generator) -> Array:
    """Draw indices by systematic resampling, which repeats the fewest, in random order."""
    edges = np.cumsum(weights)
    points = (rng.random() + np.arange(size)) / size * edges[-1]
    return rng.permutation(np.searchsorted(edges, points))


@keep_random_state()
def smooth_weights(log_weights: Array) -> tuple[Array, float]:
    """Return Pareto-smoothed importance weights and the shape k of their tail."""
    from arviz_stats.base import array_stats

    # ArviZ's routine takes log likelihoods, whose negatives are leave-one-out log weights.
    with np.errstate(all="ignore"):
        smoothed, pareto_k = array_stats.psislw(-log_weights)
    return np.exp(smoothed), float(pareto_k)


@keep_random_state()
def diagnose_chains(draws: Array, chains: int) -> dict[str, float]:
    """Return the worst R-hat and bulk effective size among the columns of ``draws``."""
    from arviz_stats.base import array_stats

    chains = max(chains, 2)  # R-hat compares the halves of a lone chain
    draws = draws.reshape(len(draws), -1)[: len(draws) // chains * chains]
    by_chain = draws[:, np.ptp(draws, axis=0) > 0].T.reshape(-1, chains, len(draws) // chains)
    return {
        "rhat": float(array_stats.rhat(by_chain).max()),
        "ess": float(array_stats.ess(by_chain).min()),
    }
