"""Coverage of the default of `estimate` with each of its options, and with several at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from awkward import simulated
from scipy.special import expit, softmax
from store import front_door, store

import bci_helpers as bci
from bci_helpers.simulate import Simulated

REPLICATES = 1000
SLOW_REPLICATES = {"missing covariates": 400, "1,000 postcodes": 300}
ARMS = np.array(["placebo", "low", "middle", "high"])
GAIN_IN_GROUP = 0.6  # how much more the rows with g = 1 gain; half of all rows have it


def study(
    seed: int,
    rows: int = 600,
    arms: int = 2,
    randomised: bool = False,
    clusters: int = 0,
    within_clusters: bool = False,
    survey: bool = False,
    dropout: bool = False,
    gaps: bool = False,
    postcodes: int = 0,
    binary: bool = False,
    truth: str = "ate",
) -> Simulated:
    """Simulate one study. The last arm's effect is 1 + x/2 + 0.6 g, and the others' are less."""
    rng = np.random.default_rng(seed)
    drawn = 4 * rows if survey else rows
    x, z, g = *rng.standard_normal((2, drawn)), rng.binomial(1, 0.5, drawn)
    z = 0.5 * x + 0.87 * z
    data = pd.DataFrame({"x": x, "z": z, "g": g})
    level = 0.5 * np.sin(2 * x) + x + 0.5 * z + 0.3 * g
    uptake = 0.5 * x + 0.3 * z - 0.3 * g
    if postcodes:
        code, local = rng.integers(postcodes, size=drawn), rng.standard_normal(postcodes)
        data["postcode"] = pd.Categorical(code)
        level, uptake = level + local[code], uptake + 0.5 * local[code]
    chances = softmax(np.outer(uptake * (not randomised), np.linspace(0, 1, arms)), axis=1)
    arm = (rng.random((drawn, 1)) > chances.cumsum(axis=1)).sum(axis=1)

    if clusters:  # of unequal sizes, and holding a fifth of the noise
        school = rng.choice(clusters, drawn, p=softmax(rng.normal(0, 0.3, clusters)))
        data["school"], level = school, level + rng.normal(0, 0.5, clusters)[school]
        arm = arm if within_clusters else (rng.permutation(clusters) % arms)[school]
    effect = 1 + x / 2 + GAIN_IN_GROUP * g
    data["a"] = arm if arms == 2 else ARMS[arm]
    data["y"] = rng.normal(level + effect * arm / (arms - 1))
    truths = {"ate": 1 + GAIN_IN_GROUP / 2, "sample": effect.mean(), "gap": GAIN_IN_GROUP}
    truths |= {"group": 1 + GAIN_IN_GROUP, "high minus middle": truths["ate"] / 3, "null": 0}
    if binary:
        data["y"] = rng.binomial(1, expit(level - 1.5))

    if dropout:  # a quarter, and more in the control arm and where the effect is large
        data["y"] = data["y"].mask(rng.random(drawn) < expit(-1.2 + 0.7 * x - 0.5 * (arm > 0)))
    if gaps:  # a fifth of a confounder, more often where the outcome is high
        cause = z if randomised else data["y"] - 1
        data["x"] = data["x"].mask(rng.random(drawn) < expit(-1.5 + 0.4 * cause))
    if survey:  # rows that gain more are sampled more often
        chance = 0.5 * expit(0.8 * x + 0.5 * g - 0.25)
        data = data.assign(weight=1 / chance)[rng.random(drawn) < chance]
    return simulated(data, truths[truth], ["x", "z", "g", *["postcode"] * bool(postcodes)])


def analyse(options: dict[str, Any], pick: Callable[[Any], Any], data: Simulated, seed: int) -> Any:
    return pick(front_door(data, seed, **options))


def whole(effect: Any) -> Any:
    return effect


TRIAL, MISSING = {"randomised": True}, {"missing": "at_random"}
SCHOOLS, SEVERAL = {"cluster": "school"}, {"control": "placebo"}
# A label: how the study is simulated, the options of `estimate`, and the result that is scored.
CELLS: dict[str, tuple[dict[str, Any], dict[str, Any], Callable[[Any], Any]]] = {
    "four arms": ({"arms": 4}, SEVERAL, lambda e: e["high"]),
    "four arms, one minus another": (
        {"arms": 4, "truth": "high minus middle"},
        SEVERAL,
        lambda e: e["high"] - e["middle"],
    ),
    "subgroups": ({"truth": "group"}, {"by": "g"}, lambda e: e[1]),
    "subgroups, one minus another": ({"truth": "gap"}, {"by": "g"}, lambda e: e[1] - e[0]),
    "12 clusters": ({"clusters": 12}, SCHOOLS | TRIAL, whole),
    "12 clusters, binary": (
        {"clusters": 12, "binary": True, "truth": "null"},
        SCHOOLS | TRIAL,
        whole,
    ),
    "12 clusters, treated within": ({"clusters": 12, "within_clusters": True}, SCHOOLS, whole),
    "40 clusters": ({"clusters": 40}, SCHOOLS, whole),
    "sampling weights": ({"survey": True}, {"weights": "weight"}, whole),
    "missing outcomes": ({"dropout": True}, MISSING, whole),
    "missing covariates": ({"gaps": True}, MISSING, whole),
    "missing covariates, trial": ({"gaps": True} | TRIAL, MISSING | TRIAL, whole),
    "randomised": ({"rows": 100} | TRIAL, TRIAL, whole),
    "sample effect": ({"truth": "sample"}, {"population": False}, whole),
    "1,000 postcodes": ({"rows": 20_000, "postcodes": 1000}, {}, whole),
    "four arms, 40 clusters, missing outcomes": (
        {"arms": 4, "clusters": 40, "dropout": True, "rows": 1000},
        SEVERAL | SCHOOLS | MISSING | TRIAL,
        lambda e: e["high"],
    ),
    "subgroups, weights, missing outcomes": (
        {"survey": True, "dropout": True, "truth": "group", "rows": 1000},
        {"by": "g", "weights": "weight"} | MISSING,
        lambda e: e[1],
    ),
}


def run(seed: int = 1) -> pd.DataFrame:
    tables = [
        bci.simulation_study(
            partial(study, **design),
            {label: partial(analyse, options, pick)},
            replicates=SLOW_REPLICATES.get(label, REPLICATES),
            seed=seed,
            n_jobs=-1,
        )
        for label, (design, options, pick) in CELLS.items()
    ]
    return pd.concat(tables).rename_axis("option")


if __name__ == "__main__":
    store("options", run())
