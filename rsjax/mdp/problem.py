"""A problem: an MDP or an environment, with what learners may know about it."""

from typing import Any

import numpy as np

from rsjax.core.checks import check_count, finite_array, is_traced
from rsjax.core.errors import InputError
from rsjax.core.node import Leaf, Node
from rsjax.mdp.environment import Environment
from rsjax.mdp.model import MDP


class Problem(Node):
    """An MDP or an `Environment`, with optional features and hypothesis classes.

    A bare MDP or environment is accepted wherever a problem is.

    Attributes:
        mdp: The truth, which learners never see.
        features: φ, [S, A, d]. None means one-hot features.
        models: A `rsjax.hypotheses.ModelClass`.
        values: A `rsjax.hypotheses.ValueClass`.
        policies: A `rsjax.hypotheses.PolicyClass`.
    """

    mdp: Any
    features: Leaf = None
    models: Any = None
    values: Any = None
    policies: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.mdp, Environment):
            for name in ("horizon", "num_actions"):
                check_count(f"{type(self.mdp).__name__}.{name}", getattr(self.mdp, name, None))
        elif not isinstance(self.mdp, MDP):
            raise InputError(
                f"the problem is a {type(self.mdp).__name__}; give an MDP, an Environment or a Problem. "
                "rsjax.load reads files and builds the built-in problems by name."
            )
        for name in ("models", "values", "policies"):
            part = getattr(self, name)
            if part is not None and not hasattr(part, "reconcile"):
                raise InputError(f"{name} is a {type(part).__name__}; build the class with rsjax.hypotheses.")
        if self.classes:  # The truth and its classes must share one lattice.
            vars(self).update(self.classes[0].reconcile(self))
        if self.features is None:
            return
        if not isinstance(self.mdp, MDP):
            raise InputError("features need a tabular MDP; an Environment puts its features in its observation.")
        if not is_traced(self.features):
            object.__setattr__(self, "features", finite_array("features", self.features))
        shape, sizes = np.shape(self.features), (self.mdp.num_states, self.mdp.num_actions)
        if len(shape) < 3 or shape[-3:-1] != sizes or shape[:-3] != self.mdp.start.shape[:-1] or not shape[-1]:
            raise InputError(
                f"features has shape {shape}; it must be ({sizes[0]}, {sizes[1]}, d), one vector per state and action."
            )

    @property
    def classes(self) -> list[Any]:
        """The hypothesis classes that the problem has."""
        return [part for part in (self.models, self.values, self.policies) if part is not None]

    def __repr__(self) -> str:
        parts = [repr(self.mdp)] + ([] if self.features is None else [f"{self.features.shape[-1]} features"])
        return f"Problem({', '.join([*parts, *map(repr, self.classes)])})"


ProblemLike = Problem | MDP | Environment


def as_problem(problem: ProblemLike) -> Problem:
    """`problem`, wrapped if it is a bare MDP or environment."""
    return problem if isinstance(problem, Problem) else Problem(problem)


def as_mdp(problem: ProblemLike) -> MDP:
    """The MDP of a problem that has a table."""
    mdp = as_problem(problem).mdp
    if not isinstance(mdp, MDP):
        raise InputError(f"{type(mdp).__name__} has no table of outcomes, so it cannot be solved or evaluated exactly.")
    return mdp
