"""RSRL-Linear-CVaR: Algorithm 10."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Agent, Context, Decision, Task
from rsjax.agents.objectives import cvar_objective
from rsjax.agents.ridge import empty_ridge, informative_features
from rsjax.agents.shortfall import ShortfallPlan, plan_shortfall
from rsjax.core.checks import check_number, is_traced
from rsjax.core.kernels import settle
from rsjax.core.node import Leaf
from rsjax.mdp import Trajectory
from rsjax.risk import CVaR, RiskMeasure


class LinearCVaR(Agent):
    """Optimistic least-squares value iteration on the expected shortfall (Algorithm 10).

    With ψ = φ ⊗ φ, each step regresses the next shortfall on ψ and subtracts a bonus:
    Q(s, y, a) = ψ(s, a)ᵀw(y) − β‖ψ(s, a)‖ in the Λ⁻¹ norm. The threshold maximises b − V(s₁, −b) / tau.

    Attributes:
        bonus: β, in reward units. "theory" is d²H√(M log(d²MK/δ)), which is for rewards in [0, 1] and too large to
            learn with. The default is a twentieth of the range of one reward.
        regulariser: λ.
        tau: The level to optimise. By default, that of the CVaR by which the run is scored.
        delta: δ, for the "theory" bonus.
    """

    bonus: Leaf = None
    regulariser: Leaf = 1.0
    tau: Leaf = None
    delta: Leaf = 0.05

    def __post_init__(self) -> None:
        if self.bonus is not None:
            check_number("bonus", self.bonus, at_least=0, names=["theory"])
        if self.tau is not None:
            CVaR(self.tau)
        check_number("regulariser", self.regulariser, above=0)
        check_number("delta", self.delta, above=0, below=1)

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return cvar_objective(self, risk, self.tau)

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        span = task.lattice.span
        if self.bonus is None:
            return self.replace(bonus=task.lattice.step * (span - 1) / 20)
        if isinstance(self.bonus, str):
            size = task.num_features**2
            confidence = math.log(size * span * episodes) - jnp.log(self.delta)
            return self.replace(bonus=size * task.horizon * jnp.sqrt(span * confidence))
        return self

    def prepare(self, task: Task, risk: RiskMeasure) -> Leaf:
        features = informative_features(task)
        return None if features is None else square_features(features)

    def init(self, context: Context, key: jax.Array) -> Any:
        return empty_ridge(context.task, context.prepared, self.regulariser)

    def estimate(self, context: Context, state: Any) -> ShortfallPlan:
        """The Q-values, the greedy policy and its optimistic CVaR."""
        task, features = context.task, context.prepared
        bonus = settle(self.bonus / task.lattice.step * state.uncertainty(features))

        def backup(step: Leaf, value: jax.Array, width: int) -> jax.Array:
            return state.spread(features, state.outcomes(step).expect(value, width)) - bonus[step][..., None]

        assert isinstance(context.risk, CVaR)
        return plan_shortfall(task, context.risk.tau, backup)

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        return Decision(self.estimate(context, state).policy)

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        return state.add(context.task, context.prepared, trajectory)


def square_features(features: Leaf) -> Leaf:
    """φ ⊗ φ in an orthonormal basis of a space that holds it: [S, A, D], with D ≤ min(d(d + 1)/2, SA).

    Ridge regression depends on inner products alone, and ⟨ψ, ψ′⟩ = ⟨φ, φ′⟩², so the results are those of the full ψ.
    """
    numpy: Any = jnp if is_traced(features) else np
    states, actions, size = features.shape
    flat = numpy.asarray(features).reshape(-1, size)
    if size * (size + 1) // 2 <= len(flat):
        row, column = np.triu_indices(size)
        square = flat[:, row] * flat[:, column] * np.where(row == column, 1, math.sqrt(2))
    else:
        eigenvalues, vectors = numpy.linalg.eigh((flat @ flat.T) ** 2)
        square = vectors * numpy.sqrt(numpy.maximum(eigenvalues, 0))
    return square.reshape(states, actions, -1)
