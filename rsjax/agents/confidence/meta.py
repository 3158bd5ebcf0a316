"""The meta-algorithm that Algorithms 1, 2 and 6 share: act on the most optimistic candidate of a confidence set."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Agent, Audit, Context, Decision, Task, Truth
from rsjax.agents.confidence.estimator import Estimator
from rsjax.agents.confidence.losses import greatest, least
from rsjax.core.checks import check_number, is_traced
from rsjax.core.errors import InputError, RsjaxWarning, unknown
from rsjax.core.kernels import settle
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import once_on_host, tie_tolerance
from rsjax.hypotheses.base import SAME
from rsjax.hypotheses.plans import copy_of, view_of
from rsjax.mdp import Policy, TablePolicy, Trajectory
from rsjax.risk import RiskMeasure


class Candidates(Node):
    """The C pairs of a policy and a belief about its return that an agent chooses among. None depends on the data.

    Attributes:
        policies: The P policies, stacked. Each has C / P consecutive candidates.
        values: [C], the believed value.
        probs: [C, returns], the believed return law.
        order: [C], the candidates from the least to the most preferred.
        rank: For each entry of the agent's violation, the highest place in `order` of the candidates that it decides.
        tables: The answer of the estimator's `prepare`.
    """

    policies: TablePolicy
    values: Leaf
    probs: Leaf
    order: Leaf
    rank: Leaf
    tables: Any


class Comparison(Node):
    """The candidates beside the truth.

    Attributes:
        cdf_errors: [C], the largest difference between the believed CDF of the return and the policy's true one.
        realizable: Whether the class holds the truth.
        truth: Where it does, or comes nearest.
        regrets: Further notions of regret by name, each [P].
    """

    cdf_errors: Leaf
    realizable: Leaf
    truth: Any
    regrets: dict[str, Leaf]


class ConfidenceAgent(Agent):
    """Optimistic planning, data collection and confidence-set construction, with the estimator as a part.

    If the set is empty, the agent acts on the candidates that violate it least.

    Attributes:
        estimator: "mle", "lsr" or an estimator object.
        radius: "tight", "theory" or a number: β or γ in the paper.
        delta: The probability with which a named radius may lose the truth.
    """

    estimator: Any = "mle"
    radius: Leaf = "tight"
    delta: Leaf = 0.05

    _estimators: ClassVar[Mapping[str, type[Estimator]]]
    _estimator_base: ClassVar[type[Estimator]]
    _classes: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if isinstance(self.estimator, str):
            if self.estimator not in self._estimators:
                raise unknown("estimator", self.estimator, self._estimators)
        elif not isinstance(self.estimator, self._estimator_base):
            raise InputError(
                f"estimator is {self.estimator!r}; give one of {list(self._estimators)}, or an instance of a subclass "
                f"of rsjax.agents.{self._estimator_base.__name__}."
            )
        check_number("radius", self.radius, at_least=0, names=("tight", "theory"))
        check_number("delta", self.delta, above=0, at_most=1)

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        for name in self._classes:
            if getattr(task, name) is None:
                raise InputError(
                    f"{type(self).__name__} needs a problem with {name}. Pass Problem(mdp, {name}=...) with a class "
                    f"from rsjax.hypotheses, or add an [env.{name}] table to the configuration."
                )
        estimator = self._estimators[self.estimator]() if isinstance(self.estimator, str) else self.estimator
        radius = self.radius
        if isinstance(radius, str):
            radius = estimator.radius(radius, task, delta=self.delta, episodes=episodes)
        return self.replace(estimator=estimator, radius=radius * 1.0 if is_traced(radius) else np.float64(radius))

    def prepare(self, task: Task, risk: RiskMeasure) -> Candidates:
        policies, values, probs = self._candidates(task, risk)
        order, rank = _preference(values, task.lattice.width)
        return Candidates(policies, values, probs, order, rank, self.estimator.prepare(task, risk))

    def menu(self, context: Context) -> Policy:
        return context.prepared.policies

    def init(self, context: Context, key: jax.Array) -> Any:
        return self.estimator.init(for_estimator(context))

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        """Line 4: the most optimistic candidate of the set. Ties go to the lowest index."""
        prepared = context.prepared
        constraints = settle(self._constraints(context, state))
        violation = self._violation(context.task, constraints)
        limit = jnp.maximum(least(violation), 0)
        best = greatest(violation, prepared.rank, of=lambda violation, rank: jnp.where(violation <= limit, rank, 0))
        candidate = settle(prepared.order[best])
        choice = candidate // (len(prepared.order) // len(prepared.policies.offset))
        return Decision(view_of(prepared.policies, choice), choice=choice, note=(candidate, constraints))

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        """Line 6: the estimator takes the trajectory."""
        return self.estimator.update(
            for_estimator(context), state, settle(trajectory), choice=decision.choice, radius=self.radius, key=key
        )

    def final_policy(self, context: Context, state: Any, key: jax.Array) -> Policy:
        return copy_of(context.prepared.policies, self.plan(context, state, key).choice)

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        """Conditions 6.2 and 7.2 (`truth_in_set`), and the sums of Conditions 6.3 and 7.3 (`cumulative_cdf_error`)."""
        known, (candidate, constraints) = truth.prepared, decision.note
        size, holds = self._inspect(context.task, constraints, known.truth)
        value = context.prepared.values[candidate]
        return Audit(
            latest={"set_size": size, "optimistic_value": value if truth.mdp.labels.sense == "reward" else -value},
            summed={"cumulative_cdf_error": known.cdf_errors[candidate], "empty_sets": (size == 0) * 1.0}
            | {name: gaps[decision.choice] for name, gaps in known.regrets.items()},
            least={"truth_in_set": (holds & known.realizable) * 1.0},
        )

    def _candidates(self, task: Task, risk: RiskMeasure) -> tuple[TablePolicy, Leaf, Leaf]:
        """The `policies`, `values` and `probs` of `Candidates`."""
        raise NotImplementedError

    def _constraints(self, context: Context, state: Any) -> Any:
        """The estimator's `violation`, checked."""
        raise NotImplementedError

    def _violation(self, task: Task, constraints: Any) -> jax.Array:
        """A vector, at most 0 where candidates are in the set. By default it has one entry per candidate."""
        return constraints

    def _inspect(self, task: Task, constraints: Any, truth: Any) -> tuple[jax.Array, jax.Array]:
        """The size of the set, and whether ``Comparison.truth`` is in it."""
        raise NotImplementedError


def for_estimator(context: Context) -> Context:
    """The context in which ``prepared`` is the estimator's own."""
    return context.replace(prepared=context.prepared.tables)


def warn_if_far(distance: Leaf, message: str) -> None:
    """Warn, with the distance in place of {}, unless it is traced or no more than rounding error."""
    if not is_traced(distance) and distance > SAME:
        warnings.warn(message.format(f"{float(distance):.3g}"), RsjaxWarning, stacklevel=2)


@once_on_host
@jax.jit
def cdf_errors(believed: jax.Array, true: jax.Array) -> jax.Array:
    """[C]: ‖F − F*‖∞ between each candidate's law and the true law [P, returns] of its policy."""
    gaps = believed.reshape(len(true), -1, true.shape[1]) - true[:, None]
    return jnp.abs(gaps.cumsum(-1)).max(-1).ravel()


@once_on_host
@jax.jit
def _preference(values: jax.Array, scale: Leaf) -> tuple[jax.Array, jax.Array]:
    """The `order` and `rank` of `Candidates`. Ranking once leaves each episode a maximum over integers."""
    ascending = jnp.argsort(values)
    ordered = values[ascending]
    apart = jnp.diff(ordered, prepend=ordered[0]) > tie_tolerance(values.dtype) * (scale + jnp.abs(ordered))
    order = ascending[jnp.lexsort((-ascending, apart.cumsum()))]
    return order.astype(jnp.int32), jnp.argsort(order).astype(jnp.int32)
