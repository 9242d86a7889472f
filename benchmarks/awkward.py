"""Ordinary studies on which an interval is easily too short. The treatment is ``a`` throughout."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

from bci_helpers.simulate import Simulated

type Array = np.ndarray
type Mean = Callable[[Array, Array, Array | int], Array]
"""A row's mean outcome, given its two covariates and its arm."""


def simulated(
    data: pd.DataFrame, ate: float, covariates: list[str], exposure: str | None = None
) -> Simulated:
    """Wrap a table whose truth is known only on average."""
    unknown = np.full(len(data), np.nan)
    truth = ate, np.nan, np.nan, unknown, unknown, unknown
    return Simulated(data, "a", "y", covariates, exposure, *truth)


def baseline(rng: np.random.Generator, n: int, skewed: bool = False) -> tuple[Array, Array]:
    """Draw a normal (or a lognormal) covariate and a binary one."""
    x = rng.lognormal(0, 2, n) if skewed else rng.standard_normal(n)
    return x, rng.binomial(1, 0.4, n)


@cache
def average_effect(mean: Mean, skewed: bool = False, years: Mean | None = None) -> float:
    """Compare the arms' means over one large fixed draw of the covariates.

    If ``mean`` is a rate, ``years`` is the expected time at risk, and an arm's rate is its
    expected events over its expected time. A time that is alike for all rows cancels.
    """
    x, b = baseline(np.random.default_rng(0), 2_000_000, skewed)
    control, treated = (
        np.average(mean(x, b, a), weights=years(x, b, a) if years else None) for a in (0, 1)
    )
    return float(treated - control)


def _study(
    mean: Mean, skewed: bool = False, years: Mean | None = None, **columns: Array
) -> Simulated:
    exposure = "time" if "time" in columns else None
    truth = average_effect(mean, skewed, years)
    return simulated(pd.DataFrame(columns), truth, ["x", "b"], exposure)


def _rare_risk(x: Array, b: Array, a: Array | int) -> Array:
    return expit(-3.7 + 0.4 * x + 0.3 * b)


def _halved_risk(x: Array, b: Array, a: Array | int) -> Array:
    return expit(-3.7 + 0.4 * x + 0.3 * b - 0.7 * a)


def _line(x: Array, b: Array, a: Array | int) -> Array:
    return 1.0 * a + x + 0.5 * b


def _rate(x: Array, b: Array, a: Array | int) -> Array:
    return np.exp(0.3 + 0.4 * x + 0.3 * b - 0.4 * a)


def _chance_of_cost(x: Array, b: Array, a: Array | int) -> Array:
    return expit(-0.9 + 0.4 * x + 0.3 * b - 0.3 * a)


def _cost(x: Array, b: Array, a: Array | int) -> Array:
    return _chance_of_cost(x, b, a) * 1000 * np.exp(0.2 * x + 0.2 * a)


def _steep_risk(x: Array, b: Array, a: Array | int) -> Array:
    return expit(-1.5 + 0.5 * x + 0.3 * b + 0.5 * a)


def _hazard(x: Array, b: Array, a: Array | int) -> Array:
    return 0.12 * np.exp(0.4 * x + 0.4 * b - 0.4 * a)


def _years_at_risk(x: Array, b: Array, a: Array | int) -> Array:
    """The mean of an exponential lifetime that is cut short at a time uniform from 3 to 8."""
    hazard = _hazard(x, b, a)
    alive_at_end = (np.exp(-3 * hazard) - np.exp(-8 * hazard)) / (5 * hazard)
    return (1 - alive_at_end) / hazard


def few_events_in_a_trial(seed: int) -> Simulated:
    """40 against 560 rows at a risk of about 3%, and no effect."""
    rng = np.random.default_rng(seed)
    (x, b), a = baseline(rng, 600), np.repeat([1, 0], [40, 560])
    return _study(_rare_risk, x=x, b=b, a=a, y=rng.binomial(1, _rare_risk(x, b, a)))


def few_events(seed: int) -> Simulated:
    """About 60 of 1,000 rows choose a treatment that halves a risk of about 3%."""
    rng = np.random.default_rng(seed)
    x, b = baseline(rng, 1000)
    a = rng.binomial(1, expit(-2.9 + 0.3 * x + 0.3 * b))
    return _study(_halved_risk, x=x, b=b, a=a, y=rng.binomial(1, _halved_risk(x, b, a)))


def unequal_sds(seed: int) -> Simulated:
    """About 50 of 500 rows are treated, and their noise is four times as large."""
    rng = np.random.default_rng(seed)
    x, b = baseline(rng, 500)
    a = rng.binomial(1, expit(-2.4 + 0.4 * x + 0.3 * b))
    return _study(_line, x=x, b=b, a=a, y=rng.normal(_line(x, b, a), 1 + 3 * a))


def overdispersion(seed: int) -> Simulated:
    """600 counts over unequal times, whose variance is about four times their mean."""
    rng = np.random.default_rng(seed)
    x, b = baseline(rng, 600)
    a, time = rng.binomial(1, expit(-0.6 + 0.5 * x + 0.3 * b)), rng.uniform(0.5, 2, 600)
    y = rng.poisson(_rate(x, b, a) * time * rng.gamma(0.6, 1 / 0.6, 600))
    return _study(_rate, x=x, b=b, a=a, time=time, y=y)


def zero_inflated_costs(seed: int) -> Simulated:
    """About 50 of 500 rows are treated. Seven costs in ten are zero, and the rest lognormal."""
    rng = np.random.default_rng(seed)
    x, b = baseline(rng, 500)
    a = rng.binomial(1, expit(-2.4 + 0.3 * x + 0.3 * b))
    chance = _chance_of_cost(x, b, a)
    y = rng.binomial(1, chance) * _cost(x, b, a) / chance * rng.lognormal(-0.5, 1, 500)
    return _study(_cost, x=x, b=b, a=a, y=y)


def outlying_covariates(seed: int) -> Simulated:
    """Three of 1,000 values of a confounder are recorded as 999."""
    rng = np.random.default_rng(seed)
    x, b = baseline(rng, 1000)
    a = rng.binomial(1, expit(-0.2 + 0.7 * x + 0.3 * b))
    y = rng.normal(_line(x, b, a))
    return _study(_line, x=np.where(np.arange(1000) < 3, 999, x), b=b, a=a, y=y)


def skewed_covariate(seed: int) -> Simulated:
    """A lognormal(0, 2) confounder, on which the log odds of 1,000 outcomes depend linearly."""
    rng = np.random.default_rng(seed)
    x, b = baseline(rng, 1000, skewed=True)
    a = rng.binomial(1, expit(-0.4 + 0.004 * x + 0.5 * b))
    return _study(_steep_risk, True, x=x, b=b, a=a, y=rng.binomial(1, _steep_risk(x, b, a)))


def person_time(seed: int) -> Simulated:
    """600 people are followed until death or for up to eight years, and the outcome is death."""
    rng = np.random.default_rng(seed)
    x, b = baseline(rng, 600)
    a = rng.binomial(1, expit(-0.2 + 0.5 * x + 0.3 * b))
    death, end = rng.exponential(1 / _hazard(x, b, a)), rng.uniform(3, 8, 600)
    time, y = np.minimum(death, end), 1 * (death < end)
    return _study(_hazard, years=_years_at_risk, x=x, b=b, a=a, time=time, y=y)


CASES = [
    few_events_in_a_trial,
    few_events,
    unequal_sds,
    overdispersion,
    zero_inflated_costs,
    outlying_covariates,
    skewed_covariate,
    person_time,
]
