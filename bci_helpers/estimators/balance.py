"""What weighting achieves: covariate balance and each arm's effective sample size."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array, Block, sum_blocks
from bci_helpers.errors import CollapseError, choose
from bci_helpers.estimators.estimands import ESTIMANDS, members, row_weights
from bci_helpers.estimators.inputs import Propensity, read_propensity
from bci_helpers.estimators.overlap import check_overlap, lacks_support
from bci_helpers.models.base import Fit
from bci_helpers.models.families import expit

ARM_NAMES = ["control", "treated"]
MIN_ARM_ESS = 10  # or a tenth of the arm, if that is fewer


@dataclass(frozen=True, eq=False, repr=False)
class Balance:
    """Overlap and balance under one estimand's weights.

    Attributes
    ----------
    table : DataFrame
        For each covariate, the treated mean minus the control mean in pooled SDs, ``before`` and
        ``after`` weighting. From `balance`, also the 95% interval of the latter over the
        propensity's posterior, ``lower`` and ``upper``.
    ess : DataFrame
        Each arm's size ``n`` and Kish effective size ``ess``, likewise with an interval.
    propensity, treated, weights : ndarray
        One value a row, at the propensity's central estimate.
    unsupported : int
        How many of the estimand's rows have no counterpart in the other arm.
    """

    table: pd.DataFrame
    ess: pd.DataFrame
    propensity: Array
    treated: Array
    weights: Array
    unsupported: int

    def __repr__(self) -> str:
        table, ess = self.table.round(2) + 0.0, self.ess.round().astype(int)
        return f"Standardised mean differences\n{table}\n\nEffective sample size\n{ess}"


def balance(propensity: Fit, estimand: str = "ate") -> Balance:
    """Measure covariate balance and effective sample size, with their posterior uncertainty.

    It never refuses, so it can show why an estimator did. A standardised difference under 0.1 is
    conventionally good. An effective size far below the arm's size means that few rows decide.

    Parameters
    ----------
    propensity : Fit
        A model of the treatment.
    estimand : {"ate", "att", "atc", "ato"}
        Whose weights to use.
    """
    choose(estimand, ESTIMANDS, "estimand")
    model = read_propensity(propensity)
    result = measure(model.covariates, model.treated, model.log_odds, estimand)
    gaps, sizes = _gaps_and_sizes(
        _standardise(model.covariates, model.treated).to_numpy(),
        model.treated,
        model.weights(estimand),
        propensity.n_draws,
    )
    for table, draws in ((result.table, gaps), (result.ess, sizes)):
        table["lower"], table["upper"] = np.quantile(draws, [0.025, 0.975], axis=1)
    return result


def measure(
    covariates: pd.DataFrame,
    treated: Array,
    log_odds: Array,
    estimand: str,
    weights: Array | None = None,
) -> Balance:
    """Measure balance under ``weights``, which by default follow from the log odds."""
    if weights is None:
        weights = row_weights(estimand, treated, log_odds[:, None])[:, 0]
    standardised = _standardise(covariates, treated)
    both = np.column_stack([np.ones_like(weights), weights])
    gaps, sizes = _gaps_and_sizes(standardised.to_numpy(), treated, lambda rows: both[rows], 2)
    lacking = lacks_support(treated, log_odds) & members(estimand, treated) & (estimand != "ato")
    return Balance(
        pd.DataFrame(gaps, standardised.columns, ["before", "after"]),
        pd.DataFrame({"n": np.bincount(treated), "ess": sizes[:, 1]}, ARM_NAMES),
        expit(log_odds),
        treated,
        weights,
        int(lacking.sum()),
    )


def check_weights(model: Propensity, estimand: str, weights: Array | None = None) -> Balance:
    """Measure balance, refusing arms that do not overlap and weights that have collapsed."""
    check_overlap(estimand, model.treated, model.log_odds, trees=model.fit.engine == "bart")
    result = measure(model.covariates, model.treated, model.log_odds, estimand, weights)
    for arm, (rows, ess) in result.ess.iterrows():
        if rows < 2:
            raise CollapseError(f"The weights have collapsed: there is only one {arm} row.")
        if not ess >= min(MIN_ARM_ESS, rows / 10):
            raise CollapseError(
                f"The weights have collapsed: the {rows:,.0f} {arm} rows count as {ess:.1f}. Ask "
                'for estimand="ato", trim, or simplify the propensity model.'
            )
    return result


def _standardise(covariates: pd.DataFrame, treated: Array) -> pd.DataFrame:
    """Give each number and each category level a column, in pooled within-arm SDs."""
    columns = {}
    for name in covariates:
        values = tables.clean(covariates[name])
        if values.dtype != "category":
            columns[name] = values.to_numpy()
        elif len(levels := values.cat.categories) <= tables.MAX_LEVELS:
            shown = levels[1:] if len(levels) == 2 else levels
            columns |= {f"{name}[{level}]": (values == level).to_numpy(float) for level in shown}
    for name, numbers in list(columns.items()):
        spread = np.sqrt((numbers[treated].var() + numbers[~treated].var()) / 2) or numbers.std()
        if np.ptp(numbers) == 0:
            del columns[name]
        else:
            columns[name] = (numbers - numbers.mean()) / spread
    return pd.DataFrame(columns, index=range(len(treated)), copy=False)


def _gaps_and_sizes(
    matrix: Array, treated: Array, weights: Block, draws: int
) -> tuple[Array, Array]:
    arms = np.array([~treated, treated], float)

    def block(rows: slice) -> Array:
        weight, arm = weights(rows), arms[:, None, rows]
        return np.hstack([arm @ weight, arm @ weight**2, (arm * matrix[rows].T) @ weight])

    sums = sum_blocks(block, len(treated), draws + matrix.shape[1])
    means = sums[:, 2:] / sums[:, :1]
    return means[1] - means[0], sums[:, 0] ** 2 / sums[:, 1]
