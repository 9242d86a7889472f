"""Coverage of `estimate` with time= and horizon=: the risk, the restricted mean and the curve."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from store import Cell, Shifted, Study, front_door, main, score_together

from bci_helpers.simulate import SimulatedSurvival, survival

REPLICATES = 400
RESULTS = ["risk difference", "restricted mean", "treated survival, midway"]
# A label: how the study is simulated, and the options of `estimate`.
CELLS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "200 rows": ({"n": 200}, {}),
    "1,000 rows": ({"n": 1000}, {}),
    "1,000 rows, heavy censoring": ({"n": 1000, "censoring": 2.5}, {}),
    "500 rows, few events": ({"n": 500}, {"horizon": 2}),
}


def analyse(options: dict[str, Any], study: SimulatedSurvival, seed: int) -> list[Shifted]:
    study = replace(study, **options)
    effect = front_door(study, seed, time=study.time, horizon=study.horizon)
    risk = study.survival(study.horizon, 0) - study.survival(study.horizon, 1)
    curve = effect.survival().query("arm == 1")
    _, time, *band = curve.iloc[np.abs(curve["time"] - study.horizon / 2).argmin()]
    mean, lower, upper = np.array(band) - study.survival(time, 1)
    lived = study.restricted_mean(1) - study.restricted_mean(0)
    return [
        Shifted.of(effect, risk),
        Shifted.of(effect.restricted_mean(), lived),
        Shifted(mean, (lower, upper)),
    ]


def cell(name: str) -> Cell:
    (design, options), labels = CELLS[name], [(name, result) for result in RESULTS]
    simulator, analysis = partial(survival, **design), partial(analyse, options)
    run = partial(score_together, simulator, analysis, labels, ["design", "result"])
    return Cell(name, run, REPLICATES)


STUDY = Study("survival", "survival_study.py", [cell(name) for name in CELLS])


if __name__ == "__main__":
    main(STUDY)
