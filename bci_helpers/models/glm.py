"""One statement of a generalised linear model and its priors, which both samplers read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bci_helpers.core import tables
from bci_helpers.core.blocks import Array
from bci_helpers.core.limits import MAX_LEVELS, check_size
from bci_helpers.errors import TableError, choose, listing
from bci_helpers.models.families.base import Family, Rows
from bci_helpers.models.newton import maximise
from bci_helpers.models.priors import (
    LINK_SLOPE,
    WIDE,
    NormalPrior,
    Prior,
    PriorBuilder,
    typical_spread,
)
from bci_helpers.models.problem import Problem
from bci_helpers.models.redundancy import independent_columns, invert

FEW_EVENTS = 5  # in a category; with fewer, the prior decides much of its risk


@dataclass(frozen=True, eq=False)
class Part:
    """Rows that share a dispersion, with its name (empty if there is none) and prior or value."""

    rows: Rows
    name: str
    prior: Any

    @property
    def is_free(self) -> bool:
        return hasattr(self.prior, "args")


@dataclass(frozen=True, eq=False)
class GLM:
    """A likelihood and its priors."""

    problem: Problem
    family: Family
    parts: list[Part]
    to_raw: Array  # R⁻¹
    start: Array  # θ in the model with no predictors
    unit: float
    prior: NormalPrior
    other_priors: list[tuple[Array, Any]]  # positions in β, and a prior that is not normal
    groups: list[tuple[Any, Any]]  # a group-level term and its prior
    held: tuple[str, ...] = ()  # the dispersions that are held at the residuals' variance

    def first_dispersions(self) -> Array:
        """Guess each dispersion, well enough to start from."""
        return np.array([self.unit if p.is_free else p.prior or 1.0 for p in self.parts], float)

    def log_posterior(self, theta: Array, dispersions: Any) -> Array:
        """Add the log likelihood to the normal priors' log density, for each row of ``theta``."""
        misfit = theta @ self.prior.root.T - self.prior.centre
        total, columns = -np.vecdot(misfit, misfit) / 2, np.ascontiguousarray(theta.T)
        with np.errstate(all="ignore"):
            for part, dispersion in zip(self.parts, dispersions, strict=True):
                total += self.family.log_likelihood(part.rows, columns, dispersion)
        return np.where(np.isnan(total), -np.inf, total)  # overflow, where no mass lies

    def mode(self, dispersions: Array, start: Array | None = None) -> tuple[Array, Array]:
        """Return θ's mode and curvature, given the dispersions, under the normal priors alone."""
        root, precision = self.prior.root, self.prior.root.T @ self.prior.root

        def derivatives(theta: Array) -> tuple[Array, Array]:
            gradient, information = (self.prior.centre - root @ theta) @ root, precision
            for part, dispersion in zip(self.parts, dispersions, strict=True):
                first, second = self.family.derivatives(part.rows, theta, dispersion)
                gradient, information = gradient + first, information + second
            return gradient, information

        def height(theta: Array) -> float:
            return self.log_posterior(theta[None], dispersions)[0]

        return maximise(height, derivatives, self.start if start is None else start)


def read_rows(problem: Problem) -> tuple[Rows, Array]:
    """Return the rows to be fitted and the R of X = ZR, where Z's weighted mean square is I."""
    fitted = problem.observed & (problem.weights > 0)
    part = slice(None) if fitted.all() else fitted  # a slice copies nothing
    matrix, design = problem.design.fixed(problem.data)[part], problem.design
    _, triangle = independent_columns(matrix, "Intercept" in design.terms)
    if unseen := [x for code, x in enumerate(problem.levels) if code not in problem.y[fitted]]:
        raise TableError(f"No fitted row has {problem.response!r} equal to {listing(unseen)}.")
    matrix, weights = matrix @ invert(triangle), problem.weights[part]
    if (weights != 1).any():
        weights = weights / weights.max()
        weights *= weights.sum() / (weights @ weights)  # they now add up to their effective size
        factor = np.linalg.cholesky((matrix.T * weights) @ matrix / weights.sum()).T
        matrix, triangle = matrix @ invert(factor), factor @ triangle
    index = np.flatnonzero(fitted).astype(np.int32)
    return Rows(matrix, problem.y[part], problem.exposure[part], weights, index), triangle


def specify(
    problem: Problem,
    family: Family,
    rows: Rows,
    triangle: Array,
    priors: dict[str, Any],
    dispersion_by: str | None,
) -> GLM:
    """Combine the user's priors on raw coefficients with defaults for the rest."""
    design, to_raw, unit = problem.design, invert(triangle), family.unit(rows)
    own_names = filter(None, [family.dispersion, family.extra])
    names = [*design.terms, *design.groups, *own_names, "common", "group_specific"]
    for name in priors:
        choose(name, names, "name in priors:")

    # A linear mean's slopes are scaled by the response's SD, which far-out rows inflate as well.
    linear = family.link == "identity"
    slope_sd = WIDE * unit if linear else LINK_SLOPE
    spread = np.eye(len(to_raw)) if linear else typical_spread(problem, rows.index, to_raw)
    constant = rows.weights @ rows.matrix / rows.weights.sum()
    builder = PriorBuilder(
        design, priors, triangle, to_raw, spread, constant, WIDE * unit, slope_sd
    )
    family.check_model(design, builder)

    added = rows[:0]
    examples: list[Array] = []
    if builder.is_default[builder.has_intercept :].all():
        added, examples = _half_events(problem, family, rows)
        if builder.has_intercept:
            builder.intercept_shift = -(WIDE**2) * _surplus(rows, added, family)
    prior = family.normal_prior(rows, builder)
    check_size(len(rows.y), prior.root.shape[1])

    def group_prior(term: Any) -> Any:
        scale = slope_sd / (np.std(term.values(problem.data)) or 1.0)
        default = Prior("Normal", {"mu": 0, "sigma": Prior("HalfNormal", {"sigma": scale})})
        return priors.get(term.name, priors.get("group_specific", default))

    dispersion = priors.get(family.dispersion or "", family.dispersion_prior(rows))
    model = GLM(
        problem,
        family,
        _split(problem, family, rows, added, examples, dispersion_by, dispersion),
        to_raw,
        family.start(rows, constant, prior.root.shape[1]),
        unit,
        prior,
        builder.other,
        [(term, group_prior(term)) for term in design.groups.values()],
    )
    if family.guards_tails and family.dispersion not in priors and not design.groups:
        return _guard_tails(model)
    return model


def _half_events(problem: Problem, family: Family, rows: Rows) -> tuple[Rows, list[Array]]:
    """Add half an event at the average row of each category that has few, as Jeffreys' prior does.

    A wide normal prior on the log odds puts most of its mass on risks that are all but zero, so a
    category with no events would seem certainly safe. Also returns each added row's category.
    """
    responses, discrete, sparse = family.half_events(rows), problem.design.discrete, {}
    for name in problem.design.fixed_variables if responses else ():
        values = problem.data[name].array
        is_number = name not in discrete and values.dtype != "category"
        if is_number and (len(set(np.asarray(values[:20]))) > 2 or len(values.unique()) > 2):
            continue
        codes, labels = pd.factorize(values[rows.index])
        fewest = np.min([np.bincount(codes, counts) for counts in responses.values()], axis=0)
        for code in np.flatnonzero(fewest < FEW_EVENTS) if len(labels) > 1 else ():
            members = np.flatnonzero(codes == code)
            sparse[members.tobytes()] = members  # once, if two columns mark the same rows
    cells = [members for members in sparse.values() for _ in responses]
    centres = [np.average(rows.matrix[each], 0, rows.weights[each]) for each in cells]
    added = Rows(
        np.reshape(centres, (len(cells), rows.matrix.shape[1])),
        np.tile(list(responses), len(sparse)),
        np.array([rows.exposure[each].sum() / 100 for each in cells]),  # next to none
        np.full(len(cells), 0.5),
        np.full(len(cells), -1),
    )
    return added, [rows.index[each] for each in cells]


def _surplus(rows: Rows, added: Rows, family: Family) -> float:
    """Count the added events beyond two categories' worth, which the intercept's prior takes back.

    Otherwise many sparse categories would together inflate the overall risk.
    """
    categories = len(added.y) / max(len(family.half_events(rows)), 1)
    if categories <= 2:
        return 0.0
    events = added.weights @ ((added.y > 0) - rows.average(rows.y > 0))
    return events * (categories - 2) / categories


def _split(
    problem: Problem,
    family: Family,
    rows: Rows,
    added: Rows,
    categories: list[Array],
    by: str | None,
    prior: Any,
) -> list[Part]:
    """Divide the rows among the dispersions. An added row goes with most of its category."""
    if by is None:
        return [Part(rows.joined(added), family.dispersion or "", prior)]
    if family.dispersion is None:
        raise ValueError(
            "dispersion_by= needs a family with a sigma or an alpha: gaussian, negativebinomial, "
            "gamma or hurdle_gamma."
        )
    codes, labels = tables.read_levels(tables.column(problem.table, by))
    if len(labels) > min(MAX_LEVELS, len(rows.y) / 2):
        raise TableError(
            f"Column {by!r} has {len(labels):,} values, too many to give each its own "
            f"{family.dispersion}. Use a column of a few groups for dispersion_by=."
        )
    own, theirs = codes[rows.index], np.array([np.bincount(codes[x]).argmax() for x in categories])
    for code in np.unique(own) if family.conjugate and hasattr(prior, "args") else ():
        if np.ptp(rows.y[own == code]) == 0:
            raise TableError(
                f"{problem.response!r} has only one value where {by!r} is {labels[code]!r}, so "
                "those rows cannot have their own sigma. Leave out dispersion_by=."
            )
    return [
        Part(
            rows[own == code].joined(added[theirs == code]), f"{family.dispersion}[{label}]", prior
        )
        for code, label in enumerate(labels)
        if code in own
    ]


def _guard_tails(model: GLM) -> GLM:
    """Hold a dispersion at the residuals' variance wherever the likelihood would understate it."""
    theta = model.mode(model.first_dispersions())[0]
    amounts = sum(part.rows.weights @ (part.rows.y > 0) for part in model.parts)
    spare, parts, held = 1 - len(model.to_raw) / amounts, [], []
    for part in model.parts:
        value = model.family.held_dispersion(part.rows, theta, spare)
        parts.append(part if value is None else replace(part, prior=value))
        held += [] if value is None else [part.name]
    return replace(model, parts=parts, start=theta, held=tuple(held))
