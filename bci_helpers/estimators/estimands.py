"""Whom an effect averages over, how each row is weighted for it, and how the arms are compared."""

import numpy as np

from bci_helpers.core.blocks import Array
from bci_helpers.errors import choose, listing

ESTIMANDS = ("ate", "att", "atc", "ato")
CONTRASTS = ("difference", "ratio", "odds_ratio")
METHODS = {  # the estimands and contrasts that each can give
    "one_step": (ESTIMANDS, CONTRASTS),
    "balanced_bootstrap": (ESTIMANDS[:3], CONTRASTS),
    "g_computation": (ESTIMANDS[:3], CONTRASTS),
    "iptw": (ESTIMANDS, CONTRASTS),
    "liao_zigler": (ESTIMANDS, CONTRASTS[:1]),
    "entropic_tilting": (ESTIMANDS[:1], CONTRASTS[:1]),
}


def check_request(method: str, estimand: str, contrast: str, binary: bool) -> None:
    """Refuse a misspelt estimand or contrast, or one that this method cannot give."""
    estimands, contrasts = METHODS[method]
    for what, value, known, offered in (
        ("estimand", estimand, ESTIMANDS, estimands),
        ("contrast", contrast, CONTRASTS, contrasts),
    ):
        if choose(value, known, what) not in offered:
            raise ValueError(
                f"{method} cannot give the {what} {value!r}, only {listing(offered)}. "
                "one_step, the default of estimate, gives them all."
            )
    if contrast == "odds_ratio" and not binary:
        raise ValueError("The contrast 'odds_ratio' needs a binary outcome.")


def members(estimand: str, treated: Array) -> Array:
    """Mark the rows that belong to the estimand's population."""
    return {"att": treated, "atc": ~treated}.get(estimand, np.ones_like(treated))


def row_weights(estimand: str, treated: Array, log_odds: Array) -> Array:
    """Return the weight that makes each row's own arm resemble the estimand's population.

    With e the propensity these are 1/e and 1/(1 − e) for the ATE, 1 and e/(1 − e) for the ATT,
    (1 − e)/e and 1 for the ATC, and 1 − e and e for the ATO. They are computed from the odds
    against a row's own arm, so nothing is divided by a rounded probability. ``log_odds`` is
    rows × draws.
    """
    odds = log_odds * np.where(treated, -1.0, 1.0)[:, None]
    np.exp(odds, out=odds)
    if estimand == "ate":
        return np.add(odds, 1, out=odds)
    if estimand == "ato":
        return odds / (1 + odds)
    odds[members(estimand, treated)] = 1
    return odds


def take_contrast(contrast: str, control: Array, treated: Array) -> Array:
    """Compare the arms' averaged potential outcomes."""
    if contrast == "difference":
        return treated - control
    ceiling = 1 if contrast == "odds_ratio" else np.inf
    if not (
        np.minimum(control, treated).min() > 0 and np.maximum(control, treated).max() < ceiling
    ):
        raise ValueError(
            f"The contrast {contrast!r} is undefined here: an arm's mean outcome may be zero or "
            "less (or, for odds, one or more). Use a difference or, for a rare event, "
            "g_computation."
        )
    if contrast == "ratio":
        return treated / control
    return treated / (1 - treated) * (1 - control) / control
