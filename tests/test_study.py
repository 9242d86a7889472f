import io
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import store
from scipy import stats

from bci_helpers import simulate
from bci_helpers.book import studies as study
from bci_helpers.book.studies import simulation_study, stored_study

SMALL = partial(simulate.orihara, 20)


def normal_guess(bias=0.0, fails=0.0, **attributes):
    """An estimator of the ATE whose error is N(bias, 1), and which claims an SE of 1."""

    def estimator(simulated, seed):
        rng = np.random.default_rng(seed)
        mean = simulated.ate + rng.normal(bias) + 1e-9 * simulated.data[simulated.outcome].mean()
        if rng.random() < fails:
            raise RuntimeError("no root")
        return SimpleNamespace(
            mean=mean,
            interval=lambda level: mean + np.array([-1, 1]) * stats.norm.ppf((1 + level) / 2),
            **attributes,
        )

    return estimator


def run(estimators, simulator=SMALL, replicates=12, **options):
    return simulation_study(simulator, estimators, replicates=replicates, seed=1, **options)


def test_measures_and_their_errors_match_closed_forms():
    row = run({"biased": normal_guess(1, fails=0.2)}, replicates=500, level=0.9).loc["biased"]
    z, kept = stats.norm.ppf(0.95), 500 - row["failures"]
    coverage = 0.8 * (stats.norm.cdf(z - 1) - stats.norm.cdf(-z - 1))  # a failure is a miss
    expected = {
        "bias": (1, np.sqrt(1 / kept)),
        "rmse": (np.sqrt(2), np.sqrt(6 / 8 / kept)),
        "coverage": (coverage, np.sqrt(coverage * (1 - coverage) / 500)),
        "failures": (100, np.sqrt(80)),
    }
    for measure, (value, error) in expected.items():
        assert row[measure] == pytest.approx(value, abs=4 * error)
        assert row[f"{measure}_mcse"] == pytest.approx(error, rel=0.25)
    assert row["length"] == pytest.approx(2 * z)
    assert row["replicates"] == 500


@pytest.mark.filterwarnings("error")
def test_failures_are_counted_with_their_messages():
    table = run(
        {"raises": normal_guess(fails=1), "nan": normal_guess(np.nan), "ok": normal_guess()}
    )
    assert table["failures"].tolist() == [12, 12, 0]
    assert table["errors"].tolist() == ["12 × RuntimeError", "12 × Not finite", ""]
    assert (table["coverage"] == 0).tolist() == [True, True, False]
    assert table.attrs["errors"]["raises"] == {"RuntimeError: no root": 12}


def test_the_estimand_picks_the_truth():
    nets = partial(simulate.mosquito_nets, 20)
    table = run({"ate": normal_guess(), "att": normal_guess(estimand="att")}, nets)
    assert table["bias"].diff()["att"] == pytest.approx(nets().ate - nets().att)
    for unknown in [{"estimand": "ato"}, {"contrast": "ratio"}]:
        with pytest.raises(ValueError, match="knows the ATE, ATT and ATC"):
            run({"other": normal_guess(**unknown)})


def test_a_row_ignores_the_other_estimators_even_one_that_edits_the_data():
    def vandal(simulated, seed):
        simulated.data["y"] = np.nan

    alone, second = run({"a": normal_guess()}), run({"vandal": vandal, "a": normal_guess()})
    pd.testing.assert_frame_equal(alone, second.loc[["a"]], check_exact=True)


def test_any_number_of_workers_gives_the_same_table():
    estimators = {"a": normal_guess(fails=0.3)}
    pd.testing.assert_frame_equal(run(estimators), run(estimators, n_jobs=2), check_exact=True)


def test_it_runs_unchanged_on_dask():
    from dask.distributed import Client, LocalCluster, get_worker

    def on_a_worker(simulated, seed):
        get_worker()  # raises anywhere else
        return normal_guess()(simulated, seed)

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        table = run({"a": on_a_worker}, n_jobs=2)
    pd.testing.assert_frame_equal(table, run({"a": normal_guess()}), check_exact=True)


@pytest.mark.parametrize(
    ("terminal", "progress", "disable", "shown"),
    [(True, True, "", True), (True, True, "1", False), (True, False, "", False), (0, 1, "", False)],
)
def test_the_bar_shows_only_where_wanted(terminal, progress, disable, shown, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", disable)
    monkeypatch.setattr("bci_helpers.core.progress.PATIENCE", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # nbval imports it
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    run({"a": normal_guess()}, progress=progress)
    assert ("replicate" in stream.getvalue()) is shown


class Counted:
    """A study of one cell of ours and one of a peer's, which notes each run."""

    def __init__(self):
        self.runs, self.interrupt = [], False
        cells = [
            store.Cell("ours", partial(self.run, "None"), 5),
            store.Cell("peer", partial(self.run, "#2"), 5, {"estimator": "#2"}),
        ]
        self.study = store.Study("trial", "trial.py FOLDER", cells)

    def run(self, label, replicates):
        if self.interrupt and label == "#2":
            raise KeyboardInterrupt
        self.runs.append((label, replicates))
        return store.score(SMALL, {(label,): normal_guess()}, ["estimator"], replicates)

    def main(self, *arguments):
        self.runs.clear()
        store.main(self.study, store.parser().parse_args(["--workers", "1", *arguments]))
        return self.runs


@pytest.fixture
def counted(tmp_path, monkeypatch):
    for name in ("RESULTS", "FIRST_RESULTS", "CACHE", "PACKAGE", "BENCHMARKS"):
        monkeypatch.setattr(store, name, tmp_path / name)
    monkeypatch.setattr(study, "RESULTS", store.RESULTS)
    (store.PACKAGE / "book").mkdir(parents=True)
    for path in (store.PACKAGE / "book/studies.py", tmp_path / "requirements.txt"):
        path.touch()
    (store.PACKAGE / "engine.py").write_text("cap = 1")
    return Counted()


def test_a_stored_table_comes_back_with_its_command_and_its_first_replicates(counted):
    counted.main()
    table = stored_study("trial")
    assert table.attrs["command"] == "python benchmarks/trial.py FOLDER"
    expected = run({"None": normal_guess(), "#2": normal_guess()}, replicates=5).reset_index()
    pd.testing.assert_frame_equal(table, expected, check_dtype=False, atol=1e-8)
    first = pd.read_csv(store.FIRST_RESULTS / "trial.csv", skiprows=1)
    two = run({"ours": normal_guess()}, replicates=2)
    np.testing.assert_allclose(first[store.MEASURES], two[store.MEASURES], rtol=1e-5)
    with pytest.raises(ValueError, match="Did you mean 'trial'"):
        stored_study("trail")


def test_an_interrupted_study_resumes_and_only_changed_code_runs_again(counted):
    counted.interrupt = True
    with pytest.raises(KeyboardInterrupt):
        counted.main()
    counted.interrupt = False
    assert counted.main() == [("#2", 5)]
    (store.PACKAGE / "engine.py").write_text("cap = 1  # a heuristic")
    assert counted.main() == []
    (store.PACKAGE / "engine.py").write_text("cap = 2")
    assert counted.main() == [("None", 5), ("None", 2)]


def test_a_peers_rows_are_kept_only_from_a_run_of_the_same_length(counted):
    counted.main()
    before = (store.RESULTS / "trial.csv").read_text()
    shutil.rmtree(store.CACHE)
    assert counted.main("--keep-peers") == [("None", 5), ("None", 2)]
    assert (store.RESULTS / "trial.csv").read_text() == before
    counted.study.cells[1] = counted.study.cells[1]._replace(replicates=6)
    with pytest.raises(SystemExit, match="no such run of 'peer'"):
        counted.main("--keep-peers")


@pytest.mark.parametrize("arguments", [("--only", "peer"), ("--replicates", "3")])
def test_part_of_a_study_is_printed_and_not_stored(counted, arguments, capsys):
    counted.main(*arguments)
    assert "#2" in capsys.readouterr().out and not store.RESULTS.exists()
