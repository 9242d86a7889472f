"""The No-U-Turn sampler, through PyMC, for any model that `fit` can state."""

import warnings
from math import ceil
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

from bci_helpers.core.blocks import serial_blas
from bci_helpers.core.progress import wanted
from bci_helpers.errors import ConvergenceError
from bci_helpers.models.glm import GLM
from bci_helpers.models.sampling import Sample, diagnose_chains

CHAINS = 4
MAX_RHAT = 1.01
MIN_ESS = 400
MAX_DIVERGENT_SHARE = 0.001
ATTEMPTS = ((0.8, 1), (0.95, 2), (0.99, 6))  # target acceptance rate, and thinning


def sample(model: GLM, draws: int, rng: np.random.Generator) -> Sample:
    """Sample with more care on each attempt until the diagnostics pass, or raise."""
    pymc_model, sizes, names = _build(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*DataTree.ds.*")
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
            theta, *effects, rest = np.split(kept, np.cumsum(sizes), axis=1)
            auxiliary = dict(zip(names, rest.T, strict=True))
            checks["divergences"] = divergences
            return Sample(theta, auxiliary, checks, CHAINS, tuple(effects))
    raise ConvergenceError(
        f"NUTS did not converge in {len(ATTEMPTS)} attempts (R-hat {checks['rhat']:.2f}, effective "
        f"size {checks['ess']:,.0f}, {divergences:,} divergences). Simplify the model or tighten "
        "its priors."
    )


def _build(model: GLM) -> tuple[pm.Model, list[int], list[str]]:
    """Write the model in PyMC; ``kept`` holds θ, the group effects, then the named scales."""
    width, data = len(model.to_raw), model.problem.data
    scales, effects, sizes = {}, [], [model.prior.root.shape[1]]
    with pm.Model() as pymc_model:
        theta = _coefficients(model)
        misfit = pt.dot(model.prior.root, theta) - model.prior.centre
        pm.Potential("normal_priors", -pt.sum(misfit**2) / 2)

        from_groups = pt.zeros(len(data))
        for number, (term, prior) in enumerate(model.groups):
            values = np.asarray(term.values(data), float).reshape(len(data), -1)
            shape = (term.n_levels, values.shape[1])
            effect, spread = _group_effect(f"group_{number}", prior, shape)
            from_groups += pt.sum(effect[term.codes(data)] * values, axis=1)
            effects.append(effect.ravel())
            sizes.append(shape[0] * shape[1])
            for position in range(shape[1] if spread is not None else 0):
                scales[f"{term.name}_sigma" + f"[{position}]" * (shape[1] > 1)] = spread[position]

        for number, part in enumerate(model.parts):
            rows, dispersion = part.rows, None
            eta = pt.dot(rows.matrix, theta[:width])
            if model.groups:
                eta += from_groups[rows.index] * (rows.index >= 0)
            if part.name:
                dispersion = scales[part.name] = _variable(f"dispersion_{number}", part.prior)
            logp = model.family.pymc_logp(rows, eta, theta[width:], dispersion)
            pm.Potential(f"likelihood_{number}", pt.dot(rows.weights, logp))
        rest = [pt.atleast_1d(scale) for scale in scales.values()]
        pm.Deterministic("kept", pt.concatenate([theta, *effects, *rest]))
    return pymc_model, sizes, list(scales)


def _coefficients(model: GLM) -> Any:
    """Return θ, parameterised so that its posterior is near a unit normal wherever it can be.

    A coefficient whose prior is not normal may be bounded, so it is a PyMC variable in its own
    right. The rest of θ is whitened by the curvature at the mode, given those coefficients.
    """
    mode, hessian = model.mode(model.first_dispersions())
    whitener = np.linalg.cholesky(np.linalg.inv(hessian + 1e-8 * np.diag(np.diag(hessian))))
    if not model.other_priors:
        return mode + pt.dot(whitener, pm.Flat("whitened", shape=len(mode)))
    to_raw = model.to_raw[np.concatenate([positions for positions, _ in model.other_priors])]
    to_raw = np.pad(to_raw, [(0, 0), (0, len(mode) - len(model.to_raw))])
    raw = [
        _variable(f"raw_{number}", prior, len(positions))
        for number, (positions, prior) in enumerate(model.other_priors)
    ]
    axes, triangle = np.linalg.qr((to_raw @ whitener).T, mode="complete")
    pinned, free = np.split(whitener @ axes, [len(to_raw)], axis=1)
    response = pinned @ np.linalg.inv(triangle[: len(to_raw)].T)
    theta = mode + pt.dot(response, pt.concatenate(raw) - to_raw @ mode)
    return theta + pt.dot(free, pm.Flat("whitened", shape=free.shape[1])) if free.size else theta


def _group_effect(name: str, prior: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
    """Return a term's effects, non-centred if normal, and their SD if that is a parameter."""
    if prior.name != "Normal" or not hasattr(prior.args.get("sigma"), "args"):
        return _variable(name, prior, shape), None
    spread = _variable(f"{name}_sigma", prior.args["sigma"], shape[1])
    centre = _variable(f"{name}_mu", prior.args.get("mu", 0), shape[1])
    return centre + spread * pm.Normal(name, shape=shape), spread


def _variable(name: str, prior: Any, shape: Any = ()) -> Any:
    """Turn a number, or a prior whose arguments may be priors, into a PyMC variable."""
    if not hasattr(prior, "args"):
        return pt.as_tensor(np.asarray(prior, float))
    args = {key: _variable(f"{name}_{key}", value) for key, value in prior.args.items()}
    return (prior.dist or getattr(pm, prior.name))(name, **args, shape=shape)
