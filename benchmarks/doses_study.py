"""Coverage of the slope, beside DoubleML's, and of the dose-response curve."""

from functools import partial

from peers import double_ml_slope
from store import Cell, Shifted, Study, front_door, main, score_together

from bci_helpers import dose_response
from bci_helpers.simulate import SimulatedDoses, doses

REPLICATES = 400
SIZES = (500, 2000)
DOSES = [4, 6, 6.5]
PEER = "slope, DoubleML"


def slope(study: SimulatedDoses, seed: int) -> list[Shifted]:
    return [Shifted.of(front_door(study, seed, estimand="slope"), study.slope)]


def peer_slope(study: SimulatedDoses, seed: int) -> list[Shifted]:
    return [Shifted.of(double_ml_slope(study, seed), study.slope)]


def slope_in_segment(study: SimulatedDoses, seed: int) -> list[Shifted]:
    return [Shifted.of(front_door(study, seed, estimand="slope", by="segment")["b"], 1.5)]


def curve(study: SimulatedDoses, seed: int) -> list[Shifted]:
    names = {"treatment": "dose", "outcome": "y", "covariates": study.covariates}
    effects = dose_response(study.data, **names, at=DOSES, reference=5, seed=seed)
    return [Shifted.of(effects[dose], study.response(dose) - study.response(5)) for dose in DOSES]


# A name: the analysis, and the labels of its results.
ANALYSES = {
    "slope": (slope, ["slope"]),
    PEER: (peer_slope, [PEER]),
    "slope in a segment": (slope_in_segment, ["slope in segment b"]),
    "curve": (curve, [f"dose {dose} against 5" for dose in DOSES]),
}


def cell(n: int, name: str) -> Cell:
    analyse, results = ANALYSES[name]
    labels = [(n, result) for result in results]
    run = partial(score_together, partial(doses, n), analyse, labels, ["n", "result"])
    return Cell(f"{name}, {n}", run, REPLICATES, {"n": n, "result": PEER} if name == PEER else None)


STUDY = Study("doses", "doses_study.py", [cell(n, name) for n in SIZES for name in ANALYSES])


if __name__ == "__main__":
    main(STUDY)
