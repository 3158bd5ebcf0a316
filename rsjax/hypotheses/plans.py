"""Each model's optimal policy. It does not depend on the data, so it is found once."""

import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import bellman
from rsjax.core.checks import is_traced
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import once_on_host
from rsjax.hypotheses.models import ModelClass
from rsjax.mdp import MDP, Policy, TablePolicy
from rsjax.mdp.policy import column_of
from rsjax.operators import forward_push
from rsjax.risk import RiskMeasure, parse

_MOST_REMEMBERED = 16
_BATCH_ENTRIES = 2**20

_PLANNED: weakref.WeakKeyDictionary[ModelClass, dict[Any, "ModelPlans"]] = weakref.WeakKeyDictionary()


class ModelPlans(Node):
    """The optimal policy of each of N models, for one risk measure.

    Attributes:
        values: [N], each policy's value in its own model, in reward units.
        policies: The policies, stacked on a leading axis.
        probs: [N, returns], each policy's return law in its own model.
    """

    values: Leaf
    policies: TablePolicy
    probs: Leaf

    def policy(self, index: Leaf) -> TablePolicy:
        """One policy that reads the stacked tables in place, so that choosing it copies nothing."""
        return view_of(self.policies, index)

    def copy_policy(self, index: Leaf) -> TablePolicy:
        """One policy with tables of its own, to keep or to store."""
        return copy_of(self.policies, index)


def view_of(stacked: TablePolicy, index: Leaf) -> TablePolicy:
    """Entry `index` of a stack of policies, reading the stack's tables in place."""
    return _Member(stacked.blocks, jnp.asarray(stacked.offset)[index], stacked.num_actions, stacked.lattice, index)


def own_tables(policy: Policy) -> Policy:
    """`policy`, with tables of its own if it is a view of a stack."""
    return policy._own() if isinstance(policy, _Member) else policy


def copy_of(stacked: Any, index: Leaf) -> Any:
    """Entry `index` of any stacked pytree."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index] if is_traced(index) else leaf[index], stacked)


class _Member(TablePolicy):
    """A `TablePolicy` whose blocks are those of a whole stack, of which it is entry `index`."""

    index: Leaf = 0

    def stages(self) -> list[range]:
        return jax.eval_shape(_Member._own, self).stages()

    def lookup(self, stage: range, step: Leaf, state: Leaf, level: Leaf) -> jax.Array:
        first = 0
        for block in self.blocks:
            if stage.start < first + block.shape[1]:
                break
            first += block.shape[1]
        column = column_of(level, self.offset[step], block.shape[3])
        return jnp.asarray(block)[self.index, step - first, state, column]

    def rule(self, stage: range, step: Leaf, levels: int) -> jax.Array:
        return self._own().rule(stage, step, levels)

    def action_probs(self, step: Leaf, observation: Leaf, so_far: Leaf) -> jax.Array:
        return self._own().action_probs(step, observation, so_far)

    def _own(self) -> TablePolicy:
        blocks = tuple(jnp.asarray(block)[self.index] for block in self.blocks)
        return TablePolicy(blocks, self.offset, self.num_actions, self.lattice)


def optimal_plans(models: ModelClass, risk: RiskMeasure | str) -> ModelPlans:
    """Plan every model for `risk`. It can be traced wherever `rsjax.bellman.plan` can.

    On the host the answer is float64, and is remembered for as long as `models` lives.
    """
    risk = parse(risk)
    if is_traced(models, risk):
        return _plan_all(models.mdps, risk)
    leaves, layout = jax.tree.flatten(risk)
    key = (layout, *(np.asarray(leaf, np.float64).tobytes() for leaf in leaves))
    known = _PLANNED.setdefault(models, {})
    if key not in known:
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = _plan_all(models.mdps, risk)
    return known[key]


@once_on_host
def _plan_all(mdps: MDP, risk: RiskMeasure) -> ModelPlans:
    plans = bellman.plan_stack(mdps, risk)
    return ModelPlans(plans.value, plans.policy, _own_laws(mdps, plans.policy))


@jax.jit
def _own_laws(mdps: MDP, policies: TablePolicy) -> jax.Array:
    entries = mdps.num_states * mdps.num_actions * mdps.lattice.size
    return map_in_batches(forward_push, (mdps, policies), entries)


def map_in_batches(function: Any, stacks: tuple[Any, ...], entries: int) -> Any:
    """`jax.vmap` of `function` in batches of equal size, each of about a million numbers if one call has `entries`."""
    count = len(jax.tree.leaves(stacks)[0])
    batches = min(count, math.ceil(count * entries / _BATCH_ENTRIES))
    order = np.arange(batches * math.ceil(count / batches)).reshape(batches, -1).clip(max=count - 1)

    def batch(indices: jax.Array) -> Any:
        return jax.vmap(function)(*copy_of(stacks, indices))

    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], jax.lax.map(batch, order))
