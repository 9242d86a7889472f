"""Randomised trials shaped like those of Horan & Johnson (1971) and Wilson et al. (2017)."""

from functools import partial
from string import ascii_lowercase
from types import MappingProxyType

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

#: Each arm's true effect in `horan` against the waiting list, in pounds.
HORAN_EFFECTS = MappingProxyType(
    {"delayed": 0.0, "placebo": -2.0, "scheduled": -3.0, "experimental": -5.0}
)
HORAN_ARM_SIZES = np.array([22, 20, 19, 19])

# The Wilson trial's levels, the reference first, with their rough shares.
GENDERS = {"Female": 0.59, "Male": 0.41}
ALL_GENDERS = {"Female": 0.588, "Male": 0.41, "Transgender": 0.002}
PARTNERS = {"1": 0.29, "2": 0.18, "3": 0.14, "4": 0.1, "5": 0.09}
PARTNERS |= {"6": 0.05, "7": 0.03, "8": 0.02, "9": 0.01, "10+": 0.09}
ETHNIC_GROUPS = {
    "White/ White British": 0.74,
    "Asian/ Asian British": 0.06,
    "Black/ Black British": 0.09,
    "Mixed/ Multiple ethnicity": 0.09,
    "Other": 0.02,
}
MSM = ["other", "msm", "not known"]
GROUPS = ["Control", "SH:24"]
LAUNCH = ["0 = dor pre-launch", "1 = dor post-launch"]


def horan(n: int = 80, *, seed: Seed = None) -> Simulated:
    """A four-arm weight-loss trial with the columns of ``load("horan1971")``.

    The truths compare ``experimental`` with ``delayed``, and ``propensity`` is the chance of the
    first among the rows of those two arms: keep only those rows before estimating.
    `HORAN_EFFECTS` has every arm's effect, which is the same for each woman.
    """
    rng = np.random.default_rng(seed)
    arm = np.searchsorted(HORAN_ARM_SIZES.cumsum() / 80, (np.arange(n) + 0.5) / n)
    pre = np.round(4 * (100 + rng.gamma(7, 7.3, n))) / 4  # the scale reads quarter pounds
    mu0 = 151 + 0.92 * (pre - 151)
    post = rng.normal(mu0 + np.array(list(HORAN_EFFECTS.values()))[arm], 6)
    columns = {
        "sl": [ascii_lowercase[place % 26] for place in np.arange(n) - np.searchsorted(arm, arm)],
        "sn": np.arange(1, n + 1),
        "treatment": pd.Categorical.from_codes(arm, list(HORAN_EFFECTS), ordered=True),
        "pre": pre,
        "post": np.round(4 * post) / 4,
    }
    effect = HORAN_EFFECTS["experimental"]
    units = Units({"pre": pre}, np.full(n, 19 / (19 + 22)), mu0, mu0 + effect)
    return package(units, columns, (effect, effect, effect), treatment="treatment", outcome="post")


def wilson(n: int = 400, *, seed: Seed = None) -> Simulated:
    """A trial of online STI testing with the columns of ``load("wilson2017")``.

    The offer has one log odds ratio for everyone, so its effect on the probability varies.
    """
    rng = np.random.default_rng(seed)
    units, tx, chance = assign(_wilson_units, n, rng)
    age = pd.Series(units.columns["age"])
    columns = {"id": np.arange(1, n + 1), "tx": tx, "anytest": rng.binomial(1, chance)}
    return package(
        units,
        columns | units.columns | {"agez": (age - age.mean()) / age.std()},
        population_effects(_wilson_units),
        treatment="tx",
        outcome="anytest",
        covariates=["agez", "gender", "msm", "ethnicgrp", "partners"],
    )


def wilson_full(n: int = 2063, *, seed: Seed = None, missing: bool = True) -> Simulated:
    """The whole trial, with the columns of ``load("wilson2017_full")`` and lost outcomes.

    Predictions are missing at random given the arm and the covariates: controls, and above all the
    controls least likely to test, are lost more often, so the complete cases' raw difference is
    too small. The truths are for everyone randomised. ``missing=False`` with the same seed gives
    the same people with nothing lost.
    """
    rng = np.random.default_rng(seed)
    units, tx, chance = assign(_full_units, n, rng)
    tested = rng.binomial(1, chance)
    diagnosed = tested * rng.binomial(1, 0.045, n)
    cured = diagnosed * rng.binomial(1, 0.7, n)
    day = rng.integers(1, 42, n)
    outcomes = {
        "anytest_sr": tested | rng.binomial(1, 0.33, n),
        "anydiag_sr": diagnosed,
        "anytreat_sr": cured,
        "anytest": tested,
        "anydiag": diagnosed,
        "anytreat": cured,
        "time_test": np.where(tested, day, 42),
        "time_treat": np.where(cured, day + 7, 84),
    }
    lost = missing & (rng.random(n) < expit(np.where(tx, -2.1, 0.3 - 7 * units.mu0)))
    person = units.columns
    columns = {
        "anon_id": np.arange(1, n + 1),
        "group": pd.Categorical.from_codes(tx, GROUPS, ordered=True),
        "imd_decile": 1 + rng.binomial(9, 0.275, n),
        **{name: person[name] for name in ["partners", "gender", "msm", "ethnicgrp", "age"]},
        **{name: np.where(lost, np.nan, values) for name, values in outcomes.items()},
        "sh24_launch": draw_levels(rng, n, dict.fromkeys(LAUNCH, 0.5)),
        "tx": tx,
    }
    return package(
        units, columns, population_effects(_full_units), treatment="tx", outcome="anytest"
    )


def _wilson_units(rng: np.random.Generator, n: int, full: bool = False) -> Units:
    gender = draw_levels(rng, n, ALL_GENDERS if full else GENDERS)
    partners, ethnic_group = draw_levels(rng, n, PARTNERS), draw_levels(rng, n, ETHNIC_GROUPS)
    age = 16 + rng.binomial(14, rng.beta(2.2, 2.2, n))
    male = gender.codes == 1
    msm = male * rng.choice(3, n, p=[0.66, 0.31, 0.03] if full else [0.65, 0.35, 0])
    log_odds = (
        -1.3
        + 0.07 * (age - 23)
        - 0.7 * male
        + 0.4 * (msm == 1)
        + 0.3 * np.log(partners.codes + 1.0)
        + np.array([0, -0.1, -0.3, -0.3, -0.4])[ethnic_group.codes]
    )
    columns = {
        "gender": gender,
        "partners": partners,
        "msm": pd.Categorical.from_codes(msm, MSM if full else MSM[:2], ordered=True),
        "ethnicgrp": ethnic_group,
        "age": age,
    }
    return Units(columns, np.full(n, 0.5), expit(log_odds), expit(log_odds + 0.95))


_full_units = partial(_wilson_units, full=True)
