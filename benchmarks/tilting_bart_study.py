"""Tilt BART on the mosquito nets and on Kang-Schafer, beside the same fits untilted.

Run as ``python benchmarks/tilting_bart_study.py``.

BART sees the design's covariates, which for Kang-Schafer are the four transforms. The propensity
score comes from BART on those, or from a logistic regression: the right one for Kang-Schafer, and
the usual, slightly wrong one for the nets. "Reweighted only" is the tilt with no way to move BART.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from store import Cell, Study, main

import bci_helpers as bci
from bci_helpers.simulate import Simulated

REPLICATES = 200
ROWS = 500
DRAWS = 800
BART_PROPENSITY_DRAWS = 400  # its tilt is short


class Design(NamedTuple):
    simulator: Callable[..., Simulated]
    logistic: str  # the terms of the logistic propensity score


DESIGNS = {
    "mosquito_nets": Design(bci.simulate.mosquito_nets, "income + health + temperature"),
    "kang_schafer": Design(bci.simulate.kang_schafer, "x1 + x2 + x3 + x4"),
}
TILTS: dict[str, dict[str, Any]] = {
    "tilted": {},
    "tilted, propensity held": {"hold_propensity": True},
    "reweighted only": {"algorithm": "importance"},
}
CELLS = [("none", "untilted")] + [(model, tilt) for model in ("logistic", "BART") for tilt in TILTS]


class Fits:
    """The current replicate's three fits, shared by the cells that use them."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self.seed: int | None = None
        self.made: dict[str, bci.Fit] = {}

    def estimate(self, propensity: str, method: str, study: Simulated, seed: int) -> bci.Effect:
        if seed != self.seed:
            self.made, self.seed = self._fit(study, seed), seed
        outcome = self.made["outcome"]
        if method == "untilted":
            return bci.g_computation(outcome, study.treatment, population=True)
        options = TILTS[method]
        return bci.entropic_tilting(outcome, self.made[propensity], population=True, **options)

    def _fit(self, study: Simulated, seed: int) -> dict[str, bci.Fit]:
        fit = partial(bci.fit, data=study.data, draws=DRAWS, seed=seed)
        treatment, terms = study.treatment, " + ".join(study.covariates)
        outcome = f"{study.outcome} ~ {treatment} + {terms}"
        return {
            "outcome": fit(outcome, engine="bart"),
            "logistic": fit(f"{treatment} ~ {self.design.logistic}"),
            "BART": fit(f"{treatment} ~ {terms}", engine="bart", draws=BART_PROPENSITY_DRAWS),
        }


def run(name: str, replicates: int = REPLICATES) -> pd.DataFrame:
    fits = Fits(DESIGNS[name])
    table = bci.simulation_study(
        partial(fits.design.simulator, ROWS),
        {" / ".join(cell): partial(fits.estimate, *cell) for cell in CELLS},
        replicates=replicates,
        seed=ROWS,
    )
    labels = [(name, ROWS, *cell) for cell in CELLS]
    names = ["design", "n", "propensity", "method"]
    return table.set_axis(pd.MultiIndex.from_tuples(labels, names=names))


STUDY = Study(
    "tilting_bart",
    "tilting_bart_study.py",
    [Cell(name, partial(run, name), REPLICATES) for name in DESIGNS],
)


if __name__ == "__main__":
    main(STUDY)
