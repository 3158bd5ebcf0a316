"""The planner for the mean and for entropic risk. Their optimal policies are Markov, so it needs no lattice."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.bellman.planners.base import Plan, Planner
from rsjax.bellman.resources import evaluation_bytes
from rsjax.core import Array, Index, Scalar
from rsjax.core.numerics import at_step, backward, first_maximum
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.reach import step_rewards
from rsjax.operators.backward.induction import Greedy
from rsjax.operators.backward.value_iteration import markov_induction
from rsjax.risk import RiskMeasure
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
        """The value of a table on the MDP's lattice."""
        return self._from_entropic(mdp, risk, lambda aversion: entropic_of(mdp, policy, aversion, rounded), rounded)

    def _from_entropic(self, mdp: MDP, risk: Any, entropic: Callable[[Any], jax.Array], rounded: bool) -> jax.Array:
        """A policy's value, from its entropic risk as a function of the aversion."""
        return entropic(getattr(risk, "aversion", None))

    def memory(self, mdp: MDP, risk: Any, policies: int = 1) -> int:
        return evaluation_bytes(mdp)


def optimal_entropic(mdp: MDP, aversion: Scalar | None, rounded: bool) -> tuple[jax.Array, TablePolicy]:
    """The optimal entropic risk, and its policy as one block."""

    def back_up(step: Index, values: jax.Array) -> Greedy:
        probs = at_step(mdp.probability, step)
        totals = step_rewards(mdp, step, rounded) + values[at_step(mdp.next_state, step)]
        q = jnp.where(at_step(mdp.allowed, step), _average(totals, probs, aversion), -jnp.inf)
        sizes = jnp.where(q == q.max(1, keepdims=True), jnp.abs(probs * totals).sum(-1), 0)
        if aversion is not None:  # Outcomes far on the other side have no weight, and so add no rounding.
            sizes = jnp.minimum(sizes, 50 / jnp.abs(aversion))
        return Greedy(*first_maximum(q, axis=1, scale=sizes.max(1)), q)

    found = markov_induction(mdp, back_up, parts=[range(mdp.horizon)])
    return _average(found.value, jnp.asarray(mdp.start), aversion), found.policy


def entropic_of(mdp: MDP, policy: TablePolicy, aversion: Scalar | None, rounded: bool) -> jax.Array:
    """The entropic risk of a table on the MDP's lattice, by its own recursion over (state, level).

    The recursion holds logarithms, so it keeps tails whose probability is too small for a float.
    """
    state = jnp.arange(mdp.num_states)[:, None]

    def width(stage: range) -> int:
        return 1 if policy.is_markov else mdp.lattice.levels[stage.stop]

    def back_up(values: jax.Array, step: Index, stage: range) -> tuple[jax.Array, None]:
        rule, level = policy._rule(stage, step, width(stage)), jnp.arange(width(stage))[:, None]
        taken = (slice(None), None) if policy.randomised else (state, rule)
        if not policy.is_markov:
            level = (level[..., None] if policy.randomised else level) + at_step(mdp.shift, step)[taken]
        following = values[at_step(mdp.next_state, step)[taken], jnp.minimum(level, width(stage) - 1)]
        q = _average(
            step_rewards(mdp, step, rounded)[taken] + following, at_step(mdp.probability, step)[taken], aversion
        )
        return _average(q, rule, aversion) if policy.randomised else q, None

    parts = policy._stages() if not policy.is_markov or len(policy.blocks) > 1 else [range(mdp.horizon)]
    last = jnp.zeros((mdp.num_states, width(parts[-1])))
    values = backward(back_up, last, parts, lambda values, stage: values[:, : width(stage)])[0]
    return _average(values[:, 0], jnp.asarray(mdp.start), aversion)


def hinges_on_underflow(mdp: MDP, policy: TablePolicy, risk: RiskMeasure, atoms: Array, probs: Array) -> jax.Array:
    """Whether the measure of a policy's law could depend on returns whose probability was lost to underflow."""
    probs, atoms = jnp.asarray(probs), jnp.asarray(atoms)
    lost = 1e-280 if probs.dtype == jnp.float64 else 1e-30
    rarest = (jnp.log(jnp.where(table > 0, table, 1).min()) for table in (mdp.probability, mdp.start))
    possible = policy.randomised | (mdp.horizon * next(rarest) + next(rarest) < math.log(lost))
    value, padded = risk.value(atoms, probs), risk.value(atoms, probs.at[jnp.array([0, -1])].add(lost))
    return possible & ~(jnp.abs(padded - value) <= 4 * jnp.finfo(probs.dtype).eps * jnp.abs(value))


def _average(values: jax.Array, probs: jax.Array, aversion: Scalar | None) -> jax.Array:
    """The entropic risk over the last axis. An aversion of None is the mean, without the exponentials."""
    return (probs * values).sum(-1) if aversion is None else certainty_equivalent(values, probs, aversion)
