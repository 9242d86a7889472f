"""Check the numbers and statements in a text against the computation behind them.

The claims describe the original data, so they are not checked on the synthetic stand-ins.
"""

from bci_helpers.book.claims import ClaimError, about, holds

__all__ = ["ClaimError", "about", "holds"]
