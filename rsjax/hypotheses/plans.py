"""Each model's optimal policy. It does not depend on the data, so it is found once."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import bellman
from rsjax.bellman.planners import planner_for
from rsjax.core import Array, Index, Node, is_traced
from rsjax.core.numerics import map_in_batches, member, once_on_host
from rsjax.hypotheses.model_class import ModelClass
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policies.view import PolicyView
from rsjax.operators import forward_push
from rsjax.risk import RiskMeasure, parse

_MOST_REMEMBERED = 16

_PLANNED: weakref.WeakKeyDictionary[ModelClass, dict[Any, "ModelPlans"]] = weakref.WeakKeyDictionary()


class ModelPlans(Node):
    """The optimal policy of each of N models, for one risk measure.

    Attributes:
        values: [N], each policy's value in its own model, in reward units.
        policies: The policies, stacked on a leading axis.
        probs: [N, returns], each policy's return law in its own model.
    """

    values: Array
    policies: TablePolicy
    probs: Array

    def policy(self, index: Index) -> TablePolicy:
        """One policy that reads the stacked tables in place, so that choosing it copies nothing."""
        return PolicyView.of(self.policies, index)

    def copy_policy(self, index: Index) -> TablePolicy:
        """One policy with tables of its own, to keep or to store."""
        return member(self.policies, index)


def optimal_plans(models: ModelClass, risk: RiskMeasure | str) -> ModelPlans:
    """Plan every model for `risk`. It can be traced wherever `rsjax.bellman.plan` can.

    On the host the answer is float64, and is remembered for as long as `models` lives.
    """
    risk = parse(risk)
    if is_traced(models, risk):
        return _plan_all(models.mdps, risk)
    leaves, layout = jax.tree.flatten(risk)
    key = (layout, planner_for(risk), *(np.asarray(leaf, np.float64).tobytes() for leaf in leaves))
    known = _PLANNED.setdefault(models, {})
    if key not in known:
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = _plan_all(models.mdps, risk)
    return known[key]


@once_on_host
def _plan_all(mdps: MDP, risk: RiskMeasure) -> ModelPlans:
    plans = bellman.plan_stack(mdps, risk)
    return ModelPlans(jnp.asarray(plans.value), plans.policy, _own_laws(mdps, plans.policy))


@jax.jit
def _own_laws(mdps: MDP, policies: TablePolicy) -> jax.Array:
    entries = mdps.num_states * mdps.num_actions * mdps.lattice.size
    return map_in_batches(forward_push, (mdps, policies), entries)
