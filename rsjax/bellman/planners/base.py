"""What a planner is, and what it returns."""

from typing import Any, ClassVar

import jax
import numpy as np

from rsjax.bellman.penalties.responses import batch_entries
from rsjax.bellman.resources import recursion_bytes
from rsjax.core import Node, Scalar
from rsjax.core.stacks import map_in_batches, member
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policies.tabulate import tabulate_whole


class Plan(Node):
    """A policy and bounds on the optimum, in reward units and on the MDP's lattice.

    Attributes:
        value: The risk measure of the policy's return.
        lower: The same: no optimum is below it.
        upper: No optimum is above it. It equals `value` if the policy is optimal, and is infinite if no bound is known.
        policy: The policy.
    """

    value: Scalar
    lower: Scalar
    upper: Scalar
    policy: TablePolicy


class Planner(Node):
    """Finds the best policy for a family of risk measures. A subclass gives `plan`, and is listed in `PLANNERS`.

    It works in reward units, on the rewards as the MDP's lattice has them. `solve` allows for the rounding afterwards.

    Attributes:
        method: A class attribute: how the policy is found, in words. It is `Solution.method`.
        traceable: A class attribute: whether `plan` is pure JAX, so that the MDP and the measure may be traced. By
            default it is false, and `plan` gets NumPy arrays in float64.
    """

    method: ClassVar[str] = "a planner of your own"
    traceable: ClassVar[bool] = False
    _uses_lattice: ClassVar[bool] = True
    _affordable_work: ClassVar[tuple[float, float]] = (2e11, 1e10)
    """The multiply-adds of one pass that are allowed on an exact lattice, and those aimed at on a rounded one."""

    def plan(self, mdp: MDP, risk: Any) -> Plan:
        """The best policy that it can find for `risk`, with bounds on the optimum."""
        raise NotImplementedError

    def memory(self, mdp: MDP, risk: Any, policies: int = 1) -> int:
        """The bytes needed to plan and to keep this many policies. By default, those of `maximise_utility`."""
        return recursion_bytes(mdp, None, policies)

    def _plan_stack(self, models: MDP, risk: Any) -> Plan:
        """`plan` for every model of a stack."""
        if self.traceable:
            return self._plan_in_batches(models, risk)
        plans = []
        for mdp in (member(models, index) for index in range(len(models.start))):
            found = self.plan(mdp, risk)
            plans.append(found.replace(policy=tabulate_whole(mdp, found.policy)))  # Stacked tables need one shape.
        return jax.tree.map(lambda *leaves: np.stack(leaves), *plans)

    @jax.jit
    def _plan_in_batches(self, models: MDP, risk: Any) -> Plan:
        return map_in_batches(lambda mdp: self.plan(mdp, risk), (models,), self._batch_entries(models))

    def _batch_entries(self, models: MDP) -> int:
        return batch_entries(models)

    def _bytes_per_model(self, models: MDP) -> int:
        """What each model of a stack adds to the memory: two copies of its policy."""
        return (
            2
            * models.horizon
            * models.num_states
            * models.lattice.size
            * (1 if self.traceable else 8 * models.num_actions)
        )
