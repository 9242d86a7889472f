"""Whether the arms overlap, and how well weighting balances them."""
