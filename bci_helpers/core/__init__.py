"""The study, the estimand and the doubly robust score, which every estimator shares."""
