"""Coverage of every method of `estimate`, bar Liao-Zigler, on awkward but ordinary data."""

from collections.abc import Callable
from functools import partial

from awkward import CASES
from store import METHODS, Cell, Study, front_door, main, score

from bci_helpers.simulate import Simulated

REPLICATES = 300
DRAWS = 1000


def cell(case: Callable[[int], Simulated]) -> Cell:
    estimators = {
        (case.__name__, name): partial(front_door, method=name, draws=DRAWS) for name in METHODS
    }
    return Cell(
        case.__name__, partial(score, case, estimators, ["design", "estimator"]), REPLICATES
    )


STUDY = Study("awkward", "awkward_study.py", [cell(case) for case in CASES])


if __name__ == "__main__":
    main(STUDY)
