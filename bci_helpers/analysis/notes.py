"""The lines of a report that say what `estimate` really did, and what it assumes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from bci_helpers.analysis.imputation import IMPUTATIONS, marks_gaps
from bci_helpers.analysis.models import Models
from bci_helpers.analysis.prepare import Prepared
from bci_helpers.core.study import Study
from bci_helpers.effect import Effect
from bci_helpers.result import Source

ADJUSTING = ("outcome_model", "propensity_model", "dose_model")
MOST_NAMES = 12
FEW_CLUSTERS = 12  # the fewest for which the intervals were tested


def annotate(effect: Effect, source: Source, rows: Prepared, models: Models) -> Effect:
    """Add to an effect the study behind it. ``rows`` is as it was before any imputation."""
    used = models.used
    adjusting = [model for role, model in used.items() if role in ADJUSTING]
    adjusted = tuple(dict.fromkeys(name for model in adjusting for name in model.covariates))
    ignored = [name for name in rows.listed if name not in (*adjusted, rows.study.group.name)]
    cautions = [effect.notes.get("Caution", "")]
    if ignored:
        cost = (
            "they add no precision" if rows.study.randomised else "any confounding by them remains"
        )
        cautions.append(f"No model used {_names(ignored)}, so {cost}.")
    notes = {
        "Models": _models(models),
        "Design": _design(rows),
        "Missing": _missing(rows, source),
        "Caution": " ".join(cautions).strip(),
        "Assumes": _assumptions(rows.study, adjusted),
    }
    diagnostics = dict(effect.diagnostics)
    for role, model in used.items():
        diagnostics[role] = model.description
        if model.shares:
            diagnostics[role.replace("model", "shares")] = model.shares
    subsets = [effect.subset] if effect.subset else []
    if rows.trimmed is not None:
        trim, dropped = rows.trimmed
        diagnostics["dropped_rows"] = dropped
        two_arms = f"the propensity is {trim:g} to {1 - trim:g}"
        rule = two_arms if rows.study.shape[1] == 2 else f"each arm's chance is at least {trim:g}"
        subsets.append(f"{rule} ({len(dropped):,} rows trimmed)")
    return replace(
        effect,
        notes=notes,
        diagnostics=diagnostics,
        subset=" and ".join(subsets) or None,
        source=replace(source, adjusted_for=adjusted),
    )


def _models(models: Models) -> str:
    """Describe each model, with its covariates wherever they are not simply those listed."""
    lines = []
    for role in (*ADJUSTING, "dropout_model", "censoring_model"):
        if role in models.used:
            description, covariates, _ = models.used[role]
            if role in models.formulas and role == "outcome_model":
                description += f" ({models.family})"
            elif role not in models.formulas and (models.formulas or not covariates):
                description += f", given {_names(covariates) or 'no covariates'}"
            lines.append(f"{role.removesuffix('_model').capitalize()}: {description}")
    return "\n".join(lines)


def _design(rows: Prepared) -> str:
    study, parts = rows.study, []
    if study.randomised:
        parts.append("Randomised, with the same chances for everyone.")
    if study.cluster.given:
        count = study.cluster.values.max() + 1
        parts.append(f"{count:,} clusters of {study.cluster.name}.")
        if count < FEW_CLUSTERS:
            parts.append("So few leave the interval wide, and resting on normal cluster means.")
    if study.weight.given:
        weights = study.weight.values
        size = weights.sum() ** 2 / (weights @ weights)
        parts.append(f"Weighted by {study.weight.name}: {len(study):,} rows count as {size:,.0f}.")
    if rows.levels:
        parts.append(
            f"The outcome is the mean level, from 1 ({rows.levels[0]}) to {len(rows.levels)} "
            f"({rows.levels[-1]}), which counts every step alike."
        )
    return " ".join(parts)


def _missing(rows: Prepared, source: Source) -> str:
    study = rows.study

    def by_arm(gaps: Any) -> str:
        counts, sizes = (study.by_cell(each)[source.group] for each in (gaps, np.ones(len(study))))
        if study.dose is not None:
            return f"{counts[0]:,.0f} of {sizes[0]:,.0f} rows"
        return " and ".join(
            f"{counts[arm]:,.0f} of {sizes[arm]:,.0f} {study.arm_name(arm)} rows"
            for arm in (0, source.arm)
        )

    lines, gaps = [], study.covariates.isna()
    if not study.observed.all():
        lines.append(f"The outcome, in {by_arm(~study.observed)}. They stay in the average.")
    if study.censored.any():
        lines.append(f"Censored before the horizon: {by_arm(study.censored)}.")
    if gaps.any(axis=None):
        remedy = "Each gets an indicator." if marks_gaps(rows) else f"Imputed {IMPUTATIONS} times."
        names = _names(gaps.columns[gaps.any()])
        lines.append(f"Covariates ({names}), in {by_arm(gaps.any(axis=1).to_numpy())}. {remedy}")
    return "\n".join(lines)


def _assumptions(study: Study, adjusted: Iterable[Any]) -> str:
    parts = []
    if not study.randomised:
        parts.append(f"adjusting for {_names(adjusted) or 'nothing'} removes all confounding")
    if study.covariates.shape[1]:
        parts.append("no covariate is caused by the treatment")
    if not study.observed.all():
        parts.append("given the arm and the covariates, outcomes are missing at random")
    if study.censored.any():
        parts.append("given the arm and the covariates, censoring says nothing about later risk")
    if study.covariates.isna().any(axis=None) and not study.randomised:
        parts.append("covariates are missing at random, given all that was observed")
    unit = "cluster" if study.cluster.given else "row"
    parts.append("and " * bool(parts) + f"one {unit}'s treatment does not affect another's outcome")
    text, these = "; ".join(parts), "these" if len(parts) > 1 else "this"
    return f"{text[0].upper()}{text[1:]}. The data cannot check {these}."


def _names(columns: Iterable[Any]) -> str:
    names = [str(name) for name in columns]
    rest = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + rest
