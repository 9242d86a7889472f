"""What the stored studies share: a study is a list of cells, which `main` runs and stores.

Every study's script takes the same options; see ``--help``. A finished cell waits in
``benchmarks/.study_cache`` under a hash of the code behind it, so an interrupted run resumes.
Beside its table, a study stores the scores of its first two replicates in ``results/first``, which
the tests recompute.
"""

import ast
import hashlib
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits

import bci_helpers as bci
from bci_helpers.simulate import Simulated

BENCHMARKS = Path(__file__).resolve().parent
PACKAGE = Path(bci.__file__).resolve().parent
RESULTS = PACKAGE / "book" / "results"
FIRST_RESULTS = BENCHMARKS / "results" / "first"
CACHE = BENCHMARKS / ".study_cache"
FIRST = 2  # replicates
MEASURES = ["bias", "rmse", "length"]
METHODS = ["one_step", "balanced_bootstrap", "g_computation", "iptw", "entropic_tilting"]

type Estimator = Callable[[Simulated, int], Any]


class Cell(NamedTuple):
    """Some rows of a study's table, which are computed together.

    Attributes
    ----------
    run : callable
        ``run(replicates)`` gives the rows. Fewer replicates are the first of those of a longer run.
    peer : dict, optional
        For another library's rows, the labels that pick them out of the stored table.
    first : callable, optional
        In place of ``run`` for the first replicates, where its rows lack the `MEASURES`.
    """

    name: str
    run: Callable[[int], pd.DataFrame]
    replicates: int
    peer: dict[str, Any] | None = None
    first: Callable[[int], pd.DataFrame] | None = None


class Study(NamedTuple):
    """A stored table: its name, what follows ``python benchmarks/`` to make it, and its cells."""

    name: str
    command: str
    cells: list[Cell]
    arrange: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy


def front_door(study: Simulated, seed: int, **options: Any) -> Any:
    """Call `estimate` as a reader would, naming every covariate."""
    names = {key: getattr(study, key) for key in ("treatment", "outcome", "covariates", "exposure")}
    return bci.estimate(study.data, seed=seed, **names, **options)


def score(
    simulator: Callable[..., Simulated],
    estimators: Mapping[tuple, Estimator],
    columns: Sequence[str],
    replicates: int,
    seed: int = 1,
) -> pd.DataFrame:
    """Run `simulation_study` on estimators whose keys hold a label for each of ``columns``."""
    named = {str(labels): estimator for labels, estimator in estimators.items()}
    table = bci.simulation_study(simulator, named, replicates=replicates, seed=seed, progress=False)
    return pd.DataFrame(list(estimators), columns=columns).join(table.reset_index(drop=True))


class Shared:
    """What one replicate's estimators have in common, such as a fit, made only once."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self.made: dict[Any, Any] = {}

    def get(self, seed: int, key: Any, make: Callable[[], Any]) -> Any:
        if seed != self.seed:
            self.seed, self.made = seed, {}
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]


class Shifted(NamedTuple):
    """A result less its truth, for a study in which each row of the table has its own truth."""

    mean: float
    ends: tuple[float, float]

    @classmethod
    def of(cls, effect: Any, truth: float) -> "Shifted":
        lower, upper = effect.interval()
        return cls(effect.mean - truth, (lower - truth, upper - truth))

    def interval(self, level: float) -> tuple[float, float]:
        return self.ends


def score_together(
    simulator: Callable[..., Simulated],
    analyse: Callable[[Simulated, int], Sequence[Shifted]],
    labels: Sequence[tuple],
    columns: Sequence[str],
    replicates: int,
) -> pd.DataFrame:
    """Score an analysis that gives a result for each of ``labels``, running it once a data set."""
    shared = Shared()

    def pick(place: int, study: Simulated, seed: int) -> Shifted:
        return shared.get(seed, "results", partial(analyse, study, seed))[place]

    estimators = {label: partial(pick, place) for place, label in enumerate(labels)}
    return score(
        lambda seed: replace(simulator(seed=seed), ate=0.0), estimators, columns, replicates
    )


def parser() -> ArgumentParser:
    """Return the options that every study takes."""
    options = ArgumentParser(description=sys.modules["__main__"].__doc__)
    add = options.add_argument
    add("--workers", type=int, default=-1, help="processes; by default, one for each core")
    add(
        "--keep-peers",
        action="store_true",
        help="copy other libraries' rows from the stored table, if the data sets have not changed",
    )
    add("--only", nargs="+", metavar="TEXT", help="print the cells so named, and store nothing")
    add("--replicates", type=int, help="print a run of this length, and store nothing")
    return options


def main(study: Study, options: Namespace | None = None) -> None:
    """Run a study as the command line asks, and store it if it is whole."""
    options = options or parser().parse_args()
    cells = [cell for cell in study.cells if any(t in cell.name for t in options.only or [""])]
    if not cells:
        sys.exit("No cell is so named. They are:\n" + "\n".join(c.name for c in study.cells))
    kept = {c.name: stored_rows(study.name, c) for c in cells if c.peer and options.keep_peers}
    fresh = [cell for cell in cells if cell.name not in kept]
    if options.replicates:
        fresh = [cell._replace(replicates=options.replicates) for cell in fresh]
    ours, peers = code_hash(PACKAGE), code_hash(PACKAGE / "simulate")
    folders = [CACHE / f"{study.name}-{peers if cell.peer else ours}" for cell in fresh]
    runs = Parallel(options.workers, batch_size=1)(map(delayed(_cached), fresh, folders))
    rows = kept | {cell.name: table for cell, (table, _) in zip(fresh, runs, strict=True)}
    table = study.arrange(pd.concat([rows[cell.name] for cell in cells], ignore_index=True))
    if options.only or options.replicates:
        shown = table.loc[:, ~table.columns.str.endswith("_mcse")]
        print(shown.to_string(index=False, float_format="{:.3g}".format))
        return
    write(RESULTS, study, table)
    write(FIRST_RESULTS, study, pd.concat([first for _, first in runs if first is not None]))


def first_rows(cell: Cell) -> pd.DataFrame:
    """Score the first replicates of one of the package's cells."""
    with threadpool_limits(1):
        rows = _plain((cell.first or cell.run)(FIRST))
    # The labels come before the measures.
    labels = rows.columns[: rows.columns.isin(["seconds", *MEASURES]).argmax()]
    names = [" / ".join(map(str, row)) for row in rows[labels].to_numpy()]
    return pd.DataFrame({"cell": cell.name, "row": names}).join(rows.reindex(columns=MEASURES))


def stored_rows(name: str, cell: Cell) -> pd.DataFrame:
    """Find a peer's rows in the stored table."""
    table = bci.stored_study(name)
    rows = table[(table[list(cell.peer)] == pd.Series(cell.peer)).all(axis=1)]
    if rows.empty or ("replicates" in rows and (rows["replicates"] != cell.replicates).any()):
        sys.exit(f"The stored table has no such run of {cell.name!r}. Leave out --keep-peers.")
    return rows


def write(folder: Path, study: Study, table: pd.DataFrame) -> None:
    """Write a table in the form that `stored_study` reads."""
    rows = table.to_csv(index=False, float_format="%.6g", na_rep="nan", lineterminator="\n")
    text = f"# command: python benchmarks/{study.command}\n{rows}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{study.name}.csv").write_text(text, encoding="utf-8", newline="\n")


def code_hash(folder: Path) -> str:
    """Hash the lock, and the code in ``folder`` and in the benchmarks that are imported."""
    imported = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    scripts = {Path(file).resolve() for file in imported if isinstance(file, str)}
    files = {path for path in scripts if path.parent == BENCHMARKS}
    files |= {path for path in folder.rglob("*.py") if "plot" not in path.relative_to(folder).parts}
    lock = (BENCHMARKS.parent / "requirements.txt").read_text(encoding="utf-8")
    return _digest([lock, *map(_code, sorted(files | {PACKAGE / "book" / "studies.py"}))])


def _code(path: Path) -> str:
    """Return a file's syntax without its comments and docstrings, which change no result."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.dump(tree)


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def _cached(cell: Cell, folder: Path) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Return a cell's rows and, unless it is a peer's, those of its first replicates."""
    path = folder / f"{_digest([cell.name, str(cell.replicates)])}.pickle"
    if not path.exists():
        start = time.process_time()
        with threadpool_limits(1):
            rows = _plain(cell.run(cell.replicates))
        folder.mkdir(parents=True, exist_ok=True)
        pd.to_pickle((rows, None if cell.peer else first_rows(cell)), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)  # so that an interruption leaves no half of a file
        print(f"{cell.name}: {time.process_time() - start:.0f} s", file=sys.stderr, flush=True)
    return pd.read_pickle(path)


def _plain(table: pd.DataFrame) -> pd.DataFrame:
    """Turn a table's named index into columns."""
    return table.reset_index(drop=table.index.names == [None])
