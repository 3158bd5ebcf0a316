"""The planner for the mean and for entropic risk. Their optimal policies are Markov, so it needs no lattice."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.bellman.planners.base import Plan, Planner
from rsjax.bellman.resources import evaluation_bytes
from rsjax.core import Index, Scalar
from rsjax.core.numerics import at_step, backward, first_maximum
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.reach import step_rewards
from rsjax.operators.backward.induction import Greedy
from rsjax.operators.backward.value_iteration import markov_induction
from rsjax.risk.entropic import certainty_equivalent


class EntropicPlanner(Planner):
    """Value iteration in which Q_h(s, a) is the entropic risk of r + V_{h+1}(s′). At aversion 0 that is the mean."""

    method = "a recursion over states"
    traceable = True
    _uses_lattice = False
    _affordable_work = (math.inf, math.inf)

    @jax.jit(static_argnames="rounded")
    def plan(self, mdp: MDP, risk: Any, *, rounded: bool = True) -> Plan:
        """The rewards are the lattice's if `rounded`, and else the MDP's own."""
        value, policy = optimal_entropic(mdp, getattr(risk, "aversion", None), rounded)
        return Plan(value, value, value, policy)

    @jax.jit(static_argnames="rounded")
    def score(self, mdp: MDP, policy: TablePolicy, risk: Any, *, rounded: bool) -> jax.Array:
        """The value of a Markov policy."""
        return entropic_of(mdp, policy, getattr(risk, "aversion", None), rounded)

    def memory(self, mdp: MDP, risk: Any, policies: int = 1) -> int:
        return evaluation_bytes(mdp)


def optimal_entropic(mdp: MDP, aversion: Scalar | None, rounded: bool) -> tuple[jax.Array, TablePolicy]:
    """The optimal entropic risk, and its policy as one block."""

    def back_up(step: Index, values: jax.Array) -> Greedy:
        probs = at_step(mdp.probability, step)
        totals = step_rewards(mdp, step, rounded) + values[at_step(mdp.next_state, step)]
        q = jnp.where(at_step(mdp.allowed, step), _average(totals, probs, aversion), -jnp.inf)
        sizes = jnp.where(q == q.max(1, keepdims=True), jnp.abs(probs * totals).sum(-1), 0)
        return Greedy(*first_maximum(q, axis=1, scale=sizes.max(1)), q)

    found = markov_induction(mdp, back_up, parts=[range(mdp.horizon)])
    return _average(found.value, jnp.asarray(mdp.start), aversion), found.policy


def entropic_of(mdp: MDP, policy: TablePolicy, aversion: Scalar | None, rounded: bool) -> jax.Array:
    """The entropic risk of a Markov policy."""
    table = jnp.concatenate([jnp.asarray(block)[:, :, 0] for block in policy.blocks])

    def back_up(values: jax.Array, step: Index, _: range) -> tuple[jax.Array, None]:
        taken = ... if policy.randomised else (jnp.arange(mdp.num_states), table[step])
        totals = step_rewards(mdp, step, rounded)[taken] + values[at_step(mdp.next_state, step)[taken]]
        q = _average(totals, at_step(mdp.probability, step)[taken], aversion)
        return _average(q, table[step], aversion) if policy.randomised else q, None

    values = backward(back_up, jnp.zeros(mdp.num_states), [range(mdp.horizon)])[0]
    return _average(values, jnp.asarray(mdp.start), aversion)


def _average(values: jax.Array, probs: jax.Array, aversion: Scalar | None) -> jax.Array:
    """The entropic risk over the last axis. An aversion of None is the mean, without the exponentials."""
    return (probs * values).sum(-1) if aversion is None else certainty_equivalent(values, probs, aversion)
