"""The README's example, as a reader would paste it."""

import re
from pathlib import Path

import bci_helpers as bci


def test_the_example_runs_and_agrees_with_the_textbook(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], namespace)
    lower, upper = namespace["effect"].interval()
    assert 2 < lower < 3.44 < upper < 5  # Hernán and Robins's weighted estimate
    assert "P(gain > 2 kg)" in capsys.readouterr().out


def test_the_competitions_table_is_the_stored_one():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    table = bci.stored_study("acic").query("sets == 77").set_index("method")
    for method in (*table.index[:2], "bci_helpers", "DoubleML"):
        row = table.loc[method]
        assert f"| {row['rmse']:.4f} | {row['coverage']:.0%} | {row['length']:.3f} |" in readme
