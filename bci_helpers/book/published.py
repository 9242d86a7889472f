"""Other people's published numbers, and the rule by which ours count as reproducing them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.data import using_stand_ins
from bci_helpers.errors import choose

FOLDER = Path(__file__).parent / "figures"
SUMMARIES = ["mean", "sd", "lower", "upper"]
ALLOWED_SDS = np.array([0.15, 0.10, 0.3, 0.3])  # each summary's allowance, in published SDs
NEVER_STAND_INS = ("nhefs", "lalonde")


def table(example: str | None = None) -> pd.DataFrame:
    """The published numbers of one example, indexed by quantity, or those of all examples.

    ``lower`` and ``upper`` bound a 95% interval. A row with no ``sd`` is a single figure; it has
    a relative ``tolerance`` if it, or our counterpart, comes from random draws.

    Notes
    -----
    Coefficients are named as Bambi names them. The examples and their quantities are:

    ``horan_anova``, ``horan_ancova``
        ``Intercept``, ``experimental`` (the ATE) and ``sigma``; ``median_effect`` in the ANOVA
        and ``prec`` in the ANCOVA.
    ``wilson_anova``
        ``Intercept``, ``tx``, the two arms' probabilities ``p0`` and ``p1``, and ``ate``.
    ``wilson_ancova``
        Every coefficient, such as ``gender[Male]``; ``p0``, ``p1`` and ``temm`` at the means
        and modes; and ``ate``.
    ``nets_iptw``
        ``ate`` and ``least_squares_se``.
    ``nets_liao_zigler``
        ``ate``, ``mean_se``, ``pooled_se``, ``pooled_se_second_post`` and
        ``weighted_posterior``. The last comes from a custom sampler with an N(0, 2.5) prior on
        the effect, so a flat prior is not expected to reproduce it.
    ``nhefs``
        ``iptw``, its ``sandwich_se``, and ``standardisation`` by least squares.
        ``g_computation`` is that last figure again, for comparison with a posterior mean.
    ``lalonde``
        ``experiment``, ``experiment_se`` and ``raw_cps``, all differences in mean ``re78``.
    """
    return _as_printed(example).astype(dict.fromkeys([*SUMMARIES, "tolerance"], float))


def orihara_table() -> pd.DataFrame:
    """Table 1 of Orihara, Momozaki & Sugasawa (2025), as quoted in the R package DRBayes 0.1.1.

    Each row has 2,000 replicates of `simulate.orihara`. ``coverage`` is a proportion.
    """
    return pd.read_csv(FOLDER / "orihara.csv")


def reproduction(example: str, ours: Mapping[str, Any]) -> pd.DataFrame:
    """Put our results beside the published ones and judge each.

    A posterior is reproduced when its mean is within 0.15 published SD, its SD within 10%, and
    each end of its 95% interval within 0.3 SD. A single figure must agree to its published
    rounding, or within its tolerance if it has one.

    Parameters
    ----------
    example : str
        See `table` for the examples and the names of their quantities.
    ours : mapping
        From a quantity to an array of draws, an `Effect` or, for a single figure, a number.

    Returns
    -------
    DataFrame
        A row for each quantity given: ``published`` and ``ours`` as text, and the Boolean
        ``reproduced``. On stand-in data nothing is reproduced, and the heading says so.
    """
    printed = _as_printed(example)
    if not ours:
        raise ValueError(f"Give at least one of the quantities {list(printed.index)}.")
    rows = {
        name: _compare(printed.loc[choose(name, printed.index, "quantity")], value)
        for name, value in ours.items()
    }
    result = pd.DataFrame(rows.values(), list(rows), ["published", "ours", "reproduced"])
    if using_stand_ins() and example not in NEVER_STAND_INS:
        return result.assign(reproduced=False).rename_axis(columns="stand-in data: no reproduction")
    has_posterior = printed.loc[result.index, "sd"].notna().any()
    return result.rename_axis(columns="mean (SD) [95% interval]" if has_posterior else None)


def _as_printed(example: str | None) -> pd.DataFrame:
    """Numbers stay text here, since their last digit states their precision."""
    rows = pd.read_csv(FOLDER / "examples.csv", dtype=str).set_index(["example", "quantity"])
    if example is None:
        return rows
    return rows.xs(choose(example, rows.index.unique("example"), "example"))


def _compare(row: pd.Series, value: Any) -> tuple[str, str, bool]:
    printed = row[SUMMARIES].dropna().tolist()
    published = np.array(printed, dtype=float)
    decimals = np.array([len(text.partition(".")[2]) for text in printed])
    ours = _summaries(value)[: len(printed)]
    if len(ours) < len(printed):
        raise ValueError(f"{row.name!r} is a posterior: give its draws or an Effect, not a number.")
    if len(printed) > 1:
        allowed = ALLOWED_SDS[: len(printed)] * published[1]
    elif pd.notna(row["tolerance"]):
        allowed = float(row["tolerance"]) * np.abs(published)
    else:
        allowed = 0.5 * 10.0**-decimals
    shown = [f"{number:.{places}f}" for number, places in zip(ours, decimals, strict=True)]
    return _cell(printed), _cell(shown), bool((np.abs(ours - published) <= allowed).all())


def _summaries(value: Any) -> np.ndarray:
    if hasattr(value, "interval"):
        return np.array([value.mean, value.sd, *value.interval(0.95)])
    draws = np.asarray(value, dtype=float).ravel()
    if draws.size == 1:
        return draws
    return np.array([draws.mean(), draws.std(ddof=1), *np.quantile(draws, [0.025, 0.975])])


def _cell(numbers: list[str]) -> str:
    return {1: "{}", 2: "{} ({})", 4: "{} ({}) [{}, {}]"}[len(numbers)].format(*numbers)
