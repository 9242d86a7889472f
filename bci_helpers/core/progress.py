"""Progress bars, shown only to someone who is waiting."""

import os
import sys
from collections.abc import Iterable
from typing import Any

PATIENCE = 3  # seconds before a bar appears


def wanted() -> bool:
    """Say whether a terminal or notebook is watching; ``TQDM_DISABLE=1`` says that none is."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return watched and not os.environ.get("TQDM_DISABLE")


def progress_bar(total: int, description: str, items: Iterable[Any] | None = None) -> Any:
    """Return a tqdm bar that appears once the work has taken a few seconds."""
    from tqdm import tqdm

    return tqdm(items, description, total, delay=PATIENCE, leave=False, disable=not wanted())
