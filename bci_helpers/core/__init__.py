"""The engine: a sample, the scores that a design makes of it, and their joint posterior."""
