"""Choose each cohort's comparison units in each period, check them, and fit the models."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array
from bci_helpers.core.overlap import MIN_ARM_ESS, TOLERATED_SHARE, lacks_support
from bci_helpers.errors import CollapseError, OverlapError
from bci_helpers.models.logistic import Logistic
from bci_helpers.models.redundancy import independent_columns, orthogonalise
from bci_helpers.models.sampling import effective_size
from bci_helpers.panels.comparison import Comparison, compare_changes, log_odds
from bci_helpers.panels.table import Panel

MIN_COMPARISON = 3  # units or clusters; with two, the estimate's t distribution would have no mean
UNITS_PER_COEFFICIENT = 3  # with fewer, residuals say little and a logistic regression separates
REMEDY = "Leave out the units that have no counterpart, or use fewer or coarser covariates."


@dataclass(frozen=True, eq=False)
class Match:
    """A cohort, and the periods in which it has the same comparison units."""

    start: int
    periods: Array
    earliest: int  # the comparison units are those that start then, later or never

    def units(self, panel: Panel) -> tuple[Array, Array]:
        """Return the positions of the cohort and its comparison units, and which are the cohort."""
        units = np.flatnonzero((panel.start == self.start) | (panel.start >= self.earliest))
        return units, panel.start[units] == self.start

    def changes(self, panel: Panel, units: Array) -> Array:
        """Return units × periods of the outcome's change since the last untreated period."""
        y = panel.y[units]
        return y[:, self.periods] - y[:, [self.start - 1]]


class Fitted(NamedTuple):
    """A match with its ATTs."""

    match: Match
    comparison: Comparison
    leverage: Array  # how much each cluster pulls the regression towards its own mean


def find_matches(panel: Panel, comparison: str, placebos: bool) -> list[Match]:
    """Pair each cohort with units that are untreated both in a period and just before its start."""
    starts, matches = np.array([*panel.covariates, panel.never]), []
    available = {each: len(pd.unique(panel.cluster.values[panel.start >= each])) for each in starts}
    for start in panel.covariates:
        periods = np.arange(0 if placebos else start, panel.never)
        periods = periods[periods != start - 1]
        after = np.maximum(periods, start)
        if comparison == "never_treated":
            after = np.full_like(periods, panel.never - 1)
        earliest = starts[np.searchsorted(starts, after, side="right")]
        for first in np.unique(earliest):
            if available[first] >= MIN_COMPARISON:
                matches.append(Match(start, periods[earliest == first], first))
    if not matches:
        raise OverlapError(_no_comparison(panel, comparison, available[panel.never]))
    return matches


def fit_matches(
    panel: Panel, matches: list[Match], method: str, record: list[dict[str, Any]]
) -> Iterator[Fitted]:
    """Estimate each match's ATTs in turn, and add a line about its models to ``record``."""
    for match in matches:
        units, treated = match.units(panel)
        w, cohort = panel.weight.values[units], panel.periods.name(match.start)
        covariates = panel.covariates[match.start].take(units)
        x = _design(covariates, treated, cohort)
        leverage = _leverage(panel, units[~treated], x[~treated], cohort)

        size = treated.sum()
        if panel.cluster.given:  # a cluster's units are one piece of evidence if they are all alike
            alike = covariates[treated].set_index(panel.cluster.values[units[treated]])
            size = len(alike.reset_index(allow_duplicates=True).drop_duplicates())
        adjusted, propensity = x.shape[1] > 1, None
        too_small = adjusted and size < UNITS_PER_COEFFICIENT * x.shape[1]
        if adjusted and not too_small:
            propensity = Logistic.fit(x, treated.astype(int), w)
            _check_overlap(log_odds(propensity), treated, w, size, cohort)
        if method == "g_computation":
            propensity = None

        tilt = method == "entropic_tilting" and propensity is not None
        result = compare_changes(match.changes(panel, units), x, treated, w, propensity, tilt)
        record.append(
            {
                "cohort": cohort,
                "until": panel.periods.name(match.periods[-1]),
                "treated": int(treated.sum()),
                "comparison": int(np.sum(~treated)),
                "ess": 1 / np.sum(result.weights[~treated] ** 2),
                "too_small": too_small,
                "propensity": propensity is not None,
            }
        )
        yield Fitted(match, result, leverage)


def _design(covariates: pd.DataFrame, treated: Array, cohort: Any) -> Array:
    """Return an intercept and the covariates, if the comparison units can estimate every slope."""
    if covariates.columns.empty:
        return np.ones((len(treated), 1))
    x = orthogonalise(pd.get_dummies(covariates).to_numpy(float))
    _require_enough(int(np.sum(~treated)), "units", x.shape[1], cohort)
    if np.linalg.eigvalsh(x[~treated].T @ x[~treated])[0] < 1e-9 * len(x):
        culprit = next(
            name
            for count, name in enumerate(covariates, 1)
            if _rank(covariates.iloc[~treated, :count]) < _rank(covariates.iloc[:, :count])
            or count == covariates.shape[1]
        )
        raise OverlapError(
            f"Some units in the cohort of {cohort} have a value of {culprit!r} that no comparison "
            f"unit has, so their trend cannot be estimated. {REMEDY}"
        )
    return x


def _leverage(panel: Panel, units: Array, x: Array, cohort: Any) -> Array:
    """Return each cluster's leverage. Their sum counts the coefficients that clusters must fit."""
    w = panel.weight.values[units]
    sizes, totals = panel.by_cluster(units, w), panel.by_cluster(units, w[:, None] * x)
    pull = np.vecdot(totals @ np.linalg.inv((x.T * w) @ x), totals)
    leverage = pull / np.where(sizes > 0, sizes, 1)
    _require_enough(int(np.sum(sizes > 0)), "clusters", round(leverage.sum()), cohort)
    return leverage


def _require_enough(count: int, what: str, coefficients: int, cohort: Any) -> None:
    if count < UNITS_PER_COEFFICIENT * coefficients:
        raise OverlapError(
            f"The cohort of {cohort} has {count:,} comparison {what}, too few for a regression "
            f"with {coefficients:,} coefficients, which needs {UNITS_PER_COEFFICIENT} for each. "
            "Use fewer covariates."
        )


def _rank(covariates: pd.DataFrame) -> int:
    columns = pd.get_dummies(covariates).to_numpy(float)
    return len(independent_columns(np.column_stack([np.ones(len(columns)), columns]))[0])


def _check_overlap(log_odds: Array, treated: Array, w: Array, size: int, cohort: Any) -> None:
    lacking = lacks_support(~treated, -log_odds)
    if lacking[treated].mean() > TOLERATED_SHARE + 1 / np.sqrt(size):
        raise OverlapError(
            f"The cohort of {cohort} overlaps too little with its comparison units: "
            f"{lacking.sum():,} of its {treated.sum():,} units have covariates unlike any of "
            f"theirs. {REMEDY}"
        )
    odds = np.exp(log_odds[~treated] - log_odds[~treated].max())
    ess = effective_size(w[~treated] * odds / (w[~treated] @ odds))
    if ess < min(MIN_ARM_ESS, len(odds) / 10, size / 10):
        raise CollapseError(
            f"The weights have collapsed: for the cohort of {cohort}, the {len(odds):,} comparison "
            f"units count as {ess:.1f}. {REMEDY}"
        )


def _no_comparison(panel: Panel, comparison: str, never: int) -> str:
    what = f"clusters of {panel.cluster.name!r}" if panel.cluster.given else "units"
    if comparison == "never_treated":
        problem = f"the number of {what} that are never treated is {never}"
    else:
        problem = f"too few {what} are still untreated when the first are treated"
    later = comparison == "never_treated" and len(panel.covariates) > 1
    return (
        f"There are not enough comparison units: {problem}, and it takes {MIN_COMPARISON} to tell "
        "an effect from the ordinary differences between their trends."
        + ' To compare with those that are treated later, pass comparison="not_yet_treated".'
        * later
    )
