"""`fit`: from a formula and a table to a `Fit`, by the engine that suits the model."""

from numbers import Integral
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.errors import ConvergenceError, TableError, choose
from bci_helpers.models import laplace
from bci_helpers.models.base import Fit, LinearFit, Sample
from bci_helpers.models.design import build_design, invert, parse
from bci_helpers.models.families import FAMILIES, choose_family
from bci_helpers.models.glm import GLM, specify

ENGINES = ("auto", "nuts", "laplace", "bart")
MODE_ONLY: Any = object()  # internal: skip sampling for an estimator that refits the model itself
MIN_DRAWS, MAX_DRAWS = 100, 100_000


def fit(
    formula: str,
    data: Any,
    *,
    family: str | None = None,
    priors: dict[str, Any] | None = None,
    exposure: str | None = None,
    engine: str = "auto",
    draws: int = 4000,
    seed: Any = None,
    treated: Any = None,
    propensity: Fit | None = None,
) -> Fit:
    """Fit a Bayesian regression for an outcome or a treatment.

    Parameters
    ----------
    formula : str
        As in Bambi, such as ``"y ~ t * x + bs(age, df=4) + (1 | site)"``. Write a name that holds
        spaces or symbols between backticks. Constant and redundant columns are left out.
    data : pandas or polars DataFrame
        The columns in use must be complete. The table is not changed.
    family : {"gaussian", "bernoulli", "poisson", "negativebinomial"}, optional
        By default Poisson with an exposure, Bernoulli for a 0/1 or yes/no response, and otherwise
        Gaussian.
    priors : dict of str to bambi.Prior, optional
        By term name, or ``"common"``, ``"group_specific"``, ``"sigma"`` or ``"alpha"``. They apply
        to the raw coefficients, the intercept included. The defaults are weak, and do not depend
        on any column's units or origin.
    exposure : str, optional
        The column of time at risk for a count. Means and effects are then per unit of exposure.
    engine : {"auto", "laplace", "nuts", "bart"}
        ``"auto"`` takes the fast ``"laplace"`` engine if the model qualifies and its diagnostics
        pass, and otherwise NUTS. Both sample the same posterior. ``"bart"`` learns the functional
        form, so its formula need only list the columns.
    draws : int
        The number of posterior draws, from 100 to 100,000. Chains round it up to equal lengths.
    seed : int, optional
        Also seeds the estimators that are given this fit. Fits to different data are independent
        even under one seed, so their draws can be subtracted.
    treated : optional
        The value of a two-valued response that counts as 1, unless it is 0/1 or yes/no.
    propensity : Fit, optional
        For a BART outcome model: a fitted propensity, whose score joins the covariates.

    Returns
    -------
    Fit
        Its ``engine`` and ``diagnostics`` say how the draws were made.

    Raises
    ------
    TableError
        If a column in use has gaps, holds numbers as text or is an ID, or the model is too large.
    ConvergenceError
        If no attempt passes the sampler's diagnostics.
    """
    if engine is not MODE_ONLY:
        choose(engine, ENGINES, "engine")
    check_draws(draws)
    if engine == "bart" and priors:
        raise ValueError('engine="bart" has no coefficients to take priors.')
    if engine != "bart" and propensity is not None:
        raise ValueError('propensity= is for engine="bart".')
    table = tables.as_frame(data)
    description, variables = parse(formula)
    for name in variables.response:
        tables.check_roles(variables.predictors, response=name)
    predictors = tuple(dict.fromkeys(variables.predictors + getattr(propensity, "predictors", ())))
    cleaned = tables.clean_table(table, variables.response + predictors, variables.fixed)

    response = description.response.term.name
    if treated is None:  # Bambi's other spelling of it is y["yes"] ~ x
        treated = getattr(description.response.term.components[0], "reference", None)
    is_column = response in cleaned
    if is_column and (
        treated is not None or family == "bernoulli" or cleaned[response].dtype == "category"
    ):
        y = tables.read_arms(cleaned[response], treated).treated.astype(float)
    elif is_column:
        y = cleaned[response].to_numpy()
    design, matrix, triangle, response_term = build_design(formula, cleaned)
    if not is_column:
        y = np.asarray(response_term.data, float)
        if y.ndim > 1:
            raise TableError(f"The response {response!r} must be one number for each row.")
    family = choose_family(family, y, response, exposure is not None)
    time_at_risk = tables.read_exposure(table, exposure)

    fingerprint = _fingerprint(matrix, triangle, y)
    rng = np.random.default_rng([int(np.random.default_rng(seed).integers(2**63)), fingerprint])
    shared: dict[str, Any] = {
        "formula": formula,
        "family": family,
        "design": design,
        "table": table,
        "data": cleaned,
        "response": response,
        "predictors": predictors,
        "y": y,
        "exposure": time_at_risk,
        "exposure_name": exposure,
        "treated": treated,
        "fingerprint": fingerprint,
        "entropy": int(rng.integers(2**63)),
    }
    if engine == "bart":
        from bci_helpers.models.bart import fit_bart

        return fit_bart(shared, propensity, int(draws), rng)

    model = specify(design, matrix, triangle, y, time_at_risk, family, priors or {})
    del matrix
    engine, sample = _sample(model, engine, int(draws), rng)
    return LinearFit(
        **shared,
        link=FAMILIES[family].link,
        engine=engine,
        diagnostics=sample.diagnostics,
        chains=sample.chains,
        theta=sample.theta,
        to_raw=block_diag(model.to_raw, np.eye(sample.theta.shape[1] - len(model.to_raw))),
        auxiliary=sample.auxiliary,
    )


def check_draws(draws: Any) -> None:
    """Refuse too few draws to summarise, or too many to hold."""
    if not isinstance(draws, Integral) or not MIN_DRAWS <= int(draws) <= MAX_DRAWS:
        raise ValueError(f"draws must be a whole number from {MIN_DRAWS} to {MAX_DRAWS:,}.")


def _fingerprint(matrix: Array, triangle: Array, y: Array) -> int:
    """Tell data sets apart by summaries that ignore row order, names, units and coding."""
    standard = (y - y.mean()) / y.std()
    explained = standard @ matrix @ invert(triangle) / len(y)
    summary = explained @ explained + np.mean(standard**3) ** 2 + np.log(len(y) + np.pi)
    return int(summary * 1e5)


def _sample(model: GLM, engine: str, draws: int, rng: np.random.Generator) -> tuple[str, Sample]:
    """Use the fast engine where it is allowed and trustworthy, and NUTS otherwise."""
    if engine is MODE_ONLY:
        return "mode", Sample(model.mode()[0][None], {}, {})
    reason = laplace.obstacle(model)
    if engine != "nuts" and reason is None:
        try:
            return "laplace", laplace.sample(model, draws, rng)
        except ConvergenceError as error:
            reason = str(error)
    if engine == "laplace":
        raise ConvergenceError(f'engine="laplace" cannot be used: {reason}. Use engine="auto".')
    from bci_helpers.models import nuts

    sample = nuts.sample(model, draws, rng)
    if engine == "auto":
        sample.diagnostics["why_nuts"] = reason
    return "nuts", sample
