"""`dose_response`: from a table and some doses to the effect of each."""

from collections.abc import Sequence
from functools import partial
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from bci_helpers.analysis.estimate import run_design
from bci_helpers.analysis.notes import annotate
from bci_helpers.analysis.reading import read_studies
from bci_helpers.assemble import Call, keys
from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.question import check_contrast
from bci_helpers.core.study import Study
from bci_helpers.designs import doses
from bci_helpers.designs.analysis import Analysis
from bci_helpers.effect import Effects
from bci_helpers.errors import MAX_LEVELS

DECILES = np.arange(1, 10) / 10


def dose_response(
    data: Any,
    *,
    treatment: str,
    outcome: str | list[str],
    covariates: Sequence[str],
    at: Sequence[float] | None = None,
    reference: float | None = None,
    contrast: str = "difference",
    by: str | list[str] | None = None,
    cluster: str | None = None,
    weights: str | None = None,
    missing: str | None = None,
    randomised: bool = False,
    draws: int | None = None,
    seed: Any = None,
) -> Effects:
    r"""Estimate the effect of giving everyone one dose instead of another, for several doses.

    .. math:: E\{Y(a)\} - E\{Y(a_0)\}

    The curve has no assumed shape. A stack of cross-fitted learners predicts the outcome from the
    dose and the covariates, and its average at each dose is corrected by the weighted residuals of
    the rows near that dose (Colangelo & Lee, 2020). The result is doubly robust: it needs either
    that model or the weights to be right. Each interval is for one dose, not the whole curve.
    A dose that many rows share, such as none or the most allowed, may differ sharply from the rest.

    Parameters
    ----------
    data, outcome, covariates
        As for `estimate`.
    treatment : str
        The column of doses, or prices, or any other amount.
    at : list of numbers, optional
        The doses to compare with the reference. By default, those of the observed doses' deciles
        that the data support.
    reference : number, optional
        By default, the first of ``at`` or, without that, the median dose. If ``at`` lists it,
        its own effect is exactly none.
    contrast, by, cluster, weights, missing, randomised, draws, seed
        As for `estimate`.

    Returns
    -------
    Effects
        By dose or, with ``by``, by (dose, subgroup). The draws are joint, so two doses can be
        subtracted, and `plot.dose_response` draws the curve. An effect's ``arms`` has the mean
        outcome at both doses, and counts the rows within ``diagnostics["bandwidth"]`` of each.

    Raises
    ------
    OverlapError
        If few rows got about some dose, or many rows are unlike any that did.

    Examples
    --------
    >>> study = bci.simulate.doses(2000, seed=1)
    >>> curve = bci.dose_response(study.data, treatment="dose", outcome="y",
    ...                           covariates=study.covariates, at=[4, 5, 6], reference=4, seed=1)
    >>> bci.compare(curve)
    >>> bci.plot.dose_response(curve)
    """
    asked = None if at is None else _read_doses(at, "at")
    studies, _ = read_studies(
        data,
        treatment,
        tables.as_list(outcome),
        covariates,
        {},
        numeric=True,
        by=by,
        cluster=cluster,
        weights=weights,
        missing=missing,
        randomised=randomised,
        seed=seed,
    )
    for study in studies:
        check_contrast(study, contrast)
    assert study.dose is not None
    deciles = _read_doses(_round_quantiles(study.dose.values, DECILES), "at")
    if reference is None:
        reference = asked[0] if asked else _round_quantiles(study.dose.values, [0.5]).item()
    (control,) = _read_doses([reference], "reference")

    def design(studies: Sequence[Study]) -> list[Analysis]:
        nonlocal asked  # the first table decides which deciles the later imputations use
        analyses = doses.analyse(studies, contrast, asked or deciles, control, optional=not asked)
        kept = set.intersection(*(set(each.study.arm.labels) for each in analyses))
        asked = asked or [dose for dose in deciles if dose in kept]
        return analyses

    run = partial(run_design, design, [0], draws)
    curve = Call(run, keys(outcome, True, by), annotate).answer(studies)
    assert isinstance(curve, Effects)
    curve.plotter = "dose_response"
    return curve


def _round_quantiles(given: Array, shares: Any) -> Array:
    """Return observed doses at these quantiles, rounded to read well unless they are few."""
    quantiles = np.quantile(given, shares, method="nearest")
    if len(np.unique(given)) <= MAX_LEVELS:
        return quantiles
    return quantiles.round(2 - int(np.log10(np.ptp(np.quantile(given, [0.01, 0.99])) or 1) // 1))


def _read_doses(values: Any, name: str) -> list[float]:
    """Return distinct finite numbers, whole ones as ints so that they read well as labels."""
    listed = np.ravel(values).tolist()
    if not listed or not all(isinstance(each, Real) and isfinite(each) for each in listed):
        raise ValueError(
            f"{name}= takes doses as numbers, in the treatment's unit; got {values!r}."
        )
    if len(listed) > MAX_LEVELS:
        raise ValueError(f"{name}= lists {len(listed):,} doses, and the limit is {MAX_LEVELS}.")
    return list(dict.fromkeys(int(each) if each == int(each) else each for each in listed))
