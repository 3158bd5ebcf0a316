"""A problem: an MDP or an environment, with what learners may know about it."""

from typing import Any, Self

import numpy as np

from rsjax.core import InputError, Node, check_count, finite_array, is_traced, static
from rsjax.core.user_code import is_array
from rsjax.features.pairs import as_features
from rsjax.mdp.environment import Environment
from rsjax.mdp.model import MDP
from rsjax.mdp.reach import reachable_returns


class Problem(Node):
    """An MDP or an `Environment`, with optional features and hypothesis classes.

    A bare MDP or environment is accepted wherever a problem is.

    Attributes:
        mdp: The truth, which learners never see.
        features: φ, [S, A, d]. None means one-hot features. For an environment, a function from an observation to
            [A, d], or a `rsjax.features.Basis`.
        models: A `rsjax.hypotheses.ModelClass`.
        values: A `rsjax.hypotheses.ValueClass`.
        policies: A `rsjax.hypotheses.PolicyClass`.
        return_range: What learners know of the return: ``(low, high)`` in the problem's own units (rewards or costs),
            or "reachable" for the least and the greatest return that can occur. It narrows their thresholds, their
            caps on values and their bonuses. By default they know only the range of each step's reward.
    """

    mdp: Any
    features: Any = None
    models: Any = None
    values: Any = None
    policies: Any = None
    return_range: tuple[float, float] | str | None = static(default=None)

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
            if part is not None and not hasattr(part, "_reconcile"):
                raise InputError(f"{name} is a {type(part).__name__}; build the class with rsjax.hypotheses.")
        if self._classes:  # The truth and its classes must share one lattice.
            vars(self).update(self._classes[0]._reconcile(self))
        if self.return_range is not None:
            self._check_return_range()
        if self.features is None:
            return
        if not isinstance(self.mdp, MDP):
            object.__setattr__(self, "features", as_features(self.features))
            return
        if callable(self.features):
            raise InputError("features is a function, and the problem has a table; give them as an array [S, A, d].")
        if not is_traced(self.features):
            object.__setattr__(self, "features", finite_array("features", self.features))
        shape, sizes = np.shape(self.features), (self.mdp.num_states, self.mdp.num_actions)
        if len(shape) < 3 or shape[-3:-1] != sizes or shape[:-3] != self.mdp.start.shape[:-1] or not shape[-1]:
            raise InputError(
                f"features has shape {shape}; it must be ({sizes[0]}, {sizes[1]}, d), one vector per state and action."
            )

    def _check_return_range(self) -> None:
        given, known = self.return_range, isinstance(self.mdp, MDP) and not is_traced(self.mdp)
        if isinstance(given, str) and given == "reachable":
            if not known:
                raise InputError(
                    'return_range is "reachable", which needs a table that is not traced; give (low, high).'
                )
            return
        bounds = np.array(given, object)
        numeric = bounds.shape == (2,) and all(
            is_array(bound) and not np.ndim(bound) and np.asarray(bound).dtype != bool for bound in bounds
        )
        if not numeric or not bounds[0] <= bounds[1]:
            raise InputError(f'return_range is {given!r}; give "reachable", or (low, high) with low at most high.')
        object.__setattr__(self, "return_range", tuple(map(float, bounds)))
        if known:
            (low, high), (least, most) = stated_range(self), reachable_returns(self.mdp)
            noise = 1e-9 * max(abs(least), abs(most))
            if low > least + noise or high < most - noise:
                least, most = (0.0 - most, 0.0 - least) if self.mdp.labels.sense == "cost" else (least, most)
                raise InputError(
                    f"return_range is ({bounds[0]:.10g}, {bounds[1]:.10g}), but the total {self.mdp.labels.sense} "
                    f'can be anywhere from {least:.10g} to {most:.10g}. Widen it, or set it to "reachable".'
                )

    def rounded(self) -> Self:
        """The problem with the rewards that its lattice holds, and its `return_range` widened by their rounding."""
        if not isinstance(self.mdp, MDP):
            return self
        bounds, error = self.return_range, self.mdp.lattice.largest_error
        widened = (bounds[0] - error, bounds[1] + error) if isinstance(bounds, tuple) else bounds
        return self.replace(mdp=self.mdp.rounded(), return_range=widened)

    @property
    def _classes(self) -> list[Any]:
        """The hypothesis classes that the problem has."""
        return [part for part in (self.models, self.values, self.policies) if part is not None]

    def __repr__(self) -> str:
        parts = [repr(self.mdp)]
        if self.features is not None:
            parts += [repr(self.features) if callable(self.features) else f"{self.features.shape[-1]} features"]
        parts += [] if self.return_range is None else [f"return_range={self.return_range!r}"]
        return f"Problem({', '.join([*parts, *map(repr, self._classes)])})"


ProblemLike = Problem | MDP | Environment


def stated_range(problem: Problem) -> tuple[float, float]:
    """The two numbers of a tabular problem's `return_range`, in reward units."""
    assert isinstance(problem.return_range, tuple)
    low, high = problem.return_range
    return (-high, -low) if problem.mdp.labels.sense == "cost" else (low, high)


def as_problem(problem: ProblemLike) -> Problem:
    """`problem`, wrapped if it is a bare MDP or environment."""
    return problem if isinstance(problem, Problem) else Problem(problem)


def as_mdp(problem: ProblemLike) -> MDP:
    """The MDP of a problem that has a table."""
    mdp = as_problem(problem).mdp
    if not isinstance(mdp, MDP):
        raise InputError(
            f"{type(mdp).__name__} has no table of outcomes, so it cannot be solved or evaluated exactly. Learn a "
            "policy with rsjax.run, and sample its returns with rsjax.mdp.rollout."
        )
    return mdp
