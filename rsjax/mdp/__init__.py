"""The model, the return lattice, policies, return distributions and rollouts."""

from rsjax.mdp.build import from_arrays, from_linear, from_outcomes
from rsjax.mdp.distribution import Distribution
from rsjax.mdp.environment import Environment
from rsjax.mdp.inputs import Start, TerminalReward
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.model import MDP, Id, Labels, Sense, stack
from rsjax.mdp.policies.budget import BudgetPolicy
from rsjax.mdp.policies.endless import EndlessPolicy
from rsjax.mdp.policies.grid import GridPolicy
from rsjax.mdp.policies.linear import LinearPolicy
from rsjax.mdp.policies.table import Policy, TablePolicy, action_dtype, column_of, step_tables
from rsjax.mdp.policies.tabulate import tabulate
from rsjax.mdp.problem import Problem, ProblemLike, as_mdp, as_problem
from rsjax.mdp.rollout import Trajectory, rollout
from rsjax.mdp.task import Task

__all__ = [
    "MDP", "BudgetPolicy", "Distribution", "EndlessPolicy", "Environment", "GridPolicy", "Labels", "Lattice",
    "LinearPolicy", "Policy", "Problem", "TablePolicy", "Trajectory", "from_arrays", "from_linear", "from_outcomes",
    "rollout", "stack",
]  # fmt: skip
