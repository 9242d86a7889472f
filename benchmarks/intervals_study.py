"""Bias, RMSE and coverage of every method, beside AIPW, TMLE and DoubleML, on six designs.

    python benchmarks/intervals_study.py           # about 90 minutes of processor time
    python benchmarks/intervals_study.py balanced  # the balanced bootstrap alone, more precisely

Finished cells wait in the temporary folder until the table is stored, so an interrupted run
resumes.
"""

import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import joblib
import pandas as pd
from peers import double_ml, zepid_estimate
from store import front_door, store

import bci_helpers as bci
from bci_helpers.book.studies import Estimator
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
        propensity, study.outcome, exposure=study.exposure
    ),
    "tilting": lambda _, *fits: bci.entropic_tilting(*fits),
    "tilting, held": lambda _, *fits: bci.entropic_tilting(*fits, hold_propensity=True),
    "one-step": lambda _, *fits: bci.one_step(*fits),
    "Bayesian bootstrap": lambda _, *fits: bci.balanced_bootstrap(
        *fits, balance=False, draws=DRAWS
    ),
    "balanced bootstrap": lambda _, *fits: bci.balanced_bootstrap(*fits, draws=DRAWS),
}
latest_fits: dict[tuple, tuple[bci.Fit, bci.Fit]] = {}


def parametric(
    name: str, columns: Sequence[list[str]] | None, study: Simulated, seed: int
) -> object:
    """Apply a method to main-effects regressions, which one replicate's methods share."""
    for_propensity, for_outcome = columns or (study.covariates, study.covariates)
    if name in ("AIPW", "TMLE"):
        return zepid_estimate(name.replace("AIPW", "AIPTW"), study, for_propensity, for_outcome)
    formulas = (
        f"{study.outcome} ~ {' + '.join([study.treatment, *for_outcome])}",
        f"{study.treatment} ~ {' + '.join(for_propensity)}",
    )
    if (key := (formulas, seed, joblib.hash(study.data))) not in latest_fits:
        latest_fits.clear()
        fit = partial(bci.fit, data=study.data, draws=DRAWS, seed=seed)
        latest_fits[key] = fit(formulas[0], exposure=study.exposure), fit(formulas[1])
    return ON_TWO_FITS[name](study, *latest_fits[key])


def estimators(design: str, only: str | None) -> dict[str, Estimator]:
    """Label each estimator "models/method". All but the default are run together."""
    if only == DEFAULT:
        return {f"flexible/{DEFAULT}": front_door}
    specifications = PAPER_MODELS if design == "orihara" else {"linear": None}
    chosen = {
        f"{models}/{name}": partial(parametric, name, columns)
        for models, columns in specifications.items()
        for name in ([only] if only else [*ON_TWO_FITS, "AIPW", "TMLE"])
    }
    flexible = {
        "flexible/balanced splines": partial(front_door, method="balanced_bootstrap", draws=DRAWS),
        "flexible/DoubleML": double_ml,
    }
    return chosen if only else chosen | flexible


def cell(design: str, n: int, replicates: int, only: str | None = None) -> pd.DataFrame:
    """Run one design at one size."""
    simulator = partial(getattr(bci.simulate, design), n)
    table = bci.simulation_study(
        simulator, estimators(design, only), replicates=replicates, seed=1, n_jobs=-1
    )
    labels = [(design, n, *label.split("/")) for label in table.index]
    return table.set_axis(
        pd.MultiIndex.from_tuples(labels, names=["design", "n", "models", "estimator"])
    )


if __name__ == "__main__":
    import intervals_study  # so that the workers import these functions, and share their cache

    memory = joblib.Memory(Path(tempfile.gettempdir()) / "bci-intervals")
    cached = memory.cache(intervals_study.cell)
    if sys.argv[1:] == ["balanced"]:
        store("balanced", cached("orihara", 500, 1000, "balanced bootstrap"))
    else:
        grid = [(design, *size) for size in REPLICATES.items() for design in DESIGNS]
        cells = [cached(*each, only) for each in grid for only in (None, DEFAULT)]
        store("intervals", pd.concat(cells))
    memory.clear(warn=False)  # or the next run would not see changes to the package
