"""Other people's published numbers, and the rule by which ours count as reproducing them."""

from bci_helpers.book.published import orihara_table, reproduction, table

__all__ = ["orihara_table", "reproduction", "table"]
