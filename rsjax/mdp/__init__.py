"""The model, the return lattice, policies, return distributions and rollouts."""

from rsjax.mdp.build import from_arrays, from_linear, from_outcomes
from rsjax.mdp.distribution import Distribution
from rsjax.mdp.environment import Environment
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.model import MDP, Labels, stack
from rsjax.mdp.policies.table import Policy, TablePolicy
from rsjax.mdp.problem import Problem
from rsjax.mdp.rollout import Trajectory, rollout

__all__ = [
    "MDP", "Distribution", "Environment", "Labels", "Lattice", "Policy", "Problem", "TablePolicy", "Trajectory",
    "from_arrays", "from_linear", "from_outcomes", "rollout", "stack",
]  # fmt: skip
