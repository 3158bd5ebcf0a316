"""Exact evaluation, the distributional Bellman operator, and the planners."""

from rsjax.bellman.distributional import backup, reward_to_go
from rsjax.bellman.evaluation import evaluate
from rsjax.bellman.planning import Plan, optimal_cvar, plan, plan_stack
from rsjax.bellman.solution import Score, Solution, score, solve
from rsjax.bellman.tradeoff import Frontier, frontier

__all__ = [
    "Frontier",
    "Plan",
    "Score",
    "Solution",
    "backup",
    "evaluate",
    "frontier",
    "optimal_cvar",
    "plan",
    "plan_stack",
    "reward_to_go",
    "score",
    "solve",
]
