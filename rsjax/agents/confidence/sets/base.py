"""What Algorithm 1 asks of a confidence set of models."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.confidence.agent import in_own_units, warn_if_far
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth
from rsjax.core import Array, Node, Scalar
from rsjax.mdp import Trajectory
from rsjax.risk import RiskMeasure


class ModelSet(Node):
    """A kind of confidence set Θ̂, with the search for its most optimistic model. The methods are those of an agent."""

    def prepare(self, task: Task, risk: RiskMeasure) -> Any:
        return None

    def init(self, context: Context) -> Any:
        """The statistics before any data."""
        raise NotImplementedError

    def members(self, context: Context, state: Any, key: jax.Array, *, radius: Scalar | str, delta: Scalar) -> Any:
        """Θ̂_k, from the statistics."""
        raise NotImplementedError

    def most_optimistic(self, context: Context, members: Any, key: jax.Array) -> Decision:
        """The policy of the highest value in any member of the set."""
        raise NotImplementedError

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        raise NotImplementedError

    def prepare_audit(self, context: Context, truth: Truth) -> Any:
        raise NotImplementedError

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        raise NotImplementedError


class InfiniteSet(ModelSet):
    """A confidence set of an infinite class. It is its own estimator."""

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array | str:
        """The radius called "theory". The one called "tight" grows with the data, and so keeps its name."""
        return name if name == "tight" else self._theory_radius(task, delta, episodes)

    def _theory_radius(self, task: Task, delta: Scalar, episodes: int) -> Array:
        raise NotImplementedError


def warn_if_outside(distance: Array) -> None:
    """Warn if the class's nearest model is further from the truth than rounding explains."""
    warn_if_far(
        distance,
        "the model class lacks the truth: its nearest model is {} away in total variation at some state and "
        "action. The run goes on, with truth_in_set 0 and no guarantee of optimism.",
    )


def optimism_audit(truth: Truth, value: jax.Array, holds_truth: jax.Array, **summed: jax.Array) -> Audit:
    """Condition 6.2, the value that was believed, and whether that is at least the optimum, up to rounding."""
    mdp = truth.mdp
    noise = (mdp.horizon + 16) * jnp.finfo(value.dtype).eps * (abs(mdp.lattice.lowest) + abs(mdp.lattice.highest))
    optimistic = (value >= truth.optimum - noise) * 1.0
    return Audit(
        latest={"optimistic_value": in_own_units(value, truth), "optimistic": optimistic},
        summed={"optimistic_episodes": optimistic, **summed},
        least={"truth_in_set": holds_truth * 1.0},
    )
