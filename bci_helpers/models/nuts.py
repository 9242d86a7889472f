"""The No-U-Turn sampler, through PyMC, for any model that `fit` can state."""

from math import ceil
from typing import Any

import numpy as np

from bci_helpers.core.blocks import import_quietly, serial_blas
from bci_helpers.core.progress import wanted
from bci_helpers.errors import ConvergenceError
from bci_helpers.models.glm import GLM
from bci_helpers.models.priors import TermPrior
from bci_helpers.models.sampling import SamplerOutput, diagnose_chains, is_prior, pymc_variable

pm, pt, nutpie = map(import_quietly, ["pymc", "pytensor.tensor", "nutpie"])

CHAINS = 4
MAX_RHAT, MIN_ESS = 1.01, 400  # Vehtari et al. (2021)
MAX_DIVERGENT_SHARE = 0.001  # a heuristic, as are the attempts
ATTEMPTS = ((0.8, 1), (0.95, 2), (0.99, 6))  # target acceptance rate, and thinning


def sample(model: GLM, draws: int, rng: np.random.Generator) -> SamplerOutput:
    """Sample with more care on each attempt until the diagnostics pass, or raise."""
    with pm.Model(model=None) as pymc_model:
        parameters, scales = _write_model(model)
        pm.Deterministic("kept", pt.concatenate([*parameters, *map(pt.flatten, scales.values())]))
    compiled = nutpie.compile_pymc_model(pymc_model, var_names=["kept"])
    per_chain = ceil(draws / CHAINS)
    for target_accept, thin in ATTEMPTS:
        length = max(per_chain, 1000) * thin
        with serial_blas():  # the chains fill the cores, and BLAS's threads would fight them
            trace = nutpie.sample(
                compiled,
                draws=length,
                tune=500 * thin,
                chains=CHAINS,
                target_accept=target_accept,
                seed=int(rng.integers(2**31)),
                save_warmup=False,
                progress_bar=wanted(),
            )
        kept = trace["posterior"]["kept"].to_numpy()
        divergences = int(trace["sample_stats"]["diverging"].sum())
        checks = diagnose_chains(np.concatenate(kept), CHAINS)
        if (
            checks["rhat"] <= MAX_RHAT
            and checks["ess"] >= MIN_ESS
            and divergences <= MAX_DIVERGENT_SHARE * CHAINS * length
        ):
            kept = np.concatenate(kept[:, :: length // per_chain][:, :per_chain])
            checks["ess"] = diagnose_chains(kept, CHAINS)["ess"]
            checks["divergences"] = divergences
            theta, rest = np.hsplit(kept, [kept.shape[1] - len(scales)])
            return SamplerOutput(theta, dict(zip(scales, rest.T, strict=True)), checks, CHAINS)
    raise ConvergenceError(
        f"NUTS did not converge in {len(ATTEMPTS)} attempts (R-hat {checks['rhat']:.2f}, effective "
        f"size {checks['ess']:,.0f}, {divergences:,} divergences). Simplify the model or tighten "
        "its priors."
    )


def _write_model(model: GLM) -> tuple[list[Any], dict[str, Any]]:
    """Write the model in PyMC, and return the mean's parameters and the named scales."""
    width, data = len(model.to_raw), model.problem.data
    theta, scales, effects = _coefficients(model), {}, []
    misfit = model.prior.root @ theta - model.prior.centre
    pm.Potential("normal_priors", -pt.sum(misfit**2) / 2)

    from_groups = pt.zeros(len(data))
    for number, (term, prior) in enumerate(model.groups):
        values = np.asarray(term.values(data), float).reshape(len(data), -1)
        columns = values.shape[1]
        effect, spread = _group_effect(f"group_{number}", prior, term.n_levels, columns)
        from_groups += pt.sum(effect[term.codes(data)] * values, axis=1)
        effects.append(effect.ravel())
        for position, sd in enumerate(spread):
            scales[f"{term.name}_sigma" + f"[{position}]" * (columns > 1)] = sd

    for number, part in enumerate(model.parts):
        rows, dispersion = part.rows, None
        eta = rows.matrix @ theta[:width]
        if model.groups:
            eta += from_groups[rows.index] * (rows.index >= 0)
        if part.name:
            dispersion = pymc_variable(f"dispersion_{number}", part.prior)
            scales[part.name] = pt.as_tensor(dispersion, dtype="float64")
        logp = model.family.pymc_logp(rows, eta, theta[width:], dispersion)
        pm.Potential(f"likelihood_{number}", rows.weights @ logp)
    return [theta[:width], *effects, theta[width:]], scales


def _coefficients(model: GLM) -> Any:
    """Return θ, parameterised so that its posterior is near a unit normal wherever it can be.

    A coefficient whose prior is not normal may be bounded, so it is a PyMC variable in its own
    right. The rest of θ is whitened by the curvature at the mode, given those coefficients.
    """
    mode, whitener = model.mode(model.first_dispersions(), model.start)
    if not model.other_priors:
        return mode + whitener @ pm.Flat("whitened", shape=len(mode))
    to_raw = np.vstack([term.to_raw for term in model.other_priors])
    to_raw = np.pad(to_raw, [(0, 0), (0, len(mode) - len(model.to_raw))])
    raw = [_raw(f"raw_{number}", term) for number, term in enumerate(model.other_priors)]
    axes, triangle = np.linalg.qr((to_raw @ whitener).T, mode="complete")
    pinned, free = np.hsplit(whitener @ axes, [len(to_raw)])
    response = pinned @ np.linalg.inv(triangle[: len(to_raw)].T)
    theta = mode + response @ (pt.concatenate(raw) - to_raw @ mode)
    return theta + free @ pm.Flat("whitened", shape=free.shape[1]) if free.size else theta


def _raw(name: str, term: TermPrior) -> Any:
    """Return a term's coefficients. Only PyMC knows which arguments have a value for each."""
    if not term.prior.args:  # an improper prior must not reach a column that was left out
        return pymc_variable(name, term.prior, len(term.to_raw))
    return pymc_variable(name, term.prior, term.width)[term.kept]


def _group_effect(name: str, prior: Any, levels: int, columns: int) -> tuple[Any, Any]:
    """Return a term's effects, non-centred if normal, and their SDs if those are parameters."""
    if prior.name != "Normal" or not is_prior(prior.args.get("sigma")):
        return pymc_variable(name, prior, (levels, columns)), []
    spread = pymc_variable(f"{name}_sigma", prior.args["sigma"], columns)
    centre = pymc_variable(f"{name}_mu", prior.args.get("mu", 0), columns)
    return centre + spread * pm.Normal(name, shape=(levels, columns)), spread
