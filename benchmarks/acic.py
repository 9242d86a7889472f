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

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from awkward import simulated
from peers import double_ml, stochtree_att
from store import Cell, Estimator, Study, front_door, main, parser

from bci_helpers.simulate import Simulated

REPLICATE = 2
SETTINGS = range(1, 78)
FEW_SETTINGS = SETTINGS[::8]
SAMPLE_ATT = {"estimand": "att", "population": False}
OURS = "bci_helpers"
METHODS: dict[str, Estimator] = {
    OURS: partial(front_door, **SAMPLE_ATT),
    "DoubleML": partial(double_ml, score="ATTE"),
    "DoubleML, tuned": partial(double_ml, score="ATTE", tuned=True),
    "stochtree BART": partial(stochtree_att, causal_forest=False),
    "stochtree BCF": partial(stochtree_att, causal_forest=True),
}
QUICK = [OURS, "DoubleML"]


def data_sets(folder: Path, settings: Iterable[int]) -> Iterator[tuple[int, Simulated]]:
    """Read each setting's table. Its ``att`` is the sample's."""
    covariates = pd.read_parquet(folder / "covariates.parquet")
    sets = pd.read_parquet(folder / f"replicate{REPLICATE}.parquet").groupby("setting")
    for setting in settings:
        z, y, mu0, mu1 = (sets.get_group(setting)[c].to_numpy() for c in ("z", "y", "mu0", "mu1"))
        study = simulated(covariates.assign(a=z, y=y), np.nan, list(covariates))
        yield setting, replace(study, att=np.mean((mu1 - mu0)[z == 1]), mu0=mu0, mu1=mu1)


def describe(setting: int, study: Simulated) -> dict[str, Any]:
    return {"setting": setting, "truth": study.att, "sd": study.data["y"].std()}


def analyse(folder: Path, method: str, settings: Iterable[int]) -> pd.DataFrame:
    """Run one method on some sets. A refusal has no estimate, and so misses."""
    results = []
    for setting, study in data_sets(folder, settings):
        result = describe(setting, study) | dict.fromkeys(["est", "lower", "upper"], np.nan)
        start = time.process_time()
        try:
            effect = METHODS[method](study, setting)
            result["est"], (result["lower"], result["upper"]) = effect.mean, effect.interval()
        except ValueError as refusal:
            print(method, setting, refusal)
        results.append(result | {"method": method, "seconds": time.process_time() - start})
    return pd.DataFrame(results)


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Score each method."""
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
    return pd.DataFrame(table)


def run(folder: Path, method: str, replicates: int) -> pd.DataFrame:
    """Score a method on the few sets and, if it is quick, on all of them."""
    results = analyse(folder, method, (SETTINGS if method in QUICK else FEW_SETTINGS)[:replicates])
    few = results[results["setting"].isin(FEW_SETTINGS)]
    parts = [results, few] if method in QUICK else [few]
    return pd.concat({len(part): summarise(part) for part in parts}, names=["sets"])


def run_entrants(folder: Path, replicates: int) -> pd.DataFrame:
    sets = pd.DataFrame(describe(*each) for each in data_sets(folder, SETTINGS[:replicates]))
    entrants = pd.read_csv(folder / "entrants.csv").query(f"replicate == {REPLICATE}")
    results = entrants.merge(sets, on="setting").assign(seconds=np.nan)
    return pd.concat({replicates: summarise(results)}, names=["sets"])


def first_sets(folder: Path, replicates: int) -> pd.DataFrame:
    results = analyse(folder, OURS, SETTINGS[:replicates]).set_index("setting")
    error, length = results.eval("(est - truth) / sd"), results.eval("(upper - lower) / sd")
    return pd.DataFrame({"bias": error, "rmse": error.abs(), "length": length})


def best_first(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values(["sets", "rmse"], ascending=[False, True])


def study(folder: Path) -> Study:
    count = len(SETTINGS)
    cells = [
        Cell(OURS, partial(run, folder, OURS), count, first=partial(first_sets, folder)),
        Cell("entrants", partial(run_entrants, folder), count, {"entrant": True}),
    ]
    for peer in list(METHODS)[1:]:
        cells.append(Cell(peer, partial(run, folder, peer), count, {"method": peer}))
    return Study("acic", "acic.py FOLDER", cells, best_first)


if __name__ == "__main__":
    arguments = parser()
    arguments.add_argument("folder", type=Path)
    options = arguments.parse_args()
    main(study(options.folder), options)
