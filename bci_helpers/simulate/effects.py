"""A design whose effect differs from row to row, for judging conditional effects."""

from functools import partial

import numpy as np
from scipy.special import expit

from bci_helpers.errors import choose
from bci_helpers.simulate.population import Seed, Simulated, Units, numbered, plain_study


def varying_effect(n: int = 2000, *, shape: str = "smooth", seed: Seed = None) -> Simulated:
    """Ten standard normal covariates, of which ``x1`` to ``x3`` change the effect.

    ``x1``, ``x4`` and ``x5`` confound, and the noise has an SD of 1. Each row's true effect is
    ``mu1 - mu0``.

    Parameters
    ----------
    shape : {"smooth", "steps", "constant"}
        The effect is ``0.5 + sin(x1) + 0.5 x2 expit(2 x3)``; or ``-0.5``, plus 1.5 where
        ``x1 > 0.3``, plus 1 where both ``x2 > -0.5`` and ``x3 < 0.5``; or 0.5 for everyone.
    """
    return plain_study(POPULATIONS[choose(shape, POPULATIONS, "shape")], n, seed, sd=1)


def _units(shape: str, rng: np.random.Generator, n: int) -> Units:
    x = rng.standard_normal((10, n))
    x1, x2, x3, x4, x5, x6 = x[:6]
    propensity = expit(0.4 * x1 + 0.6 * x4 - 0.5 * np.abs(x5) + 0.2)
    untreated = x1 + 1.5 * np.tanh(x4) + 0.5 * x5**2 + 0.5 * x2 * x6
    effect = {
        "smooth": 0.5 + np.sin(x1) + 0.5 * x2 * expit(2 * x3),
        "steps": -0.5 + 1.5 * (x1 > 0.3) + 1.0 * ((x2 > -0.5) & (x3 < 0.5)),
        "constant": np.full(n, 0.5),
    }[shape]
    return Units(numbered("x", x), propensity, untreated, untreated + effect)


POPULATIONS = {shape: partial(_units, shape) for shape in ("smooth", "steps", "constant")}
