"""What weighting achieves: covariate balance and each arm's effective sample size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bci_helpers.core.blocks import Array, Block, sum_blocks
from bci_helpers.core.estimand import Estimand
from bci_helpers.core.limits import MAX_LEVELS
from bci_helpers.core.study import Study
from bci_helpers.diagnostics.overlap import unsupported
from bci_helpers.errors import CollapseError
from bci_helpers.models.families.links import expit

WELL_BALANCED = 0.1
MIN_ARM_ESS = 10  # or a tenth of the arm, if that is fewer
LARGEST_LEVELS = 10  # shown of a category that has too many to list


@dataclass(frozen=True, eq=False, repr=False)
class Balance:
    """Overlap and balance between one arm and the control, under one estimand's weights.

    Attributes
    ----------
    table : DataFrame
        For each covariate, the treated mean minus the control mean in pooled SDs, ``before`` and
        ``after`` weighting. From `balance`, also the 95% interval of the latter over the
        propensity's posterior, ``lower`` and ``upper``. Of a category with over 100 levels, it
        shows the ten largest.
    ess : DataFrame
        Each arm's size ``n`` and Kish effective size ``ess``, likewise with an interval.
    propensity, treated, weights : ndarray
        One value for each row of the two arms, at the propensity's central estimate.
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


def measure(
    study: Study, estimand: Estimand, log_probabilities: Array, weights: Array
) -> dict[tuple[int, int], Balance]:
    """Measure balance under each row's final weight, for every subgroup and compared arm."""
    names, before, after, variances = [], [], [], []
    sampling = study.weight.values
    sizes, totals = study.by_cell(sampling), study.by_cell(weights)
    with np.errstate(invalid="ignore"):  # an arm that is not compared may be empty
        for name, values in _numbers(study.covariates):
            names.append(name)
            sampled = sampling * values
            before.append(study.by_cell(sampled) / sizes)
            after.append(study.by_cell(weights * values) / totals)
            variances.append(study.by_cell(sampled * values) / sizes - before[-1] ** 2)
        ess = totals**2 / study.by_cell(weights**2)
    means = np.reshape([before, after], (2, -1, *study.shape))
    spreads = np.reshape(variances, (-1, *study.shape))

    arm, results = study.arm.values, {}
    for compared in estimand.arms[1:]:
        pair = [0, compared]
        lacking = unsupported(study, (0, compared), log_probabilities) & estimand.members(arm)
        propensity = expit(log_probabilities[:, compared] - log_probabilities[:, 0])
        for group in range(study.shape[0]):
            in_group = study.group.values == group
            rows = in_group & ((arm == 0) | (arm == compared))
            gaps = means[:, :, group, compared] - means[:, :, group, 0]
            spread = np.sqrt(spreads[:, group, pair].mean(axis=1).clip(0))
            spread[spread < 1e-6] = 1  # constant within the arms: use the whole table's SD
            treated = arm[rows] == compared
            counts = {"n": np.bincount(treated, minlength=2), "ess": ess[group, pair]}
            results[group, compared] = Balance(
                pd.DataFrame((gaps / spread).T, names, ["before", "after"]),
                pd.DataFrame(counts, ["control", "treated"]),
                propensity[rows],
                treated,
                weights[rows],
                0 if estimand.name == "ato" else int(lacking[in_group].sum()),
            )
    return results


def check_collapse(study: Study, estimand: Estimand, weights: Array) -> None:
    """Refuse weights under which a few rows stand for a whole arm."""
    for arm in estimand.arms:
        own = weights[(study.arm.values == arm) & study.observed]
        name, ess = study.arm_name(arm), own.sum() ** 2 / (own @ own)
        if len(own) < 2:
            raise CollapseError(f"The weights have collapsed: there is only one {name} row.")
        if not ess >= min(MIN_ARM_ESS, len(own) / 10):
            raise CollapseError(
                f"The weights have collapsed: the {len(own):,} {name} rows count as {ess:.1f}. Ask "
                'for estimand="ato", trim, or simplify the propensity model.'
                + f" Look for an extreme {study.weight.name!r} too."
                * study.weight.given
            )


def add_intervals(result: Balance, study: Study, compared: int, weights: Block, draws: int) -> None:
    """Add the 95% intervals that follow from the posterior draws of the weights."""
    columns = [values for _, values in _numbers(study.covariates)]
    matrix = np.reshape(columns, (-1, len(study)))
    arms = np.array([study.arm.values == 0, study.arm.values == compared]) * study.weight.values

    def block(rows: slice) -> Array:
        weight, arm = weights(rows), arms[:, None, rows]
        return np.hstack([arm @ weight, arm**2 @ weight**2, (arm * matrix[:, rows]) @ weight])

    sums = sum_blocks(block, len(study), draws + len(matrix))
    totals, squares, means = sums[:, 0], sums[:, 1], sums[:, 2:] / sums[:, :1]
    spread = np.sqrt(np.mean([matrix[:, arm > 0].var(axis=1) for arm in arms], axis=0))
    gaps = (means[1] - means[0]) / np.where(spread < 1e-6, 1, spread)[:, None]
    for table, values in ((result.table, gaps), (result.ess, totals**2 / squares)):
        table["lower"], table["upper"] = np.quantile(values, [0.025, 0.975], axis=1)


def _numbers(covariates: pd.DataFrame) -> Iterator[tuple[str, Array]]:
    """Give each number and each category level a column, standardised over the whole table."""
    for name, values in covariates.items():
        columns: Iterable[tuple[str, Array]]
        if values.dtype != "category":
            columns = [(name, values.to_numpy())]
        else:
            levels = values.cat.categories
            if len(levels) > MAX_LEVELS:
                levels = values.value_counts().index[:LARGEST_LEVELS]
            shown = levels[1:] if len(levels) == 2 else levels
            columns = ((f"{name}[{level}]", (values == level).to_numpy(float)) for level in shown)
        for label, numbers in columns:
            if numbers.min() < numbers.max():
                centred = numbers - numbers.mean()
                yield label, centred / np.sqrt(centred @ centred / len(centred))
