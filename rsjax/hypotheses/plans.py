"""Each model's optimal policy. It does not depend on the data, so it is found once."""

import weakref
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import bellman
from rsjax.bellman.planners import markov_planner, planner_for
from rsjax.core import Array, Index, Node, is_traced
from rsjax.core.numerics import map_in_batches, member, once_on_host
from rsjax.core.user_code import user_parts
from rsjax.hypotheses.base import list_of
from rsjax.hypotheses.model_class import BY_OUTCOME, ModelClass
from rsjax.mdp import MDP, Policy, Problem, TablePolicy, Task
from rsjax.operators import backward_induction, best_threshold, forward_push
from rsjax.operators.outcomes import RealWeights
from rsjax.risk import RiskMeasure, form_of, parse

Risks = RiskMeasure | str | Sequence[RiskMeasure | str]

_MOST_REMEMBERED = 16
_PLANNED: weakref.WeakKeyDictionary[ModelClass, dict[Hashable, "ModelPlans"]] = weakref.WeakKeyDictionary()


class ModelPlans(Node):
    """The optimal policy of each of N models, for one risk measure.

    Attributes:
        values: [N], each policy's value in its own model, in reward units.
        policies: The policies, stacked on a leading axis. They act on the class's lattice.
        probs: [N, returns], each policy's return distribution in its own model.
        unrounded: Where the models pay true rewards, the policies that were planned on those, if the measure allows
            it. They are the ones that are played, and to which `values` and `probs` belong. Else None.
    """

    values: Array
    policies: TablePolicy
    probs: Array
    unrounded: Policy | None = None

    @property
    def played(self) -> Policy:
        """The stack of the policies that are played."""
        return self.policies if self.unrounded is None else self.unrounded

    def copy_policy(self, index: Index) -> Policy:
        """One policy with tables of its own, to keep or to store."""
        return member(self.played, index)


def optimal_plans(models: ModelClass, risk: RiskMeasure | str) -> ModelPlans:
    """Plan every model for `risk`. It can be traced wherever `rsjax.bellman.plan` can.

    On the host the answer is float64. For a built-in measure it is remembered for as long as `models` lives.
    """
    planner = planner_for(risk := parse(risk))
    if is_traced(models, risk) or user_parts([risk, planner]):  # Users' code can change between two calls.
        return _plan_all(models, risk)
    leaves, layout = jax.tree.flatten(risk)
    key = (layout, planner, *(np.asarray(leaf, np.float64).tobytes() for leaf in leaves))
    known = _PLANNED.setdefault(models, {})
    if key not in known:
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = _plan_all(models, risk)
    return known[key]


def parse_all(risks: Risks) -> list[RiskMeasure]:
    """A user's measure or measures, as a list."""
    return list(map(parse, [risks] if isinstance(risks, RiskMeasure | str) else list_of("risks", risks)))


@once_on_host
def _plan_all(models: ModelClass, risk: RiskMeasure) -> ModelPlans:
    plans = bellman.plan_stack(models.mdps, risk)
    if models.true_outcomes is None or not (form_of(risk).is_cvar or markov_planner(risk)):
        return ModelPlans(jnp.asarray(plans.value), plans.policy, _push_each(models.mdps, plans.policy))
    # The first model, with the outcomes of all the others beside its own, has the range of all their rewards.
    stack = models._given
    tables = {name: getattr(stack, name).transpose(1, 2, 3, 4, 0) for name in BY_OUTCOME}
    joined = {name: table.reshape(*table.shape[:3], -1) for name, table in tables.items()}
    values, policies = _on_true_rewards(Task.of(Problem(member(stack, 0)._with(**joined))), stack, risk)
    return ModelPlans(values, plans.policy, _push_each(models.mdps, policies), policies)


@jax.jit
def _on_true_rewards(task: Task, stack: MDP, risk: RiskMeasure) -> tuple[jax.Array, Policy]:
    """Each model's optimal value and policy, from the same recursions that the other learners use."""

    def plan(mdp: MDP) -> tuple[jax.Array, Policy]:
        if planner := markov_planner(risk):
            found = planner.plan(mdp, risk, rounded=False)
            return jnp.asarray(found.value), found.policy
        model, tau = RealWeights._for(task, mdp.probability, mdp.next_state, mdp.reward), form_of(risk).tau
        shortfall = backward_induction(task, model, tau=tau)
        return shortfall.cvar(tau), shortfall.greedy(best_threshold(shortfall, tau))

    return map_in_batches(plan, (stack,), task.num_states * task.num_actions * task.lattice.size)


@jax.jit
def _push_each(mdps: MDP, policies: Policy) -> jax.Array:
    return map_in_batches(forward_push, (mdps, policies), mdps.num_states * mdps.num_actions * mdps.lattice.size)
