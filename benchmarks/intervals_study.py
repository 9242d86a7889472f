"""Bias, RMSE and coverage of every method, beside AIPW, TMLE and DoubleML, on six designs.

python benchmarks/intervals_study.py
python benchmarks/intervals_study.py balanced  # the balanced bootstrap alone, more precisely
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from peers import double_ml, zepid_estimate
from store import Cell, Estimator, Shared, Study, front_door, main, parser, score

import bci_helpers as bci
from bci_helpers.simulate import Simulated

DESIGNS = [
    "orihara",
    "many_covariates",
    "mosquito_nets",
    "binary_outcome",
    "count_outcome",
    "kang_schafer",
]
REPLICATES = {500: 300, 2000: 150, 200: 300}
DRAWS = 400
COLUMNS = ["design", "n", "models", "estimator"]
DEFAULT = "stack + one-step"
ALL, FIRST = ["x1", "x2", "x3", "x4"], ["x1"]
PAPER_MODELS = {  # the covariates of the propensity, and of the outcome model
    "both right": (ALL, ALL),
    "outcome right": (FIRST, ALL),
    "propensity right": (ALL, FIRST),
    "both wrong": (FIRST, FIRST),
}
ON_TWO_FITS = {
    "g-computation": lambda study, outcome, _: bci.g_computation(
        outcome, study.treatment, population=True
    ),
    "IPTW": lambda study, _, propensity: bci.iptw(
        propensity, study.outcome, exposure=study.exposure
    ),
    "Liao-Zigler": lambda study, _, propensity: bci.liao_zigler(
        propensity, study.outcome, exposure=study.exposure, se="least_squares"
    ),
    "tilting": lambda _, *fits: bci.entropic_tilting(*fits),
    "tilting, held": lambda _, *fits: bci.entropic_tilting(*fits, hold_propensity=True),
    "one-step": lambda _, *fits: bci.one_step(*fits),
    "Bayesian bootstrap": lambda _, *fits: bci.balanced_bootstrap(
        *fits, balance=False, draws=DRAWS
    ),
    "balanced bootstrap": lambda _, *fits: bci.balanced_bootstrap(*fits, draws=DRAWS),
}
FLEXIBLE: dict[str, Estimator] = {
    "balanced splines": partial(front_door, method="balanced_bootstrap", draws=DRAWS),
    "DoubleML": double_ml,
    DEFAULT: front_door,
}
ZEPID = {"AIPW": "AIPTW", "TMLE": "TMLE"}
ONE_FIT = {"g-computation": 0, "IPTW": 1, "Liao-Zigler": 1}  # which of the two each uses

type Columns = Sequence[list[str]] | None


def parametric(shared: Shared, name: str, columns: Columns, study: Simulated, seed: int) -> Any:
    """Apply a method to main-effects regressions, which one replicate's methods share."""
    for_propensity, for_outcome = columns or (study.covariates, study.covariates)
    outcome = f"{study.outcome} ~ {' + '.join([study.treatment, *for_outcome])}"
    propensity = f"{study.treatment} ~ {' + '.join(for_propensity)}"
    fit = partial(bci.fit, data=study.data, draws=DRAWS, seed=seed)
    fits = (
        shared.get(seed, outcome, partial(fit, outcome, exposure=study.exposure)),
        shared.get(seed, propensity, partial(fit, propensity)),
    )
    used = (outcome, propensity)[ONE_FIT[name]] if name in ONE_FIT else (outcome, propensity)
    return shared.get(seed, (name, used), partial(ON_TWO_FITS[name], study, *fits))


def zepid(name: str, columns: Columns, study: Simulated, seed: int) -> Any:
    return zepid_estimate(ZEPID[name], study, *(columns or (study.covariates, study.covariates)))


def specifications(design: str) -> dict[str, Columns]:
    return dict(PAPER_MODELS) if design == "orihara" else {"linear": None}


def run_parametric(design: str, n: int, methods: list[str], replicates: int) -> pd.DataFrame:
    shared = Shared()
    estimators = {
        (design, n, models, name): partial(parametric, shared, name, columns)
        for models, columns in specifications(design).items()
        for name in methods
    }
    return score(partial(getattr(bci.simulate, design), n), estimators, COLUMNS, replicates)


def run_peer(labels: tuple, estimator: Estimator, replicates: int) -> pd.DataFrame:
    """Score a peer against its own estimand.

    A peer is given each row's outcome per unit of exposure. So it estimates the mean of the rows'
    rates, where the package estimates all events over all time.
    """
    design, n, *_ = labels
    simulator = getattr(bci.simulate, design)
    population = simulator(400_000, seed=0)
    truth = np.mean(population.mu1 - population.mu0)
    return score(
        lambda seed: replace(simulator(n, seed=seed), ate=truth),
        {labels: estimator},
        COLUMNS,
        replicates,
    )


def cells(design: str, n: int) -> list[Cell]:
    """Return the cells of one design at one size."""
    replicates, simulator = REPLICATES[n], partial(getattr(bci.simulate, design), n)
    regressions = partial(run_parametric, design, n, list(ON_TWO_FITS))
    found = [Cell(f"{design}, {n}, regressions", regressions, replicates)]
    others = {("flexible", name): estimator for name, estimator in FLEXIBLE.items()} | {
        (models, name): partial(zepid, name, columns)
        for models, columns in specifications(design).items()
        for name in ZEPID
    }
    for (models, name), estimator in others.items():
        labels = design, n, models, name
        if name in [*ZEPID, "DoubleML"]:
            run, peer = (
                partial(run_peer, labels, estimator),
                dict(zip(COLUMNS, labels, strict=True)),
            )
        else:
            run, peer = partial(score, simulator, {labels: estimator}, COLUMNS), None
        found.append(Cell(", ".join(map(str, labels)), run, replicates, peer))
    return found


def arrange(table: pd.DataFrame) -> pd.DataFrame:
    """Put each peer beside the methods that have the same models."""
    orders = {
        "n": list(REPLICATES),
        "design": DESIGNS,
        "models": [*PAPER_MODELS, "linear", "flexible"],
        "estimator": [*ON_TWO_FITS, *ZEPID, *FLEXIBLE],
    }
    return table.sort_values(list(orders), key=lambda labels: labels.map(orders[labels.name].index))


STUDY = Study(
    "intervals",
    "intervals_study.py",
    [cell for n in REPLICATES for design in DESIGNS for cell in cells(design, n)],
    arrange,
)
BALANCED = Study(
    "balanced",
    "intervals_study.py balanced",
    [Cell("orihara, 500", partial(run_parametric, "orihara", 500, ["balanced bootstrap"]), 1000)],
)


if __name__ == "__main__":
    arguments = parser()
    arguments.add_argument("study", nargs="?", choices=["balanced"])
    options = arguments.parse_args()
    main(BALANCED if options.study else STUDY, options)
