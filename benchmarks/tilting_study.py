"""Repeat Table 1 of Orihara, Momozaki & Sugasawa (2025), and add the held-propensity variant.

Run as ``python benchmarks/tilting_study.py``.

The outcome's raw coefficients have the paper's N(0, 20²) priors. Its InverseGamma(2.5, 2.5) is a
prior on the variance, which a Bambi prior on sigma cannot state. InverseGamma(5, 5) on sigma has
the same upper tail and, at the true sigma of 1, the same slope of the log density. The propensity
has the package's default priors.
"""

from collections.abc import Callable
from functools import partial

import bambi as bmb
import pandas as pd
from store import Cell, Shared, Study, main, score

import bci_helpers as bci
from bci_helpers.simulate import Simulated

REPLICATES = 1000
SIZES = (500, 1500)
TERMS = {"right": "x1 + x2 + x3 + x4", "wrong": "x1"}
PRIORS = {
    "Intercept": bmb.Prior("Normal", mu=0, sigma=20),
    "common": bmb.Prior("Normal", mu=0, sigma=20),
    "sigma": bmb.Prior("InverseGamma", alpha=5, beta=5),
}
METHODS: dict[str, Callable[[bci.Fit, bci.Fit], bci.Effect]] = {
    "g-computation": lambda outcome, _: bci.g_computation(outcome, "a"),
    "tilted": bci.entropic_tilting,
    "tilted, propensity held": partial(bci.entropic_tilting, hold_propensity=True),
    "Saarela's bootstrap": partial(bci.balanced_bootstrap, balance=False, draws=400),
}
ROWS = [  # propensity, outcome, method
    ("right", "right", "g-computation"),
    ("right", "right", "tilted"),
    ("right", "right", "tilted, propensity held"),
    ("wrong", "right", "tilted"),
    ("wrong", "right", "tilted, propensity held"),
    *(("right", "wrong", method) for method in METHODS),
]


def estimate(shared: Shared, row: tuple[str, str, str], study: Simulated, seed: int) -> bci.Effect:
    propensity, outcome, method = row
    fit = partial(bci.fit, data=study.data, engine="laplace", draws=1000, seed=seed)
    formulas = {f"y ~ a + {TERMS[outcome]}": PRIORS, f"a ~ {TERMS[propensity]}": None}
    fits = [
        shared.get(seed, formula, partial(fit, formula, priors=priors))
        for formula, priors in formulas.items()
    ]
    return METHODS[method](*fits)


def run(n: int, replicates: int) -> pd.DataFrame:
    shared = Shared()
    estimators = {(*row, n): partial(estimate, shared, row) for row in ROWS}
    columns = ["propensity", "outcome", "method", "n"]
    return score(partial(bci.simulate.orihara, n), estimators, columns, replicates, seed=n)


STUDY = Study(
    "tilting", "tilting_study.py", [Cell(f"{n} rows", partial(run, n), REPLICATES) for n in SIZES]
)


if __name__ == "__main__":
    main(STUDY)
