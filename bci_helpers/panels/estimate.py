"""`difference_in_differences`: from a long table to effects on the treated."""

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core.seeds import entropy
from bci_helpers.effect import Effect
from bci_helpers.errors import check_draws, choose
from bci_helpers.panels.averages import Averages, combine, draw
from bci_helpers.panels.cohorts import find_matches, fit_matches
from bci_helpers.panels.notes import NOISELESS, describe
from bci_helpers.panels.table import Panel, read_panel
from bci_helpers.result import summarise

METHODS = {
    "doubly_robust": "doubly robust difference in differences",
    "entropic_tilting": "difference in differences by entropic tilting",
    "g_computation": "difference in differences by g-computation",
}


def difference_in_differences(
    data: Any,
    *,
    treatment: Hashable,
    outcome: Hashable,
    unit: Hashable,
    time: Hashable,
    covariates: Sequence[Hashable] | None = None,
    by: str | None = None,
    method: str = "doubly_robust",
    comparison: str = "never_treated",
    drift: float | tuple[float, float] | None = None,
    treated: Any = None,
    cluster: Hashable = None,
    weights: Hashable = None,
    draws: int = 4000,
    seed: Any = None,
) -> Any:
    r"""Estimate the effect on the treated by comparing changes over time, under parallel trends.

    A *cohort* is the units whose treatment starts in the same period :math:`g`. Its effect in
    period :math:`t` is its mean change :math:`Y_t - Y_{g-1}`, minus that of comparison units with
    the same covariates (Callaway and Sant'Anna, 2021). These effects are then averaged, with each
    treated unit counting once for each of its treated periods.

    Parameters
    ----------
    data : DataFrame
        A long table, with one row for every unit in every period.
    treatment : str
        A column that is 0 until a unit's treatment starts, and 1 from then on.
    outcome, unit : str
        The outcome, and the label of the person, firm or place that is followed.
    time : str
        Numbers, dates, an ordered category, or text such as ``"Q1 2020"``, ``"Jan 2020"`` or
        ``"wave10"``. Text whose order is in doubt is refused.
    covariates : list of str
        Columns given which trends are parallel. They enter both models linearly. One that changes
        over time is taken from the cohort's last untreated period.
    by : {None, "event_time", "cohort"}
        Event time counts periods from the start of treatment, which is 0. Changes are measured
        from −1, so it has no entry, and earlier ones are placebos that should be near zero.
    method : {"doubly_robust", "entropic_tilting", "g_computation"}
        How covariates are adjusted for; without any, all three agree. The first is Sant'Anna and
        Zhao's (2020), with least squares and logistic regression. The second tilts the regression's
        posterior until the weighted residuals average zero; it is ours, and has no published
        theory. The third trusts the regression alone.
    comparison : {"never_treated", "not_yet_treated"}
        The second also uses later cohorts, until their own treatment starts.
    drift : float or (float, float), optional
        A normal prior for how much faster, in each period, the treated units' outcome would have
        risen than the comparison units' without treatment: its SD, or its mean and SD. The data do
        not update it, and the placebos are left as they are.
    treated : optional
        The value of ``treatment`` that means treated, unless it is 0/1 or yes/no.
    cluster, weights : str, optional
        Groups of units that share shocks or were treated together, and sampling weights. Neither
        may change over time.
    draws, seed : int, optional
        The number of draws, and their seed.

    Returns
    -------
    Effect, or dict of Effect
        With ``by``, one for each event time or cohort, with joint draws so that they can be
        subtracted. ``diagnostics["cohorts"]`` is a table of the comparisons that were made.

    Raises
    ------
    TableError
        If a unit has two rows in a period or none, is treated from the first, or stops treatment.
    OverlapError
        If there are too few comparison units, or none with covariates like a cohort's.

    Notes
    -----
    The draws are a quasi-posterior. They come from one set of Bayesian bootstrap weights over
    units, which reaches the models and the tilt through each unit's influence, without refitting.
    An effect on fewer than five treated units is for those very units, and takes them to be as
    noisy as the comparison units, or as their own spread if that is larger. Such intervals, and
    differences that involve them, tend to be a little too long. A cohort with fewer than three
    units for each coefficient gets no propensity model. The report states both.

    Examples
    --------
    >>> import bci_helpers as bci
    >>> panel = bci.simulate.staggered_adoption(500, seed=1)
    >>> roles = dict(treatment="treated", outcome="y", unit="unit", time="period")
    >>> effects = bci.difference_in_differences(
    ...     panel.data, **roles, covariates=["x1", "x2"], by="event_time", seed=1
    ... )
    >>> list(effects)
    [-4, -3, -2, 0, 1, 2, 3]
    >>> growth = effects[3] - effects[0]
    >>> growth.prob_above(0) > 0.95
    True
    """
    choose(by, [None, "event_time", "cohort"], "value of by=:")
    choose(method, METHODS, "method for differences in differences:")
    choose(comparison, ["never_treated", "not_yet_treated"], "comparison")
    check_draws(draws)
    prior = _read_drift(drift)
    listed = [covariates] if isinstance(covariates, str) else covariates
    names = [] if listed is None else list(dict.fromkeys(listed))
    roles = {"treatment": treatment, "outcome": outcome, "unit": unit, "time": time}
    panel = read_panel(data, names, **roles, treated=treated, cluster=cluster, weights=weights)
    matches = find_matches(panel, comparison, placebos=by == "event_time")
    averages = Averages.plan(panel, matches, by)
    keys = averages.keys.tolist()
    subsets = [_subset(panel, by, key) for key in keys]
    seeds = entropy(np.random.default_rng(seed), "difference_in_differences")

    def run(method: str) -> list[Effect]:
        rng, record = np.random.default_rng(seeds), list[dict[str, Any]]()
        errors = combine(panel, averages, fit_matches(panel, matches, method, record))
        values = draw(averages, errors, draws, rng)
        noiseless = values.std(axis=0).min() <= 1e-12 * np.ptp(panel.y)
        if prior is not None:
            values -= np.outer(rng.normal(*prior, draws), averages.elapsed.clip(0))

        cohorts, joint = pd.DataFrame(record), zlib.crc32(values.tobytes())
        notes = describe(panel, averages, cohorts, names, comparison, prior, subsets)
        notes["Caution"] = (notes["Caution"] + NOISELESS * bool(noiseless)).strip()
        used = method if cohorts["propensity"].any() else "g_computation"
        name = METHODS[used] if names else "difference in differences"
        notes["Method"] = f"{name}, with the Bayesian bootstrap (quasi-posterior)"
        return [
            Effect(
                **summarise(values[:, position].copy()),
                estimand="att",
                contrast="difference",
                averages_over="sample" if averages.few[position] else "population",
                method=name,
                kind="quasi-posterior",
                treatment=str(treatment),
                outcome=str(outcome),
                exposure=None,
                rows=panel.y.size,
                subset=subset or None,
                diagnostics={"cohorts": cohorts, "treated": float(averages.treated[position])},
                notes=notes,
                joint=joint,
            )
            for position, subset in enumerate(subsets)
        ]

    effects = run(method)
    if method == "entropic_tilting":
        effects = list(map(_beside_untilted, effects, run("g_computation")))
    labels = [panel.periods.labels[key] for key in keys] if by == "cohort" else keys
    return effects[0] if by is None else dict(zip(labels, effects, strict=True))


def _read_drift(drift: Any) -> tuple[float, float] | None:
    """Return the prior's mean and SD."""
    if drift is None:
        return None
    pair = np.array([0, drift] if np.ndim(drift) == 0 else drift)
    valid = pair.shape == (2,) and pair.dtype.kind in "iuf" and not isinstance(drift, bool)
    if not (valid and np.isfinite(pair).all() and pair[1] >= 0):
        raise ValueError(
            "drift= takes an SD, such as 0.01, or a mean and an SD, such as (0.02, 0.01), in the "
            f"outcome's unit for each period. An SD cannot be negative. Got {drift!r}."
        )
    return float(pair[0]), float(pair[1])


def _subset(panel: Panel, by: str | None, key: int) -> str:
    if by == "event_time":
        return f"event time = {key}" + " (a placebo)" * (key < 0)
    return f"cohort = {panel.periods.name(key)}" if by else ""


def _beside_untilted(tilted: Effect, untilted: Effect) -> Effect:
    """Add what `plot.tilt` draws. In closed form, the tilt takes a single step."""
    path = pd.DataFrame({"effect": [untilted.mean, tilted.mean]})
    return replace(tilted, diagnostics={**tilted.diagnostics, "untilted": untilted, "path": path})
