"""RODI, after Liang and Luo (2024)."""

import jax
import jax.numpy as jnp

from rsjax.agents.baselines.counting import CountingEntropicAgent
from rsjax.agents.objectives import aversion_of
from rsjax.agents.protocol import Context, Decision, resolved
from rsjax.core import Array, Index
from rsjax.core.numerics import at_step, running_total
from rsjax.operators import Counts, hoeffding_bonus
from rsjax.operators.backward.induction import Greedy
from rsjax.operators.backward.value_iteration import greedy_maximum, markov_induction, targets_of
from rsjax.risk.entropic import certainty_equivalent


class RODI(CountingEntropicAgent):
    """Model-based distributional optimism: an entropic backup after moving mass from the worst outcomes to the best.

    The mass moved is c/2, with c = bonus·√(2SL/n) and L = log(HSAK/δ). The rewards are learned too, so outcomes are
    ordered by r + V(s′), and the best is the highest reward followed by the best state.
    """

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        task, model = context.task, state.model()
        c = hoeffding_bonus(state, resolved(self.bonus), 2 * task.num_states * resolved(self.log_term))
        mass = jnp.where(state.visits() > 0, jnp.minimum(c / 2, 1), 1)
        highest_reward = jnp.asarray(task.step_range[1])

        def back_up(step: Index, value: jax.Array) -> Greedy:
            seen, best = model.at(step), highest_reward[step] + value.max()
            law = _move_mass(targets_of(task, step, seen, value), seen.weight, at_step(mass, step)[..., None], best)
            return greedy_maximum(task, step, certainty_equivalent(*law, aversion_of(context)))

        return Decision(markov_induction(task, back_up).policy)


def _move_mass(outcome: jax.Array, probs: Array, mass: jax.Array, best: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The outcomes and probabilities [S, A, C + 1] after `mass` has gone from the lowest outcomes to `best`."""
    order = jnp.argsort(outcome, -1)
    outcome = jnp.broadcast_to(jnp.take_along_axis(outcome, order, -1), probs.shape)
    probs = jnp.take_along_axis(probs, order.reshape((1,) * (3 - order.ndim) + order.shape), -1)
    kept = jnp.where(mass < 1, jnp.clip(running_total(probs) - mass, 0, probs), 0)
    return jnp.append(outcome, jnp.full_like(mass, best), -1), jnp.append(kept, mass, -1)
