"""Backward induction: from a model to values and a greedy policy."""
