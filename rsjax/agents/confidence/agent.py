"""The settings and the diagnostics that Algorithms 1, 2 and 6 share. Their steps are in their own files."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.confidence.estimator import Estimator
from rsjax.agents.protocol import Agent, Audit, Context, Decision, Task, Truth
from rsjax.core import Array, InputError, Node, RsjaxWarning, Scalar, check_choice, check_number, is_traced
from rsjax.core.numerics import member, once_on_host
from rsjax.hypotheses.base import SAME
from rsjax.mdp import Policy, TablePolicy
from rsjax.operators import Ranking
from rsjax.risk import RiskMeasure


class Candidates(Node):
    """The pairs of a policy and a belief about its return that an agent chooses among. None depends on the data."""

    policies: TablePolicy  # The policies, stacked. Each has the same number of consecutive candidates.
    values: Array  # [candidates], the believed value.
    probs: Array  # [candidates, N], the believed law of the return.
    ranking: Ranking  # The candidates by their value.
    tables: Any  # The answer of the estimator's `prepare`.


class Comparison(Node):
    """How the candidates compare with the truth. Only the diagnostics read it."""

    cdf_errors: Array  # [candidates], the largest difference between the believed CDF of the return and the true one.
    realizable: Array  # Whether the class holds the truth.
    true_index: Any  # The model nearest to the truth, or for each step the constraints on the true chains.
    regrets: dict[str, Array]  # Further notions of regret by name, each with an entry for each policy.


class ConfidenceAgent(Agent):
    """A learner that keeps a confidence set of a class. Its state is that of its estimator.

    Attributes:
        estimator: "mle", "lsr" or an estimator object.
        radius: "tight", "theory" or a number: β or γ in the paper.
        delta: The probability with which a named radius may lose the truth.
    """

    estimator: Any = "mle"
    radius: Scalar | str = "tight"
    delta: Scalar = 0.05

    _estimators: ClassVar[Mapping[str, type[Estimator]]]
    _estimator_base: ClassVar[type[Estimator]]
    _other_estimators: ClassVar[tuple[type, ...]] = ()
    _classes: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if isinstance(self.estimator, str):
            check_choice("estimator", self.estimator, self._estimators)
        elif not isinstance(self.estimator, (self._estimator_base, *self._other_estimators)):
            raise InputError(
                f"estimator is {self.estimator!r}; give one of {list(self._estimators)}, or an instance of a subclass "
                f"of rsjax.agents.{self._estimator_base.__name__}."
            )
        check_number("radius", self.radius, at_least=0, names=("tight", "theory"), batch=True)
        check_number("delta", self.delta, above=0, at_most=1, batch=True)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return risk

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        for name in self._classes:
            if getattr(task, name) is None:
                raise InputError(
                    f"{type(self).__name__} needs a problem with {name}. Pass Problem(mdp, {name}=...) with a class "
                    f"from rsjax.hypotheses, or add an [env.{name}] table to the configuration."
                )
        estimator, radius = self._estimator_for(task), self.radius
        if isinstance(radius, str):
            radius = estimator.radius(radius, task, delta=self.delta, episodes=episodes)
        if not isinstance(radius, str):
            radius = radius * 1.0 if is_traced(radius) else np.float64(radius)
        return self.replace(estimator=estimator, radius=radius)

    def menu(self, context: Context) -> Policy | None:
        return None if context.prepared is None else context.prepared.policies

    def final_policy(self, context: Context, state: Any, key: jax.Array) -> Policy:
        decision = self.plan(context, state, key)
        return decision.policy if decision.choice is None else member(context.prepared.policies, decision.choice)

    def _estimator_for(self, task: Task) -> Any:
        return self._estimators[self.estimator]() if isinstance(self.estimator, str) else self.estimator


def for_estimator(context: Context) -> Context:
    """The context in which ``prepared`` is the estimator's own."""
    return context.replace(prepared=context.prepared.tables)


def diagnostics(
    context: Context,
    decision: Decision,
    truth: Truth,
    size: jax.Array,
    holds_truth: jax.Array,
    width: jax.Array | None = None,
) -> Audit:
    """Conditions 6.2 and 7.2 (`truth_in_set`), and the sums of Conditions 6.3 and 7.3 (`cumulative_cdf_error`)."""
    known, candidate = truth.prepared, decision.note[0]
    value = context.prepared.values[candidate]
    return Audit(
        latest={"set_size": size, "optimistic_value": in_own_units(value, truth)},
        summed={"cumulative_cdf_error": known.cdf_errors[candidate], "empty_sets": (size == 0) * 1.0}
        | {name: gaps[decision.choice] for name, gaps in known.regrets.items()}
        | ({} if width is None else {"cumulative_width": width}),
        least={"truth_in_set": (holds_truth & known.realizable) * 1.0},
    )


def in_own_units(value: jax.Array, truth: Truth) -> jax.Array:
    """A value in reward units as a reward or a cost, whichever the problem has."""
    return value if truth.mdp.labels.sense == "reward" else -value


def warn_if_far(distance: Array, message: str) -> None:
    """Warn, with the distance in place of {}, unless it is traced or no more than rounding error."""
    if not is_traced(distance) and distance > SAME:
        warnings.warn(message.format(f"{float(distance):.3g}"), RsjaxWarning, stacklevel=2)


@once_on_host
@jax.jit
def cdf_errors(believed: jax.Array, true: jax.Array) -> jax.Array:
    """‖F − F*‖∞ between each candidate's law and the true law [policies, N] of its policy."""
    gaps = believed.reshape(len(true), -1, true.shape[1]) - true[:, None]
    return jnp.abs(gaps.cumsum(-1)).max(-1).ravel()
