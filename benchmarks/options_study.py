"""Coverage of the default of `estimate` with each of its options, and with several at once."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from awkward import simulated
from scipy.special import expit, softmax
from store import Cell, Shifted, Study, front_door, main, score_together

from bci_helpers.simulate import Simulated

REPLICATES = 1000
SLOW_REPLICATES = {"missing covariates": 400, "1,000 postcodes": 300}
ARMS = np.array(["placebo", "low", "middle", "high"])
GAIN_IN_GROUP = 0.6  # how much more the rows with g = 1 gain; half of all rows have it
ATE = 1 + GAIN_IN_GROUP / 2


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
    covariates = ["x", "z", "g", *["postcode"] * bool(postcodes)]
    return replace(simulated(data, ATE, covariates), mu0=level, mu1=level + effect)


def whole(effect: Any, data: Simulated) -> Shifted:
    return Shifted.of(effect, ATE)


def null(effect: Any, data: Simulated) -> Shifted:
    return Shifted.of(effect, 0)


def in_sample(effect: Any, data: Simulated) -> Shifted:
    return Shifted.of(effect, np.mean(data.mu1 - data.mu0))


def highest_arm(effects: Any, data: Simulated) -> Shifted:
    return Shifted.of(effects["high"], ATE)


def between_arms(effects: Any, data: Simulated) -> Shifted:
    return Shifted.of(effects["high"] - effects["middle"], ATE / 3)


def in_group(effects: Any, data: Simulated) -> Shifted:
    return Shifted.of(effects[1], 1 + GAIN_IN_GROUP)


def between_groups(effects: Any, data: Simulated) -> Shifted:
    return Shifted.of(effects[1] - effects[0], GAIN_IN_GROUP)


type Results = dict[str, Callable[[Any, Simulated], Shifted]]
TRIAL, MISSING = {"randomised": True}, {"missing": "at_random"}
SCHOOLS, SEVERAL = {"cluster": "school"}, {"control": "placebo"}
# The results that are scored, how the study is simulated, and the options of `estimate`.
CELLS: list[tuple[Results, dict[str, Any], dict[str, Any]]] = [
    (
        {"four arms": highest_arm, "four arms, one minus another": between_arms},
        {"arms": 4},
        SEVERAL,
    ),
    ({"subgroups": in_group, "subgroups, one minus another": between_groups}, {}, {"by": "g"}),
    ({"12 clusters": whole}, {"clusters": 12}, SCHOOLS | TRIAL),
    ({"12 clusters, binary": null}, {"clusters": 12, "binary": True}, SCHOOLS | TRIAL),
    ({"12 clusters, treated within": whole}, {"clusters": 12, "within_clusters": True}, SCHOOLS),
    ({"40 clusters": whole}, {"clusters": 40}, SCHOOLS),
    ({"sampling weights": whole}, {"survey": True}, {"weights": "weight"}),
    ({"missing outcomes": whole}, {"dropout": True}, MISSING),
    ({"missing covariates": whole}, {"gaps": True}, MISSING),
    ({"missing covariates, trial": whole}, {"gaps": True} | TRIAL, MISSING | TRIAL),
    ({"randomised": whole}, {"rows": 100} | TRIAL, TRIAL),
    ({"sample effect": in_sample}, {}, {"population": False}),
    ({"1,000 postcodes": whole}, {"rows": 20_000, "postcodes": 1000}, {}),
    (
        {"four arms, 40 clusters, missing outcomes": highest_arm},
        {"arms": 4, "clusters": 40, "dropout": True, "rows": 1000},
        SEVERAL | SCHOOLS | MISSING | TRIAL,
    ),
    (
        {"subgroups, weights, missing outcomes": in_group},
        {"survey": True, "dropout": True, "rows": 1000},
        {"by": "g", "weights": "weight"} | MISSING,
    ),
]


def cell(results: Results, design: dict[str, Any], options: dict[str, Any]) -> Cell:
    def analyse(data: Simulated, seed: int) -> list[Shifted]:
        found = front_door(data, seed, **options)
        return [pick(found, data) for pick in results.values()]

    name, labels = next(iter(results)), [(label,) for label in results]
    run = partial(score_together, partial(study, **design), analyse, labels, ["option"])
    return Cell(name, run, SLOW_REPLICATES.get(name, REPLICATES))


STUDY = Study("options", "options_study.py", [cell(*each) for each in CELLS])


if __name__ == "__main__":
    main(STUDY)
