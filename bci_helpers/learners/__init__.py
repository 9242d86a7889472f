"""Cross-fitted machine learning for the default of `estimate`."""
