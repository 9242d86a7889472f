"""A motor portfolio in which drivers choose whether to fit a telematics device."""

import numpy as np
import pandas as pd
from scipy.special import expit

from bci_helpers.simulate.population import (
    Seed,
    Simulated,
    Units,
    assign,
    draw_levels,
    package,
    population_effects,
)

# A segment's share of policies, typical age and mileage (thousands), base claim rate, log odds
# of fitting the device, and the ratio by which the device multiplies its claim rate.
SEGMENTS = pd.DataFrame.from_dict(
    {
        "commuter": (0.29, 41, 11, 0.24, -0.4, 0.82),
        "family": (0.24, 43, 9, 0.22, -0.3, 0.87),
        "retired": (0.15, 70, 5, 0.21, -0.6, 0.97),
        "young urban": (0.12, 23, 7, 0.30, 0.0, 0.70),
        "young rural": (0.09, 23, 10, 0.29, -0.2, 0.74),
        "business": (0.072, 45, 20, 0.25, -0.4, 0.85),
        "late learner": (0.021, 37, 6, 0.36, 0.2, 0.78),
        "performance": (0.017, 38, 7, 0.40, -1.0, 0.68),
    },
    orient="index",
    columns=["share", "age", "mileage", "rate", "uptake", "ratio"],
)


def telematics(n: int = 20_000, *, seed: Seed = None) -> Simulated:
    """Motor policies with a self-selected ``device``, Poisson ``claims`` and unequal ``exposure``.

    Drivers with low ``mileage`` (thousands of miles a year) and few ``prior_claims`` favour the
    device, so the raw comparison flatters it. Its effect differs among the eight segments, two
    of which have under 500 policies in 20,000. Policies with a device lapse less often, so
    exposure (0.1 to 1 year) depends on treatment; it does not depend on the claims.

    The effects are differences in claims per policy-year. An arm's rate is the claims that the
    policies would make in that arm, over the years for which they would then run.
    """
    rng = np.random.default_rng(seed)
    units, device, rate = assign(_policies, n, rng)
    full_year = rng.random(n) < _chance_of_full_year(units.columns, device)
    exposure = np.where(full_year, 1, rng.uniform(0.1, 1, n).round(3))
    observed = {"device": device, "exposure": exposure, "claims": rng.poisson(rate * exposure)}
    return package(
        units,
        units.columns | observed,
        population_effects(_policies),
        treatment="device",
        outcome="claims",
        exposure="exposure",
    )


def _policies(rng: np.random.Generator, n: int) -> Units:
    segment = draw_levels(rng, n, SEGMENTS["share"].to_dict())
    typical = {name: values.to_numpy()[segment.codes] for name, values in SEGMENTS.items()}
    age = np.minimum(17 + (typical["age"] - 17) * rng.gamma(12, 1 / 12, n), 95).round()
    mileage = (typical["mileage"] * rng.lognormal(0, 0.4, n)).round(1)
    vehicle_age = rng.binomial(20, rng.beta(2, 4, n))
    urban = rng.binomial(
        1, 0.45 + 0.5 * (segment == "young urban") - 0.4 * (segment == "young rural")
    )
    prior_claims = np.minimum(rng.poisson(2 * typical["rate"]), 4)
    distance, youth = np.log(mileage / 9), np.exp(-(age - 17) / 6)
    rate = typical["rate"] * np.exp(
        -0.13 + 0.45 * distance + 0.5 * youth + 0.2 * urban + 0.25 * prior_claims
    )
    uptake = (
        typical["uptake"]
        + 0.3
        - 0.8 * distance
        + 0.3 * youth
        - 0.2 * urban
        - 0.55 * prior_claims
        - 0.04 * (vehicle_age - 7)
    )
    columns = {
        "segment": segment,
        "driver_age": age.astype(np.int64),
        "mileage": mileage,
        "vehicle_age": vehicle_age,
        "urban": urban,
        "prior_claims": prior_claims,
    }
    # A policy that lapses runs for 0.55 of a year on average.
    years = (0.55 + 0.45 * _chance_of_full_year(columns, device) for device in (0, 1))
    return Units(columns, expit(uptake), rate, rate * typical["ratio"], *years)


def _chance_of_full_year(policies: dict, device: np.ndarray | int) -> np.ndarray:
    age, prior_claims = policies["driver_age"], policies["prior_claims"]
    return expit(-0.3 + 1.1 * device + 0.025 * (age - 40) - 0.4 * prior_claims)
