"""Exact evaluation, the distributional Bellman operator, and the planners."""

from rsjax.bellman.distributional import backup, reward_to_go
from rsjax.bellman.evaluation import evaluate
from rsjax.bellman.planners import PLANNERS
from rsjax.bellman.planners.base import Plan, Planner
from rsjax.bellman.planners.utility import maximise_utility
from rsjax.bellman.planning import optimal_cvar, plan, plan_stack
from rsjax.bellman.scoring import Score, score
from rsjax.bellman.solution import Solution, solve
from rsjax.bellman.tradeoff import Frontier, frontier

__all__ = [
    "PLANNERS", "Frontier", "Plan", "Planner", "Score", "Solution", "backup", "evaluate", "frontier",
    "maximise_utility", "optimal_cvar", "plan", "plan_stack", "reward_to_go", "score", "solve",
]  # fmt: skip
