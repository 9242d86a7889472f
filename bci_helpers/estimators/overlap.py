"""Whether the data hold counterparts for the rows that an estimand averages over."""

import numpy as np
from scipy.special import logit

from bci_helpers.core.blocks import Array
from bci_helpers.errors import OverlapError
from bci_helpers.estimators.estimands import members

REMOTE = np.log(20)
TOLERATED_SHARE = 0.05
TREE_SLACK = 3  # in square roots of the number of rows


def lacks_support(treated: Array, log_odds: Array) -> Array:
    """Mark the rows that have no counterpart in the other arm.

    Such a row lies beyond every row of the other arm, *and* its odds of being in that arm are
    under a twentieth of the overall odds. Some rows meet the first condition by chance in any
    sample; the second alone does no harm where the other arm has rows as extreme.
    """
    overall, margin = logit(treated.mean()), 1e-9
    too_low = log_odds < min(log_odds[treated].min() - margin, overall - REMOTE)
    too_high = log_odds > max(log_odds[~treated].max() + margin, overall + REMOTE)
    return too_low | too_high


def check_overlap(estimand: str, treated: Array, log_odds: Array, trees: bool = False) -> None:
    """Refuse if more than a fringe of the estimand's rows lack support.

    Trees pull each fitted row's propensity towards its own arm, which makes a small sample look
    separable, so their log odds get more slack.
    """
    unsupported = lacks_support(treated, log_odds)
    separated = log_odds[treated].min() > log_odds[~treated].max()
    if separated and unsupported.sum() > (TREE_SLACK * np.sqrt(len(treated)) if trees else 0):
        raise OverlapError(
            f"The arms do not overlap: the covariates separate them, so all {len(treated):,} rows "
            "lack support. Neither the ATE nor the ATT, ATO or trimming can help. Check whether a "
            "covariate is a copy or a consequence of the treatment."
        )
    if estimand == "ato":
        return
    inside = members(estimand, treated)
    count, total = int(unsupported[inside].sum()), int(inside.sum())
    if count > TOLERATED_SHARE * total + (TREE_SLACK if trees else 1) * np.sqrt(total):
        raise OverlapError(
            f"The arms overlap too little for the {estimand.upper()}: {count:,} of {total:,} rows "
            f"lack support ({unsupported[treated].sum():,} treated and "
            f"{unsupported[~treated].sum():,} untreated rows have no counterpart in the other "
            'arm). Ask for the ATT (estimand="att") or ATC if that arm is supported, for the ATO '
            '(estimand="ato"), or for trimming (estimate(..., trim=0.1)).'
        )
