"""A numeric treatment whose dose-response curve is known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bci_helpers.simulate.population import Seed, Simulated, numbered

TYPICAL_DOSE = 5.0


@dataclass(frozen=True, eq=False)
class SimulatedDoses(Simulated):
    """A `Simulated` with a numeric treatment.

    ``mu0`` is each row's mean outcome at a dose of 5, ``propensity`` its expected dose, and
    ``mu1 - mu0`` its slope at that dose. ``slope`` is what ``estimand="slope"`` estimates.
    """

    slope: float
    bend: float

    def response(self, dose: ArrayLike) -> np.ndarray:
        """Return the population's mean outcome, had everyone been given ``dose``."""
        excess = np.asarray(dose) - TYPICAL_DOSE
        return 10 + self.slope * excess - self.bend * excess**2


def doses(n: int = 2000, *, bend: float = 0.25, seed: Seed = None) -> SimulatedDoses:
    """Doses around 5 that help on average by 1 a unit, with diminishing returns.

    Of the five standard normal covariates, ``x1`` to ``x3`` raise the dose and lower the outcome,
    so that a plain regression on the dose finds far too little. ``x4`` widens the doses' spread.
    The slope is 0.5 in the ``segment`` "a" and 1.5 in "b".

    Parameters
    ----------
    bend : float
        The outcome loses ``bend * (dose - 5) ** 2``. With 0, the curve is a straight line.
    """
    rng = np.random.default_rng(seed)
    x1, x2, x3, x4, x5 = x = rng.standard_normal((5, n))
    segment = rng.integers(2, size=n)
    # Symmetric about 5, so that the bend adds nothing to the slope.
    expected = TYPICAL_DOSE + 0.4 * x1 + 0.5 * np.tanh(x2) + 0.2 * x3
    dose = rng.normal(expected, 1 + 0.2 * np.tanh(x4))
    at_five = 10 - x1 - np.sin(x2) - 0.5 * x3 + 0.5 * (x3**2 - 1) + 0.5 * x1 * x5
    slope, excess = 0.5 + segment, dose - TYPICAL_DOSE
    y = rng.normal(at_five + slope * excess - bend * excess**2)
    baseline = numbered("x", x) | {"segment": np.where(segment, "b", "a")}
    return SimulatedDoses(
        pd.DataFrame(baseline).assign(dose=dose, y=y),
        treatment="dose",
        outcome="y",
        covariates=list(baseline),
        exposure=None,
        ate=1.0,
        att=1.0,
        atc=1.0,
        mu0=at_five,
        mu1=at_five + slope - 2 * bend * (expected - TYPICAL_DOSE),
        propensity=expected,
        slope=1.0,
        bend=bend,
    )
