"""One seed drives every stage, and each stage gets a random stream of its own."""

import zlib
from typing import Any

import numpy as np


def entropy(seed: Any, method: str, *fits: Any) -> list[int]:
    """Seed an estimator from ``seed``, or else from its fits, apart from the fits' own streams."""
    if seed is None:
        sources = [fit.entropy for fit in fits]
    else:
        own = int(np.random.default_rng(seed).integers(2**63))
        sources = [own, *(fit.fingerprint for fit in fits)]
    return [*sources, zlib.crc32(method.encode())]
