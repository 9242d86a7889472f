"""Coverage of every method of `estimate`, bar Liao-Zigler, on awkward but ordinary data."""

from functools import partial

import pandas as pd
from awkward import CASES
from store import front_door, store

import bci_helpers as bci
from bci_helpers.estimators.methods import METHODS

REPLICATES = 300
DRAWS = 1000
ESTIMATORS = {
    name: partial(front_door, method=name, draws=DRAWS) for name in METHODS if name != "liao_zigler"
}


def run(replicates: int = REPLICATES, seed: int = 1) -> pd.DataFrame:
    tables = {
        case.__name__: bci.simulation_study(
            case, ESTIMATORS, replicates=replicates, seed=seed, n_jobs=-1
        )
        for case in CASES
    }
    return pd.concat(tables, names=["design"])


if __name__ == "__main__":
    store("awkward", run())
