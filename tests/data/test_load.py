import subprocess
import sys

import pandas as pd
import pytest

from bci_helpers.data import load, using_stand_ins

pytestmark = pytest.mark.filterwarnings("error")
DOWNLOADED = {"horan1971": 80, "wilson2017": 400, "wilson2017_full": 2063, "mosquito_nets": 1752}


def assert_plain(table, rows):
    pd.testing.assert_index_equal(table.index, pd.RangeIndex(rows), exact=True)
    assert set(table.dtypes.astype(str)) <= {"int64", "float64", "bool", "str", "category"}
    for _, column in table.select_dtypes("category").items():
        assert column.cat.ordered
        assert column.notna().all()
        assert column.value_counts().min() > 0


@pytest.mark.originals
@pytest.mark.parametrize(("name", "rows"), DOWNLOADED.items())
def test_a_stand_in_has_the_originals_shape_but_not_its_rows(name, rows, monkeypatch):
    original = load(name)
    assert_plain(original, rows)
    monkeypatch.setenv("BCI_SYNTHETIC", "1")
    stand_in = load(name)
    assert list(stand_in.dtypes.items()) == list(original.dtypes.items())
    assert stand_in.merge(original).empty


@pytest.mark.parametrize(("name", "rows"), DOWNLOADED.items())
def test_stand_ins_are_fixed_and_win_over_a_data_folder(name, rows, monkeypatch, tmp_path):
    monkeypatch.setenv("BCI_SYNTHETIC", "1")
    monkeypatch.setenv("BCI_DATA_DIR", str(tmp_path))
    assert_plain(load(name), rows)
    pd.testing.assert_frame_equal(load(name), load(name))


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("0", False), ("", False)])
def test_stand_ins_are_used_only_on_request(value, expected, monkeypatch):
    monkeypatch.setenv("BCI_SYNTHETIC", value)
    assert using_stand_ins() is expected


@pytest.mark.originals
def test_the_wilson_subset_is_part_of_the_full_trial():
    subset, full = load("wilson2017"), load("wilson2017_full")
    assert subset.groupby("tx")["anytest"].sum().tolist() == [47, 87]
    assert full["anytest"].isna().groupby(full["tx"]).sum().tolist() == [214, 110]
    assert (full["msm"] == "not known").sum() == 23
    same_people = full.set_index("anon_id").loc[subset["id"]]
    for name in ["tx", "anytest", "age", "gender", "msm", "ethnicgrp", "partners"]:
        assert same_people[name].tolist() == subset[name].tolist()
    for name, column in subset.select_dtypes("category").items():
        levels = list(column.cat.categories)
        assert list(full[name].cat.categories)[: len(levels)] == levels


def test_the_installed_tables_are_real_even_among_stand_ins(monkeypatch):
    monkeypatch.setenv("BCI_SYNTHETIC", "1")
    nhefs, lalonde = load("nhefs"), load("lalonde")
    assert_plain(nhefs, 1566)
    assert_plain(lalonde, 445 + 15_992)
    assert nhefs["qsmk"].sum() == 403
    sizes = lalonde.groupby(["sample", "treat"]).size().to_dict()
    assert sizes == {("nsw", 0): 260, ("nsw", 1): 185, ("cps", 0): 15_992}
    assert (lalonde["age"] ** 2).max() == 55**2


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'mosquito_nets'"):
        load("mosquito_net")


def test_loading_an_installed_table_imports_nothing_heavy():
    code = (
        "import sys; from bci_helpers import data, published; data.load('nhefs');"
        "print({'pooch', 'joblib', 'statsmodels', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
