"""What every simulator shares: the result, treatment assignment and the population's effects."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

type Seed = (
    int
    | Sequence[int]
    | np.random.SeedSequence
    | np.random.BitGenerator
    | np.random.Generator
    | None
)

POPULATION_SIZE = 400_000


@dataclass(frozen=True, eq=False)
class Simulated:
    """A table, the roles of its columns, and the truth behind it.

    Attributes
    ----------
    data : DataFrame
        What an analyst would see.
    treatment, outcome : str
        Column names.
    covariates : list of str
        Columns that suffice for adjustment.
    exposure : str or None
        The column of time at risk, for a count outcome.
    ate, att, atc : float
        The effects in the *population*. They do not vary with the seed. Without an exposure, the
        sample's own ATE is ``(mu1 - mu0).mean()``. With one, they are differences in rates, and
        an arm's rate is E[Y(a)] / E[T(a)] over the estimand's population: for the whole sample
        under treatment, ``np.average(mu1, weights=time1)``.
    mu0, mu1, propensity : ndarray
        Each row's true mean outcome without and with treatment, per unit of exposure, and its
        true probability of treatment, given all of its baseline columns.
    time0, time1 : ndarray or None
        Each row's expected exposure without and with treatment; None if there is no exposure.
    """

    data: pd.DataFrame = field(repr=False)
    treatment: str
    outcome: str
    covariates: list[str]
    exposure: str | None
    ate: float
    att: float
    atc: float
    mu0: np.ndarray = field(repr=False)
    mu1: np.ndarray = field(repr=False)
    propensity: np.ndarray = field(repr=False)
    time0: np.ndarray | None = field(default=None, repr=False, kw_only=True)
    time1: np.ndarray | None = field(default=None, repr=False, kw_only=True)


class Units(NamedTuple):
    """Rows of a population before anyone is treated."""

    columns: dict
    propensity: np.ndarray
    mu0: np.ndarray
    mu1: np.ndarray
    time0: np.ndarray | None = None
    time1: np.ndarray | None = None


type Population = Callable[[np.random.Generator, int], Units]
type Effects = tuple[float, float, float]  # the ATE, the ATT and the ATC


def assign(
    population: Population, n: int, rng: np.random.Generator
) -> tuple[Units, np.ndarray, np.ndarray]:
    """Draw ``n`` units; return them, their 0/1 treatments and their means under those."""
    units = population(rng, n)
    treated = rng.binomial(1, units.propensity)
    return units, treated, np.where(treated, units.mu1, units.mu0)


def average_effects(units: Units, treated: np.ndarray) -> Effects:
    """Average the effects, given each row's treatment or its probability of treatment."""

    def effect(target: np.ndarray) -> float:
        if units.time0 is None:
            return float(np.average(units.mu1 - units.mu0, weights=target))
        treated_rate = np.average(units.mu1, weights=target * units.time1)
        return float(treated_rate - np.average(units.mu0, weights=target * units.time0))

    return effect(np.ones_like(treated)), effect(treated), effect(1 - treated)


@cache
def population_effects(population: Population) -> Effects:
    """Average the effects over one large fixed draw.

    No outcome noise enters, so the ATE's error is the unit effects' SD divided by 632.
    """
    units = population(np.random.default_rng(0), POPULATION_SIZE)
    return average_effects(units, units.propensity)


def package(
    units: Units, columns: Mapping | pd.DataFrame, effects: Effects, **roles: Any
) -> Simulated:
    """Join the observed ``columns`` to the truth. By default every baseline column is adjusted."""
    truth = units._asdict()
    baseline = truth.pop("columns")
    roles = {"treatment": "a", "outcome": "y", "covariates": baseline, "exposure": None} | roles
    roles["covariates"] = list(roles["covariates"])
    ate, att, atc = effects
    return Simulated(pd.DataFrame(columns), **roles, ate=ate, att=att, atc=atc, **truth)


def plain_study(population: Population, n: int, seed: Seed, sd: float | None = None) -> Simulated:
    """Draw a study whose outcome is normal about its mean or, with no ``sd``, is 0 or 1."""
    rng = np.random.default_rng(seed)
    units, a, mean = assign(population, n, rng)
    y = rng.normal(mean, sd) if sd else rng.binomial(1, mean)
    return package(units, units.columns | {"a": a, "y": y}, population_effects(population))


def numbered(prefix: str, columns: Iterable) -> dict:
    """Name some columns ``x1``, ``x2`` and so on."""
    return {f"{prefix}{number}": column for number, column in enumerate(columns, start=1)}


def draw_levels(rng: np.random.Generator, n: int, shares: Mapping[str, float]) -> pd.Categorical:
    """Draw an ordered categorical whose levels are the keys of ``shares``."""
    codes = rng.choice(len(shares), n, p=list(shares.values()))
    return pd.Categorical.from_codes(codes, list(shares), ordered=True)
