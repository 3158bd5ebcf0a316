"""Each model's optimal policy. It does not depend on the data, so it is found once."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import bellman
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.entropic import EntropicPlanner
from rsjax.core import Array, Index, Node, is_traced
from rsjax.core.numerics import map_in_batches, member, once_on_host
from rsjax.hypotheses.model_class import ModelClass
from rsjax.mdp import MDP, Policy, Problem, TablePolicy, Task
from rsjax.mdp.policies.view import view_of
from rsjax.operators import backward_induction, best_threshold, forward_push
from rsjax.operators.outcomes import RealWeights
from rsjax.risk import CVaR, RiskMeasure, parse

_MOST_REMEMBERED = 16

_PLANNED: weakref.WeakKeyDictionary[ModelClass, dict[Any, "ModelPlans"]] = weakref.WeakKeyDictionary()


class ModelPlans(Node):
    """The optimal policy of each of N models, for one risk measure.

    Attributes:
        values: [N], each policy's value in its own model, in reward units.
        policies: The policies, stacked on a leading axis. They act on the class's lattice.
        probs: [N, returns], each policy's return law in its own model.
        unrounded: Where the models pay true rewards, the policies that were planned on those, if the measure allows
            it. They are the ones that are played, and to which `values` and `probs` belong. Else None.
    """

    values: Array
    policies: TablePolicy
    probs: Array
    unrounded: Policy | None = None

    @property
    def played(self) -> Any:
        """The stack of the policies that are played."""
        return self.policies if self.unrounded is None else self.unrounded

    def policy(self, index: Index) -> Policy:
        """One policy that reads the stacked tables in place, so that choosing it copies nothing."""
        return view_of(self.played, index)

    def copy_policy(self, index: Index) -> Policy:
        """One policy with tables of its own, to keep or to store."""
        return member(self.played, index)


def optimal_plans(models: ModelClass, risk: RiskMeasure | str) -> ModelPlans:
    """Plan every model for `risk`. It can be traced wherever `rsjax.bellman.plan` can.

    On the host the answer is float64, and is remembered for as long as `models` lives.
    """
    risk = parse(risk)
    if is_traced(models, risk):
        return _plan_all(models, risk)
    leaves, layout = jax.tree.flatten(risk)
    key = (layout, planner_for(risk), *(np.asarray(leaf, np.float64).tobytes() for leaf in leaves))
    known = _PLANNED.setdefault(models, {})
    if key not in known:
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = _plan_all(models, risk)
    return known[key]


@once_on_host
def _plan_all(models: ModelClass, risk: RiskMeasure) -> ModelPlans:
    plans = bellman.plan_stack(models.mdps, risk)
    if models.true_outcomes is None or not (type(risk) is CVaR or isinstance(planner_for(risk), EntropicPlanner)):
        return ModelPlans(jnp.asarray(plans.value), plans.policy, _own_laws(models.mdps, plans.policy))
    stack: Any = models.unrounded
    values, policies = _on_true_rewards(Task.of(Problem(_as_one(stack))), stack, risk)
    return ModelPlans(values, plans.policy, _own_laws(models.mdps, policies), policies)


def _as_one(stack: MDP) -> MDP:
    """The first model, with the outcomes of all the others beside its own. It has the range of all their rewards."""
    tables = {name: getattr(stack, name) for name in ("next_state", "probability", "reward", "shift")}
    joined = {name: table.transpose(1, 2, 3, 4, 0).reshape(*table.shape[1:4], -1) for name, table in tables.items()}
    return member(stack, 0)._with(**joined)


@jax.jit
def _on_true_rewards(task: Task, stack: MDP, risk: Any) -> tuple[jax.Array, Policy]:
    """Each model's optimal value and policy, from the same recursions that the other learners use."""

    def plan(mdp: MDP) -> tuple[jax.Array, Policy]:
        if isinstance(planner := planner_for(risk), EntropicPlanner):
            found = planner.plan(mdp, risk, rounded=False)
            return jnp.asarray(found.value), found.policy
        model = RealWeights._for(task, mdp.probability, mdp.next_state, mdp.reward)
        shortfall = backward_induction(task, model, tau=risk.tau)
        return shortfall.cvar(risk.tau), shortfall.greedy(best_threshold(shortfall, risk.tau))

    return map_in_batches(plan, (stack,), task.num_states * task.num_actions * task.lattice.size)


@jax.jit
def _own_laws(mdps: MDP, policies: Policy) -> jax.Array:
    entries = mdps.num_states * mdps.num_actions * mdps.lattice.size
    return map_in_batches(forward_push, (mdps, policies), entries)
