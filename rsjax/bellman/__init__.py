"""Exact evaluation, the distributional Bellman operator, and the planners."""

from rsjax.bellman.distributional import backup, reward_to_go
from rsjax.bellman.evaluation import evaluate
from rsjax.bellman.planning import Plan, plan
from rsjax.bellman.solution import Solution, solve

__all__ = ["Plan", "Solution", "backup", "evaluate", "plan", "reward_to_go", "solve"]
