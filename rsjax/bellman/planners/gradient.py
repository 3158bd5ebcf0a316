"""The planner of last resort, for any measure that is differentiable in the probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rsjax.bellman.planners.base import Plan, Planner
from rsjax.bellman.planners.entropic import optimal_entropic
from rsjax.bellman.resources import model_bytes
from rsjax.core.numerics import at_step, stages
from rsjax.mdp import MDP, TablePolicy
from rsjax.operators import forward_push, prepare_push
from rsjax.risk import RiskMeasure

ITERATIONS = 300
START_AVERSIONS = (0.0, 30.0, -30.0)
"""Ascents start from the uniform policy, and near the entropic optima at these aversions / the returns' width."""
_LEARNING_RATE = 0.3
_START_LOGIT = 2.0

Blocks = tuple[jax.Array, ...]


class GradientPlanner(Planner):
    """Gradient ascent on a softmax policy, through the exact evaluation of its return's law."""

    method = "gradient ascent, which finds a local optimum and gives no bound on the best"
    traceable = _randomises = True
    _affordable_work = (2e7, 1e6)

    def plan(self, mdp: MDP, risk: RiskMeasure) -> Plan:
        value, policy = _ascend(mdp, risk)
        return Plan(value, value, np.float64(np.inf), policy)

    def memory(self, mdp: MDP, risk: RiskMeasure, policies: int = 1) -> int:
        columns = sum(len(stage) * mdp.lattice.levels[stage[-1]] for stage in stages(mdp.horizon))
        return model_bytes(mdp) + 8 * mdp.num_states * mdp.num_actions * columns * (16 + 4 * mdp.num_outcomes)


@jax.jit
def _ascend(mdp: MDP, risk: RiskMeasure) -> tuple[jax.Array, TablePolicy]:
    """The best policy seen. Each ascent's first and last policies are tried in their deterministic forms."""
    lattice, prepared, parts = mdp.lattice, prepare_push(mdp), stages(mdp.horizon)
    allowed = [jax.vmap(lambda step: at_step(mdp.allowed, step))(np.array(stage))[:, :, None] for stage in parts]
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, ITERATIONS, 0.003), b2=0.99, eps=1e-15)

    def policy_of(logits: Blocks, certain: jax.Array) -> TablePolicy:
        masked = [jnp.where(mask, block, -jnp.inf) for block, mask in zip(logits, allowed, strict=True)]
        blocks = tuple(jnp.where(certain, jax.nn.one_hot(b.argmax(-1), b.shape[-1]), jax.nn.softmax(b)) for b in masked)
        return TablePolicy(blocks, jnp.zeros(mdp.horizon, jnp.int32), mdp.num_actions, lattice)

    def objective(logits: Blocks, certain: jax.Array) -> tuple[jax.Array, TablePolicy]:
        policy = policy_of(logits, certain)
        return risk.value(jnp.asarray(lattice.atoms), forward_push(mdp, policy, prepared)), policy

    def start(aversion: jax.Array, logit: jax.Array) -> Blocks:
        actions = optimal_entropic(mdp, aversion / (lattice.width or 1), True)[1].blocks[0]
        table = logit * jax.nn.one_hot(actions, mdp.num_actions)
        return tuple(jnp.repeat(table[stage.start : stage.stop], lattice.levels[stage[-1]], 2) for stage in parts)

    def ascend(best: tuple[jax.Array, TablePolicy], origin: tuple[jax.Array, jax.Array]) -> tuple[tuple, None]:
        def climb(index: jax.Array, state: tuple) -> tuple:
            logits, moments, best = state
            tried, slopes = jax.value_and_grad(objective, has_aux=True)(logits, (index == 0) | (index == ITERATIONS))
            better = (tried[0] > best[0]) | jnp.isnan(best[0])
            downhill = jax.tree.map(lambda slope: jnp.where(jnp.isfinite(slope), -slope, 0), slopes)
            updates, moments = optimiser.update(downhill, moments)
            best = jax.tree.map(lambda new, old: jnp.where(better, new, old), tried, best)
            return optax.apply_updates(logits, updates), moments, best

        logits = start(*origin)
        return jax.lax.fori_loop(0, ITERATIONS + 1, climb, (logits, optimiser.init(logits), best))[2], None

    shapes = [(len(stage), mdp.num_states, lattice.levels[stage[-1]], mdp.num_actions) for stage in parts]
    nothing = jnp.full((), jnp.nan, float), policy_of(tuple(map(jnp.zeros, shapes)), jnp.asarray(False))
    origins = jnp.array([0.0, *START_AVERSIONS]), jnp.array([0.0] + [_START_LOGIT] * len(START_AVERSIONS))
    return jax.lax.scan(ascend, nothing, origins)[0]
