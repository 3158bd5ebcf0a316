"""Exact evaluation, the distributional Bellman operator, and the planners."""

from rsjax.bellman.evaluation import evaluate
from rsjax.bellman.planning import Plan, plan
from rsjax.bellman.solution import Solution, solve

__all__ = ["Plan", "Solution", "evaluate", "plan", "solve"]
