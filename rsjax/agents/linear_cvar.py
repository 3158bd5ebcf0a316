"""RSRL-Linear-CVaR: Algorithm 10."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Agent, Context, Decision, Task
from rsjax.agents.objectives import cvar_objective
from rsjax.core.checks import check_flag, check_number, is_traced
from rsjax.core.node import Leaf, static
from rsjax.mdp import Trajectory
from rsjax.operators import (
    Induction,
    Ridge,
    backward_induction,
    best_threshold,
)
from rsjax.operators.ridge import informative_features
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
        pooled: Whether one regression serves all the steps, which needs a stationary, undiscounted problem. Each
            episode then gives it H samples.
    """

    bonus: Leaf = None
    regulariser: Leaf = 1.0
    tau: Leaf = None
    delta: Leaf = 0.05
    pooled: bool = static(default=False)

    def __post_init__(self) -> None:
        if self.bonus is not None:
            check_number("bonus", self.bonus, at_least=0, names=["theory"])
        if self.tau is not None:
            CVaR(self.tau)
        check_number("regulariser", self.regulariser, above=0)
        check_number("delta", self.delta, above=0, below=1)
        check_flag("pooled", self.pooled)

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

    def init(self, context: Context, key: jax.Array) -> Ridge:
        return Ridge.empty(context.task, context.prepared, self.regulariser, pooled=self.pooled)

    def estimate(self, context: Context, state: Ridge) -> Induction:
        """The optimistic shortfall: Q = ψᵀw − β‖ψ‖ in the Λ⁻¹ norm, and V = max(min Q, 0)."""
        psi = context.prepared
        return backward_induction(context.task, state.model(psi), self.bonus * state.norm(psi))

    def plan(self, context: Context, state: Ridge, key: jax.Array) -> Decision:
        assert isinstance(context.risk, CVaR)
        shortfall = self.estimate(context, state)
        return Decision(shortfall.greedy(best_threshold(shortfall, context.risk.tau)))

    def update(
        self, context: Context, state: Ridge, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> Ridge:
        return state.add(context.task, context.prepared, trajectory)

    def information_gain(self, context: Context, state: Ridge, trajectory: Trajectory) -> jax.Array | None:
        return state.information_gain(context.prepared, trajectory)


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
