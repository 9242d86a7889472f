"""`from_bambi`: a model that the user fitted, as a `Fit`."""

import zlib
from typing import Any

import numpy as np

from bci_helpers.core import tables
from bci_helpers.errors import ConvergenceError, choose
from bci_helpers.models.base import LinearFit
from bci_helpers.models.design import Design, parse
from bci_helpers.models.families import FAMILIES, INVERSE_LINKS
from bci_helpers.models.sampling import diagnose_chains

MAX_RHAT = 1.05
MIN_ESS = 100
MAX_DIVERGENT_SHARE = 0.01


def from_bambi(model: Any, idata: Any, *, treated: Any = None) -> LinearFit:
    """Wrap a fitted Bambi model so that the estimators can use it.

    Parameters
    ----------
    model : bambi.Model
        Of the Gaussian, Student-t, gamma, beta, Bernoulli, Poisson or negative binomial family,
        with an identity, log, logit or probit link. Group-level effects are kept at their fitted
        values. Under a log link an ``offset()`` is read as log exposure, and means are then per
        unit of exposure.
    idata : xarray.DataTree
        What ``model.fit`` returned.
    treated : optional
        The value of a two-valued response that counts as 1, unless it is 0/1 or yes/no.

    Raises
    ------
    ConvergenceError
        If R-hat is over 1.05, an effective size under 100, or over 1% of the draws diverged.
    """
    family = choose(model.family.name, [*FAMILIES, "t", "gamma", "beta"], "family for from_bambi:")
    parent = model.family.likelihood.parent
    link = choose(model.family.link[parent].name, INVERSE_LINKS, "link for from_bambi:")
    part = model.parameters[parent]
    if part.hsgp_terms or (part.offset_terms and link != "log"):
        raise ValueError("from_bambi takes no hsgp() term, and an offset() only with a log link.")
    if family == "bernoulli":
        choose(link, ["logit", "probit"], "link for a Bernoulli model:")

    common = {
        name: term
        for name, term in (part.design.common.terms if part.design.common else {}).items()
        if name not in part.offset_terms
    }
    group = dict(part.design.group.terms) if part.design.group else {}
    design = Design(common, group, np.arange(sum(len(term.labels) for term in common.values())))
    posterior = idata["posterior"]
    chains = posterior.sizes["chain"]

    def draws_of(name: str) -> Any:
        values = posterior[name]
        factor = [dim for dim in values.dims if dim.endswith("__factor_dim")]
        ordered = values.transpose("chain", "draw", *factor, ...).to_numpy()
        return ordered.reshape(chains * posterior.sizes["draw"], -1)

    beta = np.hstack([draws_of(part.terms[name].alias or name) for name in (*common, *group)])
    others = [name for name, values in posterior.data_vars.items() if values.ndim == 2]
    auxiliary = {name: draws_of(name)[:, 0] for name in others if name not in common}
    checks = diagnose_chains(np.column_stack([beta, *auxiliary.values()]), chains)
    statistics = idata.children.get("sample_stats", {})
    checks["divergences"] = int(np.sum(statistics.get("diverging", 0)))
    if not (
        checks["rhat"] <= MAX_RHAT
        and checks["ess"] >= MIN_ESS
        and checks["divergences"] <= MAX_DIVERGENT_SHARE * len(beta)
    ):
        raise ConvergenceError(
            f"This Bambi fit has not converged (R-hat {checks['rhat']:.2f}, effective size "
            f"{checks['ess']:,.0f}, {checks['divergences']:,} divergences). Scale its predictors, "
            'pass init="adapt_diag" or take more draws; or use bci_helpers.fit.'
        )

    table = tables.as_frame(model.data.loc[_used_rows(model, part)])
    response = model.response_term.name
    y = np.asarray(model.response_term.data, float).ravel()
    if family == "bernoulli" and response in table:
        if treated is None:
            treated = model.response_term.term.components[0].reference
        ones = tables.read_arms(tables.column(table, response), treated).treated
        if not np.array_equal(ones, y):  # Bambi modelled the other label; the links are symmetric
            y, beta = ones.astype(float), -beta
    offsets = [np.ravel(term.data) for term in part.offset_terms.values()]
    used = set().union(*(term.var_names for term in (*common.values(), *group.values())))
    return LinearFit(
        formula=model.formula.main,
        family=family,
        link=link,
        engine="bambi",
        diagnostics=checks,
        chains=chains,
        design=design,
        table=table,
        data=table.reset_index(drop=True),
        response=response,
        predictors=tuple(
            name for name in parse(model.formula.main)[1].predictors if name in used & {*table}
        ),
        y=y,
        exposure=np.exp(sum(offsets, np.zeros(len(y)))),
        exposure_name="exposure" if offsets else None,
        treated=treated,
        fingerprint=zlib.crc32(y.tobytes()),
        entropy=zlib.crc32(y.tobytes()),
        theta=beta,
        to_raw=np.eye(beta.shape[1]),
        auxiliary=auxiliary,
    )


def _used_rows(model: Any, part: Any) -> Any:
    """Mark the rows that Bambi kept, which under ``dropna=True`` are the complete ones."""
    return model.data[part.design.data.columns].notna().all(axis=1).to_numpy()
