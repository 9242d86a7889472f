"""G-computation: predict every row under both treatments, then average within each draw."""

from collections.abc import Mapping
from typing import Any, overload

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, bootstrap_weights, stack_blocks, sum_blocks
from bci_helpers.effect import Effect
from bci_helpers.errors import TableError, choose
from bci_helpers.estimators.estimands import check_request, members, take_contrast
from bci_helpers.estimators.inputs import Outcome, generator, read_outcome
from bci_helpers.estimators.overlap import check_overlap
from bci_helpers.models.additive import screening_log_odds
from bci_helpers.models.base import DESCRIPTION, Fit, describe
from bci_helpers.models.design import parse


@overload
def g_computation(outcome: Fit, treatment: str, *, by: None = None, **options: Any) -> Effect: ...
@overload
def g_computation(
    outcome: Fit, treatment: str, *, by: str, **options: Any
) -> dict[Any, Effect]: ...
def g_computation(  # type: ignore[misc]
    outcome: Fit,
    treatment: str,
    *,
    estimand: str = "ate",
    contrast: str = "difference",
    at: str | Mapping[str, Any] | None = None,
    by: str | None = None,
    population: bool = False,
    treated: Any = None,
    extrapolate: bool = False,
    seed: Any = None,
) -> Effect | dict[Any, Effect]:
    r"""Estimate an effect from an outcome model alone.

    For each posterior draw :math:`\beta`, average :math:`m_1(X_i; \beta)` and
    :math:`m_0(X_i; \beta)` over the estimand's rows, and contrast the two averages. The result is
    right only if the outcome model is.

    Parameters
    ----------
    outcome : Fit
        A model of the outcome with the treatment among its predictors.
    treatment : str
        The treatment's column.
    estimand : {"ate", "att", "atc"}
        Average over all rows, the treated or the untreated.
    contrast : {"difference", "ratio", "odds_ratio"}
        How to compare the two averages.
    at : "typical" or mapping, optional
        One covariate profile in place of an average. ``"typical"`` takes the means of numbers and
        the modes of categories and 0/1 columns (the TEMM); a mapping overrides some of those.
    by : str, optional
        A column that defines subgroups, each of which gets its own effect.
    population : bool
        Also allow for having sampled the covariates, by a Bayesian bootstrap of the rows.
    treated : optional
        The treated value, unless the column is 0/1 or yes/no.
    extrapolate : bool
        Skip the overlap check, and let the model answer for rows that have no counterpart.
    seed : int, optional
        For ``population=True``. By default it follows from the fit's seed.

    Returns
    -------
    Effect or dict of Effect
        A dictionary by subgroup with ``by``.

    Raises
    ------
    OverlapError
        If many of the estimand's rows have no counterpart in the other arm.
    """
    model = read_outcome(outcome, treatment, treated)
    check_request("g_computation", estimand, contrast, model.binary)
    description = model.describe(
        "g-computation", estimand, contrast, "population" if population else "sample"
    )

    def summarise(means: Array, **changes: Any) -> Effect:
        draws = take_contrast(contrast, *means)
        arms = {"mean_control": float(means[0].mean()), "mean_treated": float(means[1].mean())}
        diagnostics = arms | model.check_chains(draws)
        return Effect.from_draws(draws, diagnostics=diagnostics, **description | changes)

    if at is not None:
        if by is not None or population or estimand != "ate":
            raise ValueError("at= is one profile, so it takes no by=, population= or estimand=.")
        profile = _profile(model, at)
        frames = model.counterfactuals(outcome.recode(pd.DataFrame([profile])))
        del profile[treatment]
        shown = (
            f"{k} = {round(v, 6) + 0:g}" if isinstance(v, float) else f"{k} = {v}"
            for k, v in profile.items()
        )
        return summarise(
            np.array([outcome.mean(frame)(slice(0, 1))[0] for frame in frames]),
            estimand="temm" if at == "typical" else "cate",
            averages_over="profile",
            subset=", ".join(shown) or None,
        )

    inside = members(estimand, model.arms.treated)
    groups = {None: inside} if by is None else _subgroups(model, by, inside)
    if not extrapolate:
        # A grouping column need not overlap: whole groups may have been assigned to an arm.
        fixed = parse(outcome.formula)[1].fixed
        covariates = [name for name in outcome.predictors if name in fixed and name != treatment]
        screened = tables.clean_table(outcome.data, covariates)
        check_overlap(
            estimand, model.arms.treated, screening_log_odds(screened, model.arms.treated)
        )
    rng = generator(seed, "g_computation", outcome) if population else None
    effects = {
        label: summarise(
            average_outcomes(model, rows, rng),
            rows=len(rows) if by is None else int(rows.sum()),
            subset=None if by is None else f"{by} = {label}",
        )
        for label, rows in groups.items()
    }
    return effects[None] if by is None else effects


def average_outcomes(model: Outcome, rows: Array, rng: np.random.Generator | None = None) -> Array:
    """Average both potential outcomes over the marked rows, with Dirichlet weights given an rng."""
    fit, count = model.fit, int(rows.sum())
    frames = model.counterfactuals(fit.data if rows.all() else fit.data[rows])
    if rng is None:
        return np.vstack([fit.total(frame, np.full((1, count), 1 / count)) for frame in frames])
    means, bootstrap = [fit.mean(frame) for frame in frames], bootstrap_weights(rng, fit.n_draws)

    def block(part: slice) -> Array:
        weights = bootstrap(part)
        totals = (np.einsum("is,is->s", weights, mean(part)) for mean in means)
        return np.array([*totals, weights.sum(axis=0)])

    sums = sum_blocks(block, count, fit.n_draws)
    return sums[:2] / sums[2]


def unit_effects(
    outcome: Fit, treatment: str, *, contrast: str = "difference", treated: Any = None
) -> pd.DataFrame:
    """Summarise the contrast of expected outcomes at each row's covariates.

    These are average effects among people like each row. One person's own effect depends on how
    the two potential outcomes are correlated, which no data reveal.

    Parameters
    ----------
    outcome, treatment, contrast, treated
        As for `g_computation`.

    Returns
    -------
    DataFrame
        The mean, sd and 95% interval (lower, upper) for each row, under the table's index.
    """
    model = read_outcome(outcome, treatment, treated)
    check_request("g_computation", "ate", contrast, model.binary)
    control, treatment_arm = (outcome.mean(frame) for frame in model.counterfactuals())
    summaries = stack_blocks(
        lambda rows: describe(take_contrast(contrast, control(rows), treatment_arm(rows))),
        len(outcome.y),
        outcome.n_draws,
    )
    return pd.DataFrame(summaries, outcome.table.index, DESCRIPTION)


def _profile(model: Outcome, at: str | Mapping[str, Any]) -> dict[str, Any]:
    fit = model.fit
    if isinstance(at, str):
        choose(at, ["typical"], "profile")
        at = {}
    for name in at:
        choose(name, [each for each in fit.predictors if each != model.arms.name], "covariate")
    profile = {}
    for name in fit.predictors:
        values = tables.clean(fit.data[name])
        discrete = (
            values.dtype == "category" or name in fit.design.discrete or values.nunique() <= 2
        )
        profile[name] = values.mode().iloc[0] if discrete else values.mean()
    return profile | dict(at)


def _subgroups(model: Outcome, by: str, inside: Array) -> dict[Any, Array]:
    """Mark each subgroup's rows, under the label that the user's table gives it."""
    raw = tables.column(model.fit.table, by)
    tables.check_roles([by], outcome=model.fit.response)
    codes, levels = pd.factorize(tables.clean(raw), sort=True)
    if len(levels) > tables.MAX_LEVELS:
        raise TableError(
            f"by={by!r} makes {len(levels):,} subgroups, and the limit is {tables.MAX_LEVELS}. "
            "Cut the column into bands first."
        )
    groups = ((codes == code) & inside for code in range(len(levels)))
    return {raw.iloc[[rows.argmax()]].tolist()[0]: rows for rows in groups if rows.any()}
