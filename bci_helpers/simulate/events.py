"""Censored times to an event, whose survival curves are known."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.integrate import quad
from scipy.special import expit

from bci_helpers.simulate.population import (
    POPULATION_SIZE,
    Seed,
    Simulated,
    Units,
    assign,
    numbered,
    package,
    population_effects,
)

HORIZON = 24.0
SHAPES = (1.5, 0.9)  # of each arm's Weibull: treatment does harm at first, and good later


@dataclass(frozen=True, eq=False)
class SimulatedSurvival(Simulated):
    """A `Simulated` whose effects, ``mu0`` and ``mu1`` are of the risk by the ``horizon``.

    ``time`` names the column of follow-up times.
    """

    time: str = "months"
    horizon: float = HORIZON

    def survival(self, time: float, arm: int) -> float:
        """Return the share with no event by ``time``, had the whole population been in ``arm``."""
        return _survival(time, arm)

    def restricted_mean(self, arm: int) -> float:
        """Return the area under that curve, up to the horizon."""
        return _restricted_mean(self.horizon, arm)


def survival(n: int = 1000, *, censoring: float = 1.0, seed: Seed = None) -> SimulatedSurvival:
    """A treatment for the frailer patients, with an early risk and a later benefit.

    The hazards cross, so no hazard ratio describes the effect. Frail and untreated patients are
    the likeliest to drop out, which misleads Kaplan and Meier's estimate even in one arm. Follow-up
    ends after 36 ``months``, and the effects are on the risk of the ``event`` by 24.

    Parameters
    ----------
    censoring : float
        Multiplies the rate of dropping out. At 1, about 30% are censored before the horizon.
    """
    rng = np.random.default_rng(seed)
    units, a, risk = assign(_units, n, rng)
    hazard = -np.log1p(-risk)
    event_time = HORIZON * (rng.exponential(size=n) / hazard) ** (1 / np.take(SHAPES, a))
    x1, _, x3, _ = units.columns.values()
    rate = censoring / 45 * np.exp(0.6 * x1 + 0.3 * x3 - 0.5 * a)
    with np.errstate(divide="ignore"):
        last_seen = np.minimum(rng.exponential(size=n) / rate, 36)
    columns = units.columns | {
        "a": a,
        "months": np.minimum(event_time, last_seen),
        "event": (event_time <= last_seen).astype(int),
    }
    study = package(units, columns, population_effects(_units), outcome="event")
    return SimulatedSurvival(**vars(study))


def _units(rng: np.random.Generator, n: int) -> Units:
    x1, x2, x3, x4 = x = rng.standard_normal((4, n))
    frailty = 0.7 * x1 + 0.5 * np.abs(x2) + 0.3 * x3 - 0.4
    hazards = np.array([0.65 * np.exp(frailty), 0.4 * np.exp(frailty + 0.2 * x3)])
    propensity = expit(0.5 * x1 + 0.5 * np.abs(x2) + 0.3 * x4 - 0.5)
    risks = -np.expm1(-hazards)
    return Units(numbered("x", x), propensity, *risks)


@cache
def _population_hazards() -> np.ndarray:
    """Each arm's cumulative hazards at the horizon, for the rows of `population_effects`."""
    units = _units(np.random.default_rng(0), POPULATION_SIZE)
    return -np.log1p(-np.minimum([units.mu0, units.mu1], 1 - 1e-16))


def _survival(time: float, arm: int) -> float:
    return float(np.exp(-_population_hazards()[arm] * (time / HORIZON) ** SHAPES[arm]).mean())


@cache
def _restricted_mean(horizon: float, arm: int) -> float:
    return quad(_survival, 0, horizon, args=(arm,), epsabs=1e-4)[0]
