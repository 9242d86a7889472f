"""The Bayesian bootstrap's weights, without ever holding them all.

Independent unit exponentials, once divided by their sum, are flat Dirichlet weights. Every use
here is a ratio of weighted sums, so the division is left out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bci_helpers.core.blocks import Array, stack_blocks, sum_blocks

# More clusters (or rows) than this are bundled at random, and a bundle shares one weight. That
# moves an SD by about 1.6%, as much as taking only 2,000 draws does.
MAX_UNITS = 2000


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """One set of weights for each draw. The rows of a *unit* share a weight."""

    unit: Array  # of each row
    count: int
    seed: np.random.SeedSequence

    @classmethod
    def over(cls, cluster: Array, rng: np.random.Generator) -> "Bootstrap":
        """Give each cluster a weight of its own."""
        count, seed = int(cluster.max()) + 1, np.random.SeedSequence(int(rng.integers(2**63)))
        if count <= MAX_UNITS:
            return cls(cluster, count, seed)
        return cls((rng.permutation(count) % MAX_UNITS)[cluster], MAX_UNITS, seed)

    def by_draw(self, draws: slice) -> Array:
        """Return the weights of some draws, as draws × units."""
        return self._exponentials(draws, self.count)

    def sum_units(self, totals: Array, draws: int) -> Array:
        """Weight the units' totals (units × anything) and add them up, once for each draw."""
        columns = np.ascontiguousarray(totals.reshape(self.count, -1))
        sums = stack_blocks(lambda part: self.by_draw(part) @ columns, draws, self.count)
        return sums.reshape(draws, *totals.shape[1:])

    def sum_rows(self, terms: Callable[[Array, Array], Array], draws: int, width: int) -> Array:
        """Add up ``terms(rows, weights)`` over blocks of rows, for terms that differ by draw.

        The weights are rows × draws, and ``width`` is about how many cells a row needs.
        """
        order = np.argsort(self.unit, kind="stable")

        def block(part: slice) -> Array:
            rows = order[part]
            first, last = self.unit[rows[[0, -1]]].tolist()
            weights = self._exponentials(slice(first, last + 1), draws)
            shared = len(weights) < len(rows)
            return terms(rows, weights[self.unit[rows] - first] if shared else weights)

        return sum_blocks(block, len(order), width)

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
