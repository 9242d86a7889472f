"""The design that CONTRIBUTING.md builds is short, and gives the textbook answer."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

GUIDE = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")
CODE = re.search(r"### Adding a design.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1]


@pytest.mark.parametrize("cluster", [None, "school"])
def test_the_example_is_weighted_least_squares(cluster):
    rng, school = np.random.default_rng(0), np.arange(4000) // 10
    x = rng.uniform(-1, 1, 400)[school]
    y = (x > 0) + 3 * x + rng.normal(size=400)[school] + rng.normal(size=4000)
    table = pd.DataFrame({"x": x, "a": 1 * (x > 0), "y": y, "twice": 2 * y, "school": school})
    exec(CODE, names := {})
    roles = {"treatment": "a", "outcome": ["y", "twice"], "running": "x", "cluster": cluster}
    effects = names["discontinuity"](table, **roles, cutoff=0, bandwidth=1, seed=1)

    model = smf.wls("y ~ a * x", table, weights=1 - np.abs(x))
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": school}}
    expected = model.fit(**robust if cluster else {"cov_type": "HC1"})
    error, effect = expected.bse["a"], effects["y"]
    # Four Monte Carlo errors of 4,000 draws; the SD may also be stretched by a few per cent.
    assert effect.mean == pytest.approx(expected.params["a"], abs=4 * error / np.sqrt(4000))
    assert 0.955 < effect.sd / error < 1.1
    assert (effects["twice"] - 2 * effect).sd < 1e-6
    assert effect.subset == "x = 0" and CODE.count("\n") < 100
