"""Designs for comparing estimators. The treatment is ``a`` and the outcome ``y`` throughout."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from bci_helpers.simulate.population import (
    Seed,
    Simulated,
    Units,
    assign,
    draw_levels,
    numbered,
    package,
    plain_study,
    population_effects,
)


def orihara(n: int = 500, *, seed: Seed = None) -> Simulated:
    """The design of Orihara, Momozaki & Sugasawa (2025): every unit's effect is 110.

    The outcome is linear, and the propensity logistic, in the independent standard normals
    ``x1`` to ``x4``. The paper's wrong models keep ``x1`` alone.
    """
    rng = np.random.default_rng(seed)
    units, a, mean = assign(_orihara_units, n, rng)
    return package(units, units.columns | {"a": a, "y": rng.normal(mean)}, (110.0, 110.0, 110.0))


def kang_schafer(n: int = 500, *, seed: Seed = None) -> Simulated:
    """`orihara`, seen through the transforms ``z1`` to ``z4`` of Kang & Schafer (2007).

    The transforms are the ``covariates``, and models linear in them are wrong. ``x1`` to ``x4``
    stay in the table, so that either model can be made right.
    """
    study = orihara(n, seed=seed)
    x1, x2, x3, x4 = (study.data[name] for name in study.covariates)
    transforms = {
        "z1": np.exp(x1 / 2),
        "z2": x2 / (1 + np.exp(x1)) + 10,
        "z3": (x1 * x3 / 25 + 0.6) ** 3,
        "z4": (x2 + x4 + 20) ** 2,
    }
    return replace(study, data=study.data.assign(**transforms), covariates=list(transforms))


def binary_outcome(n: int = 1000, *, seed: Seed = None) -> Simulated:
    """A 0/1 outcome with six covariates; the effects are risk differences.

    Both the risk and the propensity are mildly nonlinear on the logit scale.
    """
    return plain_study(_binary_units, n, seed)


def count_outcome(n: int = 1000, *, seed: Seed = None) -> Simulated:
    """A Poisson outcome with six covariates; the effects are differences in rates.

    ``exposure`` runs from 0.5 to 3 and is longer, on average, where ``x4`` is 1. An arm's rate
    is its expected events over its expected exposure, so those rows count for more.
    """
    rng = np.random.default_rng(seed)
    units, a, rate = assign(_count_units, n, rng)
    exposure = rng.uniform(0.5, 2 + units.columns["x4"])
    columns = units.columns | {"a": a, "exposure": exposure, "y": rng.poisson(rate * exposure)}
    return package(units, columns, population_effects(_count_units), exposure="exposure")


def many_covariates(n: int = 2000, *, seed: Seed = None) -> Simulated:
    """A continuous outcome with 32 covariates, interactions, thresholds and unequal effects.

    ``x1`` to ``x14`` are correlated normals, ``s1`` to ``s6`` skewed, ``b1`` to ``b9`` binary and
    ``c1`` to ``c3`` categorical. Some confound, some move only the treatment or only the
    outcome, and about half do nothing. Every propensity lies between 0.05 and 0.95.
    """
    return plain_study(_many_units, n, seed, sd=1.5)


def _orihara_units(rng: np.random.Generator, n: int) -> Units:
    x1, x2, x3, x4 = x = rng.standard_normal((4, n))
    mu0 = 100 + 13.7 * (2 * x1 + x2 + x3 + x4)
    return Units(numbered("x", x), expit(x1 - 0.5 * x2 + 0.25 * x3 + 0.1 * x4), mu0, mu0 + 110)


def _binary_units(rng: np.random.Generator, n: int) -> Units:
    """Three normals (two correlated), two indicators and a uniform."""
    x1, noise, x3 = rng.standard_normal((3, n))
    x2 = 0.4 * x1 + np.sqrt(1 - 0.4**2) * noise
    x4, x5, x6 = rng.binomial(1, 0.4, n), rng.binomial(1, 0.25, n), rng.uniform(-1, 1, n)
    uptake = -0.5 + 0.6 * x1 - 0.4 * x2 + 0.3 * np.abs(x3) + 0.5 * x4 - 0.4 * x1 * x5
    risk = -1.2 + 0.7 * x1 - 0.4 * x2 + 0.2 * x3**2 + 0.5 * x4 + 0.3 * x2 * x5 + 0.5 * x6
    columns = numbered("x", [x1, x2, x3, x4, x5, x6])
    return Units(columns, expit(uptake), expit(risk), expit(risk + 0.6 + 0.3 * x4 - 0.2 * x1))


def _count_units(rng: np.random.Generator, n: int) -> Units:
    """The binary design's covariates and propensity, with rates in place of risks."""
    units = _binary_units(rng, n)
    x1, x2, x3, x4, x5, x6 = units.columns.values()
    rate = np.exp(0.6 * np.tanh(x1) - 0.25 * x2 + 0.2 * np.abs(x3) + 0.3 * x4 + 0.4 * x5 * x6)
    ratio, time = np.exp(-0.3 - 0.15 * x4 + 0.1 * x2), 1.25 + x4 / 2
    return Units(units.columns, units.propensity, rate, rate * ratio, time, time)


def _many_units(rng: np.random.Generator, n: int) -> Units:
    shared = rng.standard_normal(n)
    x = 0.5 * shared + np.sqrt(0.75) * rng.standard_normal((14, n))
    s = np.exp(0.2 * shared + 0.6 * rng.standard_normal((6, n)))
    b = (rng.random((9, n)) < np.linspace(0.5, 0.1, 9)[:, None]).astype(np.int64)
    c = [
        draw_levels(rng, n, dict(zip("ABCDE", shares, strict=False)))
        for shares in ([0.5, 0.3, 0.2], [0.4, 0.3, 0.2, 0.1], [0.2] * 5)
    ]
    columns = numbered("x", x) | numbered("s", s) | numbered("b", b) | numbered("c", c)
    x1, x2, x3, x4, x5, x6, x7, x8, *_ = x
    s1, s2, *_ = s
    b1, b2, b3, b4, *_ = b
    c1, c2, _ = c
    uptake = (
        -0.7
        + 0.5 * x1
        + 0.7 * (x2 > 0.5)
        + 0.3 * x3 * x4
        - 0.3 * x7
        + 0.5 * np.log(s1)
        + 0.5 * b1
        - 0.4 * b4
        + np.array([0, 0.4, -0.4])[c1.codes]
    )
    mu0 = (
        10
        + x1
        + 1.5 * (x2 > 0.5)
        + 0.7 * x3 * x4
        + np.sin(2 * x5)
        + 0.4 * x6**2
        + 0.2 * x8
        + 1.2 * np.log(s1)
        + 0.5 * np.minimum(s2, 2) * b2
        + 0.8 * b1
        + np.array([0, 0.6, -0.6])[c1.codes]
        + np.array([0, 0.3, 0.6, -0.5])[c2.codes]
    )
    effect = 1.5 + 0.8 * np.tanh(x1) + b1 - 0.8 * (s2 > 1.5) + 0.5 * b3
    return Units(columns, 0.05 + 0.9 * expit(uptake), mu0, mu0 + effect)
