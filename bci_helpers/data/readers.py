"""Read each data set into a plain table."""

import warnings
from collections.abc import Callable, Iterable
from importlib.metadata import distribution

import pandas as pd

from bci_helpers import simulate
from bci_helpers.data.files import fetch
from bci_helpers.data.notice import announce, using_stand_ins
from bci_helpers.errors import choose
from bci_helpers.simulate import trials

STAND_IN_SEED = 1


def load(name: str) -> pd.DataFrame:
    """Return one of the book's data sets as a new table.

    ``nhefs``, ``lalonde``, ``castle`` and ``organ_donations`` are installed with the package. The
    others are downloaded on first use, or read from the folder that ``BCI_DATA_DIR`` names; either
    way their checksums are verified. With ``BCI_SYNTHETIC=1`` they are replaced by simulated
    stand-ins.

    Parameters
    ----------
    name : str
        ``"horan1971"``, ``"wilson2017"``, ``"wilson2017_full"``, ``"mosquito_nets"``, ``"nhefs"``,
        ``"lalonde"``, ``"castle"`` or ``"organ_donations"``.

    Returns
    -------
    DataFrame
        Numbers are 64-bit. Categories are ordered, with the reference level first.

    Raises
    ------
    DataUnavailableError
        If an intact copy of the file cannot be had.
    """
    choose(name, READERS, "data set")
    if name in STAND_INS and using_stand_ins():
        announce(name)
        return STAND_INS[name](seed=STAND_IN_SEED).data
    return READERS[name]().reset_index(drop=True).apply(_plain)


def _plain(column: pd.Series) -> pd.Series:
    """Order categories, so that formulas keep the reference level, and widen numbers."""
    if column.dtype == "category":
        return _ordered(column, column.cat.categories)
    if column.dtype.kind in "iuf":
        return column.astype("int64" if (column % 1 == 0).all() else "float64")
    return column if column.dtype == bool else column.astype("str")


def _ordered(column: pd.Series, levels: Iterable[str]) -> pd.Series:
    return column.astype("str").astype(pd.CategoricalDtype(list(map(str, levels)), ordered=True))


def _read_rda(name: str) -> pd.DataFrame:
    import rdata

    path = fetch(name)
    with warnings.catch_warnings():  # a tibble is read as the data frame that it is
        warnings.filterwarnings("ignore", 'Missing constructor for R class "tbl')
        return rdata.read_rda(path)[name].rename(columns=str)


def _read_wilson_full() -> pd.DataFrame:
    path = fetch("wilson2017_full")
    with warnings.catch_warnings():  # calamine's notice to pandas; the sheet has no merged cells
        warnings.filterwarnings("ignore", "The default load_merged_cells")
        table = pd.read_excel(path, sheet_name="data", engine="calamine")
    table["msm"] = table["msm"].replace("99", "not known")
    levels: dict[str, Iterable[str]] = {
        "group": trials.GROUPS,
        "partners": trials.PARTNERS,
        "gender": trials.ALL_GENDERS,
        "msm": trials.MSM,
        "ethnicgrp": trials.ETHNIC_GROUPS,
        "sh24_launch": trials.LAUNCH,
    }
    table = table.assign(**{name: _ordered(table[name], levels[name]) for name in levels})
    return table.assign(tx=table["group"].cat.codes)


def _read_causaldata(name: str, csv: str | None = None) -> pd.DataFrame:
    """Read the file itself: importing causaldata would import statsmodels, which is slow."""
    path = distribution("causaldata").locate_file(f"causaldata/{name}/{csv or name + '.dta'}")
    return pd.read_csv(str(path)) if csv else pd.read_stata(str(path))


def _read_lalonde() -> pd.DataFrame:
    samples = ["nsw", "cps"]
    table = pd.concat(_read_causaldata(f"{name}_mixtape").assign(sample=name) for name in samples)
    return table.drop(columns="data_id").assign(sample=_ordered(table["sample"], samples))


def _read_castle() -> pd.DataFrame:
    """Keep the outcome, the law and the states' traits, and none of the many dummies."""
    columns = "sid year post homicide l_homicide unemployrt poverty l_income l_police popwt"
    return _read_causaldata("castle")[columns.split()]


def _read_organ_donations() -> pd.DataFrame:
    """Mark California from July 2011, when it changed how drivers are asked to register."""
    table = _read_causaldata("organ_donations", "organ_donation.csv")
    after = table["Quarter"].isin(["Q32011", "Q42011", "Q12012"])
    return table.assign(active_choice=(after & (table["State"] == "California")).astype(int))


READERS: dict[str, Callable[[], pd.DataFrame]] = {
    "horan1971": lambda: _read_rda("horan1971"),
    "wilson2017": lambda: _read_rda("wilson2017"),
    "wilson2017_full": _read_wilson_full,
    "mosquito_nets": lambda: pd.read_csv(fetch("mosquito_nets")),
    "nhefs": lambda: _read_causaldata("nhefs_complete"),
    "lalonde": _read_lalonde,
    "castle": _read_castle,
    "organ_donations": _read_organ_donations,
}
STAND_INS: dict[str, Callable[..., simulate.Simulated]] = {
    "horan1971": simulate.horan,
    "wilson2017": simulate.wilson,
    "wilson2017_full": simulate.wilson_full,
    "mosquito_nets": simulate.mosquito_nets,
}
