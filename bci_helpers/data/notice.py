"""Say so when a stand-in is loaded, and remember that one was."""

import logging
import os
import sys
from typing import Any

NOTICE = "is a simulated stand-in (BCI_SYNTHETIC=1), so results from it will not match the text."
_announced: set[tuple[str, int]] = set()


def using_stand_ins() -> bool:
    """Whether ``BCI_SYNTHETIC=1`` has replaced the four downloaded data sets with simulations."""
    return os.environ.get("BCI_SYNTHETIC", "").strip() == "1"


def loaded_a_stand_in() -> bool:
    """Whether stand-ins are in use, and this process has loaded one."""
    return using_stand_ins() and bool(_announced)


def announce(name: str) -> None:
    """Log each stand-in once in a script, and once a cell in a notebook."""
    occasion = (name, getattr(notebook_shell(), "execution_count", 0))
    if occasion not in _announced:
        _announced.add(occasion)
        logging.getLogger("bci_helpers").warning("%r %s", name, NOTICE)


def notebook_shell() -> Any:
    """The IPython shell of the notebook that is running, or None in a script."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None
