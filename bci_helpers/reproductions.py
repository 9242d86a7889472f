"""Re-run each published analysis, and set its numbers beside the published ones."""

from bci_helpers.book.reproductions import MODELS, fit_model, ledger, results, rows_used

__all__ = ["MODELS", "fit_model", "ledger", "results", "rows_used"]
