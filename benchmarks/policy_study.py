"""Coverage of what `Effect.policy` says its rule is worth, against the rule's worth on new rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from store import Cell, Shifted, Study, front_door, main, score_together

from bci_helpers.simulate import Simulated, varying_effect

REPLICATES = 300
ROWS, FRESH_ROWS = 1000, 10_000
RESULTS = ["value", "gain"]
CELLS = {"constant": {"budget": 0.5}, "smooth": {"cost": 0.5}, "binary": {"budget": 0.5}}


def simulate(rows: int, shape: str, seed: Any) -> Simulated:
    """Draw `varying_effect` or, for "binary", a risk that treatment raises by 0.3 for everyone."""
    if shape != "binary":
        return varying_effect(rows, shape=shape, seed=seed)
    rng = np.random.default_rng(seed)
    study = varying_effect(rows, seed=rng)
    risk = 0.35 + 0.2 * np.tanh(study.data["x4"].to_numpy())
    y = rng.binomial(1, risk + 0.3 * study.data["a"])
    return replace(study, data=study.data.assign(y=y), mu0=risk, mu1=risk + 0.3)


def analyse(shape: str, options: dict[str, Any], study: Simulated, seed: int) -> list[Shifted]:
    rule = front_door(study, seed).policy(better="higher", **options)
    fresh = simulate(FRESH_ROWS, shape, seed=[seed, 1])
    treat, net = rule.decide(fresh.data).to_numpy(), fresh.mu1 - fresh.mu0 - options.get("cost", 0)
    return [
        Shifted.of(rule.value, np.mean(treat * net)),
        Shifted.of(rule.gain, np.mean((treat - treat.mean()) * net)),
    ]


def cell(shape: str) -> Cell:
    simulator, analysis = partial(simulate, ROWS, shape), partial(analyse, shape, CELLS[shape])
    labels = [(shape, result) for result in RESULTS]
    run = partial(score_together, simulator, analysis, labels, ["design", "result"])
    return Cell(shape, run, REPLICATES)


STUDY = Study("policy", "policy_study.py", [cell(shape) for shape in CELLS])


if __name__ == "__main__":
    main(STUDY)
