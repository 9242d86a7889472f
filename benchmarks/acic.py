"""The default of `estimate` on the ACIC 2016 competition, beside its entrants and other peers.

    python benchmarks/acic.py FOLDER

The competition (Dorie, Hill, Shalit, Scott & Cervone, 2019) has 77 settings on 4,802 real rows of
58 covariates. Its data are not ours to distribute: its organisers' R package, aciccomp2016,
generates them. FOLDER holds

- covariates.parquet;
- replicate2.parquet, with the columns setting, z, y, mu0 and mu1, each setting's rows in the
  covariates' order;
- entrants.csv, with the columns method, setting, replicate, est, lower and upper.

The default was tuned on replicate 1, so replicate 2 is the one scored; the book's page of studies
says how far that is a blind test. The target is the ATT in the sample, and errors and lengths are
in SDs of the outcome. The slow peers run on every eighth set.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from awkward import simulated
from joblib import Parallel, delayed
from peers import double_ml, stochtree_att
from store import front_door, store

from bci_helpers.simulate import Simulated

REPLICATE = 2
FEW_SETTINGS = range(1, 78, 8)
SAMPLE_ATT = {"estimand": "att", "population": False}
QUICK: dict[str, Callable[[Simulated, int], Any]] = {
    "bci_helpers": partial(front_door, **SAMPLE_ATT),
    "DoubleML": partial(double_ml, score="ATTE"),
}
SLOW: dict[str, Callable[[Simulated, int], Any]] = {
    "DoubleML, tuned": partial(double_ml, score="ATTE", tuned=True),
    "stochtree BART": partial(stochtree_att, causal_forest=False),
    "stochtree BCF": partial(stochtree_att, causal_forest=True),
}


def analyse(covariates: pd.DataFrame, rows: pd.DataFrame, setting: int) -> list[dict[str, Any]]:
    """Run our default and the peers on one set. A refusal has no estimate, and so misses."""
    data = covariates.assign(a=rows["z"].to_numpy(), y=rows["y"].to_numpy())
    study, results = simulated(data, np.nan, list(covariates)), []
    for method, estimator in (QUICK | (SLOW if setting in FEW_SETTINGS else {})).items():
        result, start = {"method": method, "setting": setting}, time.perf_counter()
        try:
            effect = estimator(study, setting)
            result["est"], (result["lower"], result["upper"]) = effect.mean, effect.interval()
        except ValueError as refusal:
            print(method, setting, refusal)
        results.append(result | {"seconds": time.perf_counter() - start})
    return results


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Score each method, best first."""
    scored = results.assign(
        squared=((results["est"] - results["truth"]) / results["sd"]) ** 2,
        covered=results["truth"].between(results["lower"], results["upper"]),
        length=(results["upper"] - results["lower"]) / results["sd"],
        refused=results["est"].isna(),
    ).groupby("method")
    rmse = np.sqrt(scored["squared"].mean())
    table = {
        "entrant": scored["seconds"].count() == 0,
        "rmse": rmse,
        "rmse_mcse": scored["squared"].sem() / (2 * rmse),
        "coverage": scored["covered"].mean(),
        "length": scored["length"].mean(),
        "failures": scored["refused"].sum(),
        "seconds": scored["seconds"].median(),
    }
    return pd.DataFrame(table).sort_values("rmse")


def run(folder: Path, replicate: int = REPLICATE) -> pd.DataFrame:
    covariates = pd.read_parquet(folder / "covariates.parquet")
    sets = pd.read_parquet(folder / f"replicate{replicate}.parquet")
    entrants = pd.read_csv(folder / "entrants.csv").query("replicate == @replicate")
    runs = Parallel(n_jobs=-1)(
        delayed(analyse)(covariates, rows, setting) for setting, rows in sets.groupby("setting")
    )
    truth = sets.query("z == 1").eval("truth = mu1 - mu0").groupby("setting")["truth"].mean()
    results = pd.concat([entrants, *map(pd.DataFrame, runs)])
    results = results.join(truth, "setting").join(
        sets.groupby("setting")["y"].std().rename("sd"), "setting"
    )
    every = results[~results["method"].isin(SLOW)]
    few = results[results["setting"].isin(FEW_SETTINGS) & results["seconds"].notna()]
    return pd.concat({77: summarise(every), len(FEW_SETTINGS): summarise(few)}, names=["sets"])


if __name__ == "__main__":
    folder, sys.orig_argv[-1] = Path(sys.argv[1]), "FOLDER"  # the stored command names no machine
    store("acic", run(folder))
