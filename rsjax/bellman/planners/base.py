"""What a planner is, and what it returns."""

from typing import Any, ClassVar

import jax
import numpy as np

from rsjax.bellman.penalties.responses import batch_entries
from rsjax.bellman.resources import recursion_bytes
from rsjax.core import Node, Scalar
from rsjax.core.numerics import map_in_batches, member
from rsjax.core.numerics.stacks import BATCH_ENTRIES
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policies.tabulate import tabulate_whole


class Plan(Node):
    """A policy and bounds on the optimum, in reward units and on the MDP's lattice.

    Attributes:
        value: The risk measure of the policy's return.
        lower: A lower bound on the optimum. It equals `value`.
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
    _randomises: ClassVar[bool] = False  # Whether its tables hold probabilities. It then plans one model at a time.
    _affordable_work: ClassVar[tuple[float, float]] = (2e11, 1e10)
    """In multiply-adds a pass: the limit on an exact lattice, and the target when rewards are rounded."""

    def plan(self, mdp: MDP, risk: Any) -> Plan:
        """The best policy that it can find for `risk`, with bounds on the optimum."""
        raise NotImplementedError

    def memory(self, mdp: MDP, risk: Any, policies: int = 1) -> int:
        """The bytes needed to plan and to keep this many policies. By default, those of `maximise_utility`."""
        return recursion_bytes(mdp, None, policies)

    def _leaning_to_the_mean(self, mdp: MDP, risk: Any, found: Plan, probs: np.ndarray, weight: float) -> Any:
        """The policy that is best once the mean has this tiny weight, or None. `probs` is the law under `found`."""
        return None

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
        entries = BATCH_ENTRIES if self._randomises else batch_entries(models)
        return map_in_batches(lambda mdp: self.plan(mdp, risk), (models,), entries)
