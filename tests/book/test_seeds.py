"""The script that derives a chapter's tolerances from other seeds of its samplers."""

import re
import sys
from unittest import mock

import numpy as np
import nutpie
import pymc as pm
import pytest
from nbformat.v4 import new_code_cell, new_output
from nutpie.compiled_pyfunc import from_pyfunc

from tools import reseed, seeds
from tools.outputs import difference

CHAPTER = """\
```{code-cell} ipython3
import numpy as np
from stochtree import BARTModel

from bci_helpers import claims

assert "x" not in globals()
x = np.random.default_rng(1).normal(size=(50, 1))
print(x.sum())
```

```{code-cell} ipython3
:tags: [tol-0.000001]
model = BARTModel()
model.sample(x, x[:, 0], num_gfr=0, num_mcmc=5, general_params={"random_seed": 1})
fitted = model.y_hat_train[0].mean()
print(f"{fitted:.6f}")
```

```{code-cell} ipython3
claims.about(fitted, "0.000")
claims.about(fitted, "0", within=100)
claims.holds(len(x) == 51, "51 rows")
claims.holds(len(x) == 50, "50 rows")
```
"""


def printing(texts, tags=()):
    return [
        new_code_cell(outputs=[new_output("stream", text=text)], metadata={"tags": list(tags)})
        for text in texts
    ]


def claiming(values, stated, within):
    claim = {"kind": "about", "line": 1, "stated": stated, "within": within}
    shown = [new_output("display_data", {seeds.RECORD: claim | {"value": v}}) for v in values]
    return [new_code_cell(outputs=[output]) for output in shown]


def test_a_chapter_is_judged_line_by_line(tmp_path, monkeypatch, capsys):
    source = tmp_path / "chapter.md"
    source.write_text(CHAPTER, "utf-8")
    runs = seeds.run(source, seeds.RUNS)
    assert seeds.uses_sampler(runs[0]) and not seeds.uses_sampler(runs[0][:1])

    monkeypatch.delenv("BCI_SYNTHETIC", raising=False)
    monkeypatch.setattr(seeds, "run", lambda *_: runs)
    monkeypatch.setattr(sys, "argv", ["seeds", str(source)])
    assert seeds.main() == 1
    printed = capsys.readouterr().out
    assert re.findall(r"^\S+ +\S+", re.sub(" +", " ", printed), re.MULTILINE) == [
        "FAILED chapter.md:14",  # nothing of the first cell, whose data keep their seed
        "FAILED chapter.md:21",
        "ok chapter.md:22",
        "FAILED chapter.md:23",
        "chapter: FAILED",
    ]
    assert "'51 rows' fails on 10 of 10 seeds" in printed


def by_nutpie(seed):
    normal = from_pyfunc(
        1,
        lambda: lambda x: (-x @ x / 2, -x),
        lambda *_: lambda x: {"x": x},
        [np.dtype(float)],
        [(1,)],
        ["x"],
    )
    return nutpie.sample(normal, draws=5, tune=20, chains=1, seed=seed, progress_bar=False)


def by_pymc(seed):
    with pm.Model():
        pm.Normal("x")
        quick = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
        return pm.sample(5, tune=20, nuts_sampler="pymc", random_seed=seed, **quick)


@pytest.mark.parametrize("sample", [by_nutpie, by_pymc])
def test_each_run_has_its_own_repeatable_seeds(sample, request):
    request.addfinalizer(mock.patch.stopall)

    def draws(run, seed):
        reseed.start(run, seeds.RECORD)
        return tuple(sample(seed)["posterior"]["x"].to_numpy().ravel())

    first = draws(0, seed=1)
    assert draws(0, seed=1) == first
    assert len({first, draws(1, seed=1), draws(0, seed=2)}) == 3


@pytest.mark.parametrize(("within", "passes"), [(7.5, False), (8, True)])
def test_a_claim_needs_its_distance_and_a_margin_less_its_rounding(within, passes):
    # The mean is 6 and the SD 1.054. A table gives t = 6.594, and 1 + 6.916 × 1.054 - 0.5 = 7.79.
    ((_, passed, text),) = seeds.check_claims(claiming([5, 7] * 5, "5", within))
    assert passed == passes and "mean 6, SD 1.1, needs within=8," in text


def test_a_claim_that_is_not_a_number_fails():
    ((_, passed, _),) = seeds.check_claims(claiming([5] * 9 + ["nan"], "5", 100))
    assert not passed


def test_the_suggested_tag_lets_fresh_runs_agree():
    rng = np.random.default_rng(1)
    passed = []
    for _ in range(200):
        texts = [f"{value:.2f}" for value in rng.normal(5, 0.1, size=seeds.RUNS + 20)]
        ((_, _, finding),) = seeds.check_outputs(printing(texts[:-20]))
        tags = [finding.split()[2]]
        passed += [not difference(*pair, tags) for pair in np.reshape(texts[-20:], (10, 2))]
    assert passed.count(False) <= 3  # 0.2 are expected


@pytest.mark.parametrize(
    ("texts", "tags", "passes", "finding"),
    [
        (["1.0 True", "1.0 False"], ["tol-9"], False, "'True' becomes 'False'"),
        (["1.0", "1.0 more"], [], False, "'nothing' becomes 'more'"),
        (["0.77", "0.78"], [], False, "needs tol-0.01 or rtol-0.015, has no tag"),
        (["0.77 900", "0.78 920"], ["tol-0.01"], False, "tol-100 or rtol-0.15"),
        (["0.77 900", "0.78 920"], ["rtol-0.15"], True, "tol-100 or rtol-0.15"),
        (["0.77", "0.77"], ["tol-0.1"], True, "does not vary"),
    ],
)
def test_outputs_are_judged_by_their_spread(texts, tags, passes, finding):
    ((_, passed, text),) = seeds.check_outputs(printing(texts * 5, tags))
    assert passed == passes and finding in text


def test_an_error_fails_even_if_every_seed_raises_it():
    error = new_output("error", ename="ConvergenceError", evalue="stuck", traceback=[])
    ((_, passed, text),) = seeds.check_outputs([new_code_cell(outputs=[error])] * 10)
    assert not passed and text == "raised on 10 seeds: ConvergenceError: stuck"
