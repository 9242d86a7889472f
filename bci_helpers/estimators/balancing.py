"""`balance`: what a fitted propensity's weights achieve, before any outcome is looked at."""

from typing import Any

import numpy as np

from bci_helpers.core.estimand import read_estimands
from bci_helpers.core.study import Column, read_study
from bci_helpers.diagnostics.balance import Balance, add_intervals, measure
from bci_helpers.estimators.inputs import Propensity, fitted_covariates, modelled_arms, require_fit
from bci_helpers.models.base import Fit


def balance(
    propensity: Fit, estimand: str = "ate", *, treated: Any = None, control: Any = None
) -> Balance:
    """Measure covariate balance and effective sample size, with their posterior uncertainty.

    It never refuses, so it can show why an estimator did. A standardised difference under 0.1 is
    conventionally good. An effective size far below the arm's size means that few rows decide.

    Parameters
    ----------
    propensity : Fit
        A model of the treatment. Any sampling weights that it was fitted with are used.
    estimand : {"ate", "att", "atc", "ato"}
        Whose weights to use.
    treated, control : optional
        With three or more arms, the two to compare.
    """
    require_fit(propensity, "propensity")
    problem, arms = propensity.problem, modelled_arms(propensity, treated, control)
    if arms.chosen is None:
        raise ValueError("balance compares two arms. Name the second with treated=.")
    unused = Column(None, np.ones(len(arms.codes)))
    covariates = fitted_covariates([propensity], arms.name)
    study = read_study(
        problem.table, arms, unused, covariates, unused, weights=problem.weights_name
    )
    (target,) = read_estimands(study, estimand, "difference", True, arms.chosen)

    model = Propensity(propensity, arms.codes)
    central = model.central()
    weights = study.weight.values * target.held_weights(arms.codes, central)
    result = measure(study, target, central, weights)[0, arms.chosen]
    add_intervals(result, study, arms.chosen, model.weights(target), propensity.n_draws)
    return result
