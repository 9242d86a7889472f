"""Likelihoods and link functions, as operations on arrays of linear predictors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logit, ndtr

from bci_helpers.core.blocks import Array
from bci_helpers.core.tables import is_binary
from bci_helpers.errors import TableError, choose

type Cumulant = Callable[[Array], tuple[Array, Array, Array]]
"""b(η) and its first two derivatives, for a log likelihood of the form y·η − b(η)."""


def expit(eta: Array) -> Array:
    """Compute 1 / (1 + exp(−η)) by NumPy's vectorised exp, several times SciPy's speed."""
    result = np.negative(eta)
    with np.errstate(over="ignore"):
        np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


INVERSE_LINKS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": expit,
    "probit": ndtr,
}


def log_odds(eta: Array, link: str) -> Array:
    """Turn a binary model's linear predictor into log odds, without rounding to 0 or 1."""
    return eta if link == "logit" else -np.sign(eta) * logit(ndtr(-np.abs(eta)))


def _gaussian(eta: Array) -> tuple[Array, Array, Array]:
    return eta**2 / 2, eta, np.ones_like(eta)


def _bernoulli(eta: Array) -> tuple[Array, Array, Array]:
    mean = expit(eta)
    return np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta))), mean, mean * (1 - mean)


def _poisson(eta: Array) -> tuple[Array, Array, Array]:
    mean = np.exp(np.minimum(eta, 300))  # finite, so that a row with no weight adds nothing
    return mean, mean, mean


@dataclass(frozen=True)
class Family:
    """A likelihood: its link, the cumulant that locates its mode, and its extra parameter."""

    link: str
    apply_link: Callable[[float], float]
    cumulant: Cumulant
    dispersion: str | None = None


FAMILIES = {
    "gaussian": Family("identity", float, _gaussian, "sigma"),
    "bernoulli": Family("logit", logit, _bernoulli),
    "poisson": Family("log", np.log, _poisson),
    "negativebinomial": Family("log", np.log, _poisson, "alpha"),
}


def choose_family(family: str | None, y: Array, name: str, has_exposure: bool) -> str:
    """Infer the family where none is given, and check that the response suits it."""
    if np.ptp(y) == 0:
        raise TableError(f"Column {name!r} has only one value, {y[0]:g}: there is nothing to fit.")
    if family is None:
        family = "poisson" if has_exposure else "bernoulli" if is_binary(y) else "gaussian"
    is_count = FAMILIES[choose(family, FAMILIES, "family")].link == "log"
    if has_exposure and not is_count:
        raise ValueError(f"exposure= needs a count family, not {family!r}.")
    if is_count and (wrong := y[(y < 0) | (y % 1 != 0)]).size:
        raise TableError(f"A {family} model needs counts, but {name!r} holds {wrong[0]:g}.")
    if family == "bernoulli" and not is_binary(y):
        raise TableError(f"A bernoulli model needs 0 and 1, but {name!r} holds other values.")
    return family
