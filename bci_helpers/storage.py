"""Results in netCDF files, which hold draws and a description but no row of the data."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bci_helpers.result import Result, summarise

if TYPE_CHECKING:
    from xarray import DataTree

ATTRIBUTES = "estimand contrast averages_over subset method kind treatment outcome exposure rows"
UNSAVED = ("draws", "balance", "source", "limits", "diagnostics", "arm_summaries")
LEVELS = np.arange(1, 1000) / 1000  # at which a confidence interval is tabulated


@dataclass(frozen=True)
class TabulatedLimits:
    """A confidence interval that was saved at each of `LEVELS`."""

    ends: list[list[float]]
    df: float

    def __call__(self, level: float) -> tuple[float, float]:
        lower, upper = (
            float(np.interp(level, LEVELS, each)) for each in zip(*self.ends, strict=True)
        )
        return lower, upper


def to_tree(effect: Result) -> "DataTree":
    """Return an ArviZ data tree whose ``posterior`` has the draws, and the rest as attributes."""
    import xarray

    saved = {each.name: getattr(effect, each.name) for each in fields(effect)}
    attributes = {name: saved[name] for name in ATTRIBUTES.split() if saved[name] is not None}
    description = {name: value for name, value in saved.items() if name not in UNSAVED}
    description["arm_summaries"] = list(effect.arm_summaries.items())
    description["diagnostics"] = {
        name: value
        for name, value in effect.diagnostics.items()
        if isinstance(value, Number | str | dict)
    }
    if effect.limits is not None:
        ends = [effect.limits(level) for level in LEVELS]
        description["limits"] = {"ends": ends, "df": getattr(effect.limits, "df", np.inf)}
    draws = np.empty(0) if effect.draws is None else effect.draws
    posterior = xarray.Dataset(
        {"effect": (("chain", "draw"), draws[None].copy())},
        {"chain": [0], "draw": np.arange(len(draws))},
        attributes | {"report": repr(effect), "description": to_json(description)},
    )
    return xarray.DataTree.from_dict({"posterior": posterior})


def from_tree(tree: "DataTree") -> dict[str, Any]:
    """Return the fields of the result that a data tree holds."""
    attributes: Any = tree["posterior"].attrs if "posterior" in tree.children else {}
    if "report" not in attributes:
        raise ValueError("This file holds no effect. Write one with effect.save(path).")
    draws = tree["posterior"]["effect"].to_numpy().ravel()
    if "description" not in attributes:
        return _from_report(attributes) | summarise(draws)
    saved = from_json(attributes["description"])
    saved["arm_summaries"] = dict(saved["arm_summaries"])
    if "limits" in saved:
        limits, influence = TabulatedLimits(**saved["limits"]), np.array(saved["influence"])
        return saved | {"limits": limits, "influence": influence}
    return saved | {"draws": draws}


def _from_report(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Read a file of release 0.1 or 0.2, whose only full description is its printed report."""
    saved = {name: attributes[name] for name in ATTRIBUTES.split() if name in attributes}
    paragraphs = re.findall(r"^  (\w+) +(.*(?:\n {12}.*)*)", attributes["report"], re.MULTILINE)
    notes = {heading: re.sub(r"\n +", "\n", text) for heading, text in paragraphs}
    del notes["Effect"]
    comparison = " ".join(notes.pop("Estimand").split()).rpartition(", for ")[0]
    return saved | {"rows": int(saved["rows"]), "comparison": comparison, "notes": notes}


def to_json(value: Any) -> str:
    """Write plain data as text. A label that is a date keeps its type; any other becomes text."""

    def plain(each: Any) -> Any:
        if isinstance(each, pd.Timestamp):
            return {"timestamp": each.isoformat()}
        return each.tolist() if isinstance(each, np.ndarray | np.generic) else str(each)

    return json.dumps(value, default=plain)


def from_json(text: str) -> Any:
    return json.loads(
        text,
        object_hook=lambda each: pd.Timestamp(each["timestamp"]) if "timestamp" in each else each,
    )
