"""The sample: the rows' clusters, weights and subgroups, and the bootstrap that follows from them.

It is fixed once in a call, and knows nothing of any outcome. So whatever is computed from it, for
any outcome, subgroup or time, is drawn under the same weights and has joint draws.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bci_helpers.core.blocks import Array, stack_blocks, sum_blocks
from bci_helpers.errors import Refusal

# More clusters (or rows) than this are bundled at random, and a bundle shares one weight. That
# moves an SD by about 1.6%, as much as taking only 2,000 draws does.
MAX_UNITS = 2000


@dataclass(frozen=True, eq=False)
class Column:
    """A column that plays a role. Where the user named none, its values are neutral."""

    name: Any
    values: Array
    labels: tuple[Any, ...] = (None,)  # what the values stand for, if they are codes

    @property
    def given(self) -> bool:
        return self.name is not None

    def take(self, rows: Array) -> "Column":
        return replace(self, values=self.values[rows])


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """The Bayesian bootstrap (Rubin, 1981), whose weights are never all held at once.

    The rows of a *unit* share a weight. Independent exponentials, divided by their sum, are flat
    Dirichlet weights. Every use here is a ratio of weighted sums, so the division is left out.
    """

    unit: Array  # of each row
    units: int
    draws: int
    seed: int

    @classmethod
    def over(cls, cluster: Array, draws: int, seed: Any) -> "Bootstrap":
        """Give each cluster a weight of its own."""
        rng, count = np.random.default_rng(seed), int(cluster.max()) + 1
        unit = cluster if count <= MAX_UNITS else (rng.permutation(count) % MAX_UNITS)[cluster]
        return cls(unit, min(count, MAX_UNITS), draws, int(rng.integers(2**63)))

    def stream(self, purpose: str) -> np.random.Generator:
        """Return the random numbers for one stage of the analysis, the same on every call."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    def weights(self, draws: slice) -> Array:
        """Return the weights of some draws, as draws × units."""
        return self._exponentials(draws, self.units)

    def sum_units(self, totals: Array) -> Array:
        """Weight the units' totals (units × anything) and add them up, once for each draw."""
        columns = totals.reshape(self.units, -1)
        sums = stack_blocks(lambda part: self.weights(part) @ columns, self.draws, self.units)
        return sums.reshape(self.draws, *totals.shape[1:])

    def sum_rows(self, terms: Callable[[Array, Array], Array], draws: int) -> Array:
        """Add up ``terms(rows, weights)`` over blocks of rows, for terms that differ by draw."""
        order = np.argsort(self.unit, kind="stable")

        def block(part: slice) -> Array:
            rows = order[part]
            first, last = self.unit[rows[[0, -1]]].tolist()
            return terms(
                rows, self._exponentials(slice(first, last + 1), draws)[self.unit[rows] - first]
            )

        return sum_blocks(block, len(order), draws)

    def _exponentials(self, part: slice, width: int) -> Array:
        """Return some rows of an endless matrix of unit exponentials.

        Each part jumps to its own place in one random stream, so neither the size of the blocks
        nor the order of the threads changes a weight.
        """
        steps = (width + 1) // 2  # a step of the stream makes two single-precision numbers
        stream = np.random.PCG64(self.seed).advance(part.start * steps)
        bits = stream.random_raw((part.stop - part.start, steps)).view(np.uint32)
        uniform = bits.astype(np.float32)
        uniform += 0.5
        uniform *= 2.0**-32
        return np.negative(np.log(uniform, out=uniform)[:, :width], dtype=float)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """How the rows were sampled, and which of them are reported together."""

    weight: Column  # sampling weights
    cluster: Column  # without clusters, each row is its own
    group: Column  # without subgroups, all rows are in one
    bootstrap: Bootstrap
    left_out: Mapping[tuple[Any, Any], str] = field(default_factory=dict)  # subgroups, and why

    def __len__(self) -> int:
        return len(self.weight.values)

    @property
    def groups(self) -> int:
        return len(self.group.labels)

    def by_group(self, values: Array) -> Array:
        """Add up one value for each row, within subgroups."""
        return np.bincount(self.group.values, values, self.groups)

    def by_unit(self, values: Array) -> Array:
        """Add up one value for each row, into the bootstrap's units × subgroups."""
        cell = self.bootstrap.unit * self.groups + self.group.values
        return np.bincount(cell, values, self.bootstrap.units * self.groups).reshape(
            -1, self.groups
        )

    def count_clusters(self, rows: Array) -> Array:
        """Count each subgroup's clusters among the marked rows."""
        if not self.cluster.given:
            return self.by_group(rows).astype(int)
        pairs = np.unique((self.cluster.values * self.groups + self.group.values)[rows])
        return np.bincount(pairs % self.groups, minlength=self.groups)

    def take(self, rows: Array) -> Self:
        """Return these rows, given by their positions. They keep their bootstrap weights."""
        columns = {name: each for name, each in vars(self).items() if isinstance(each, Column)}
        taken: dict[str, Any] = {name: each.take(rows) for name, each in columns.items()}
        _, renumbered = np.unique(self.cluster.values[rows], return_inverse=True)
        taken["cluster"] = Column(self.cluster.name, renumbered)
        taken["bootstrap"] = replace(self.bootstrap, unit=self.bootstrap.unit[rows])
        return replace(self, **taken)

    def subgroup(self, group: Any) -> str | None:
        """Name a subgroup, if there are any."""
        return f"{self.group.name} = {self.group.labels[group]}" if self.group.given else None

    def where(self, group: Any) -> str:
        """Name a subgroup at the end of a phrase, or return nothing if there are none."""
        return f" where {self.subgroup(group)}" if self.group.given else ""

    def refuse(self, failing: Array, explain: Callable[[int], Refusal]) -> None:
        """Raise the first failing subgroup's refusal, which lists all of the failing ones."""
        refusals = {
            (self.group.name, self.group.labels[group]): explain(group)
            for group in np.flatnonzero(failing).tolist()
        }
        for refusal in refusals.values():
            refusal.subgroups = {key: str(each) for key, each in refusals.items()}
            raise refusal

    def without(self, refused: Mapping[tuple[Any, Any], str]) -> Self:
        """Leave out the rows of the subgroups that were refused."""
        name, codes, labels = self.group.name, self.group.values, self.group.labels
        kept = [code for code, label in enumerate(labels) if (name, label) not in refused]
        group = Column(name, np.searchsorted(kept, codes), tuple(labels[code] for code in kept))
        renamed = replace(self, group=group, left_out={**self.left_out, **refused})
        return renamed.take(np.flatnonzero(np.isin(codes, kept)))


def deal_folds(cluster: Array, stratum: Array, count: int) -> Array:
    """Deal each stratum's clusters into folds in turn, in a random order that no seed changes."""
    usual_stratum = np.round(np.bincount(cluster, stratum) / np.bincount(cluster))
    queue = np.random.default_rng(0).permutation(len(usual_stratum))
    queue = queue[np.argsort(usual_stratum[queue], kind="stable")]
    return (np.argsort(queue) % count)[cluster]


def entropy(seed: Any, stage: str, *fits: Any) -> list[int]:
    """Seed a stage from ``seed``, or else from its fits, apart from the fits' own streams."""
    sources = [fit.entropy for fit in fits]
    if seed is not None:
        sources = [np.random.default_rng(seed).integers(2**63), *(fit.fingerprint for fit in fits)]
    return [*sources, zlib.crc32(stage.encode())]
