"""Whether a policy is one: wherever it can get to, it must give a law over the actions that exist there.

What a table holds where no episode can get does not matter. So each check first looks for a flaw anywhere in the table,
which is quick, and follows the policy through the MDP only if it finds one.
"""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, InputError
from rsjax.core.numerics import at_step, at_step_on_host, once_on_host, resize, scan_stage
from rsjax.core.numerics.arrays import MOST_UNROLLED_TERMS
from rsjax.core.user_code import check_methods, is_array, outline
from rsjax.core.xla.branches import replace_if
from rsjax.mdp.environment import Environment
from rsjax.mdp.model import MDP
from rsjax.mdp.policies.budget import BudgetPolicy
from rsjax.mdp.policies.endless import EndlessPolicy
from rsjax.mdp.policies.grid import GridPolicy
from rsjax.mdp.policies.table import Policy, TablePolicy, column_of, step_tables
from rsjax.mdp.policies.tabulate import tabulate
from rsjax.mdp.policies.view import PolicyView

FLAWS = (
    "",
    "takes an action that its state does not have; choose among those that are allowed",
    "takes an action that does not exist; an action is a whole number from 0 to the number of actions less 1",
    "has action probabilities that do not sum to 1",
    "has a negative action probability",
    "has action probabilities that are NaN",
)
"""What is wrong with a policy, by the flaw's number. 0 is no flaw."""
_FORBIDDEN, _NO_SUCH_ACTION, _WRONG_SUM, _NEGATIVE, _NAN = np.arange(1, len(FLAWS), dtype=np.int32)
_SUM_TOLERANCE = 1e-4
_ROUNDING = 1e-6  # A probability that should be 0 may be this far from it.


def check_form(world: MDP | Environment, policy: Any) -> None:
    """Refuse, from shapes alone, what is not a policy for the steps, states and actions of `world`."""
    if not isinstance(policy, Policy):
        raise InputError(f"the policy is {outline(policy)}; wrap a table of actions in TablePolicy.markov.")
    if isinstance(policy, TablePolicy):
        _check_tables(world, jax.eval_shape(PolicyView.copy, policy) if isinstance(policy, PolicyView) else policy)
        return
    if isinstance(policy, BudgetPolicy | EndlessPolicy | GridPolicy) and isinstance(world, MDP):
        sizes = (policy.horizon, policy.num_states, policy.num_actions)
        wanted = (world.horizon, world.num_states, world.num_actions)
        if sizes[1:] != wanted[1:] or policy.horizon not in (world.horizon, np.inf):
            raise InputError(f"the policy is for (steps, states, actions) = {sizes}, and the MDP has {wanted}.")
        return
    check_methods(policy, Policy, ["action_probs"])

    def ask() -> None:
        seen = jnp.int32(0) if isinstance(world, MDP) else jnp.asarray(world.reset(jax.random.key(0))[0])
        check_answer(policy, policy.action_probs(jnp.int32(0), seen, jnp.zeros(())), world.num_actions)

    jax.eval_shape(ask)


def check_answer(policy: Policy, probs: Any, num_actions: int) -> None:
    """Require an answer of `action_probs` to have one number for each action."""
    if not is_array(probs) or np.shape(probs) != (num_actions,):
        raise InputError(
            f"{type(policy).__name__}.action_probs returned {outline(probs)}; it must return an array of "
            f"{num_actions} probabilities, one for each action."
        )


def _check_tables(world: MDP | Environment, policy: TablePolicy) -> None:
    shapes, tail = [np.shape(block) for block in policy.blocks], (policy.num_actions,) * policy.randomised
    if any(len(shape) < 3 or shape[1] != shapes[0][1] or shape[3:] != tail or 0 in shape for shape in shapes) or (
        np.shape(policy.offset) != (sum(shape[0] for shape in shapes),)
    ):
        raise InputError(
            f"the policy has tables of shapes {shapes} and offsets of shape {np.shape(policy.offset)}, which do not "
            "make one policy. Build it with TablePolicy.markov or from_levels, or take a single policy out of a batch."
        )
    sizes = (policy.horizon, shapes[0][1], policy.num_actions)
    if isinstance(world, MDP):
        wanted = (world.horizon, world.num_states, world.num_actions)
    else:
        seen = jax.eval_shape(lambda: jnp.asarray(world.reset(jax.random.key(0))[0]))
        if seen.shape or not jnp.issubdtype(seen.dtype, jnp.integer):
            raise InputError(
                f"a TablePolicy needs a state's index, and {type(world).__name__} shows {outline(seen)}; write a "
                "subclass of Policy."
            )
        wanted = (world.horizon, sizes[1], world.num_actions)
    if sizes[:2] != wanted[:2] or sizes[2] > wanted[2] or (policy.randomised and sizes != wanted):
        kind = type(world).__name__
        raise InputError(f"the policy is for (steps, states, actions) = {sizes}, and the {kind} has {wanted}.")


def flaws_of(choice: Array, allowed: Array, xp: Any = jnp) -> Array:
    """The number of the flaw in each action [...], or each law [..., A], where the actions `allowed` [..., A] exist."""
    if choice.ndim < allowed.ndim:
        action, count = choice.astype(np.int32), allowed.shape[-1]
        exists = xp.take_along_axis(allowed, action.clip(0, count - 1)[..., None], -1)[..., 0]
        return xp.where((action < 0) | (action >= count), _NO_SUCH_ACTION, _FORBIDDEN * ~exists)
    wrong = xp.where(choice < -_ROUNDING, _NEGATIVE, _FORBIDDEN * ((choice > _ROUNDING) & ~allowed))
    worst = xp.where(xp.isnan(choice), _NAN, wrong).max(-1)
    return xp.maximum(worst, _WRONG_SUM * (xp.abs(choice.sum(-1) - 1) > _SUM_TOLERANCE))


def reached_flaw(mdp: MDP, policy: Policy) -> jax.Array:
    """The number of the first flaw that `policy` meets with positive probability, or 0. It is for tracing."""
    if "_compact" in vars(policy):  # A kernel chose these actions, and the full table must stay unread.
        return jnp.int32(0)
    table = tabulate(mdp, policy.copy() if isinstance(policy, PolicyView) else policy)
    mdp, table = jax.lax.stop_gradient((mdp, table))
    spans, allowed = list(itertools.starmap(range, itertools.pairwise(table._firsts()))), jnp.asarray(mdp.allowed)
    suspect = jnp.asarray(False)
    for block, span in zip(table.blocks, spans, strict=True):
        rows = allowed if len(allowed) == 1 else allowed[span.start : span.stop]
        if table.randomised or mdp.num_actions > MOST_UNROLLED_TERMS:
            suspect |= flaws_of(jnp.asarray(block), rows[:, :, None]).any()
        else:  # A few comparisons vectorise, and a look-up does not.
            sound = (((block == action) & rows[:, :, action, None]) for action in range(mdp.num_actions))
            suspect |= ~functools.reduce(operator.or_, sound).all()

    def follow() -> jax.Array:
        position = jnp.asarray(mdp.start)[:, None] > 0, jnp.int32(0)
        for span in spans:
            seen = resize(position[0], 1 if table.is_markov else mdp.lattice.levels[span.stop])
            position = scan_stage(functools.partial(_advance, mdp, table, span), (seen, position[1]), span)[0]
        return position[1]

    return replace_if(suspect, follow, jnp.int32(0))


def _advance(mdp: MDP, table: TablePolicy, span: range, position: Any, step: Index) -> tuple[Any, None]:
    """From the [S, levels] that can be reached at `step`, and the first flaw so far, to those of the next step."""
    seen, flaw = position
    rule = table._rule(span, step, seen.shape[1])
    found = (seen * flaws_of(rule, at_step(mdp.allowed, step)[:, None])).max()
    state, level = jnp.arange(mdp.num_states)[:, None, None], jnp.arange(seen.shape[1])[:, None]
    action, taken = (jnp.arange(mdp.num_actions), rule > 0) if table.randomised else (rule[..., None] + 0, True)

    def spread(outcome: jax.Array, following: jax.Array) -> jax.Array:
        to, shift, chance = (
            at_step(x, step)[state, action, outcome] for x in (mdp.next_state, mdp.shift, mdp.probability)
        )
        moved = seen[..., None] & taken & (chance > 0)
        return following.at[to, level + shift * (not table.is_markov)].max(moved, mode="drop")

    following = jax.lax.fori_loop(0, mdp.num_outcomes, spread, jnp.zeros_like(seen))
    return (following, jnp.where(flaw > 0, flaw, found)), None


def check_policy(mdp: MDP, policy: Policy) -> TablePolicy:
    """`policy` as a table on the lattice of `mdp`. The first flaw that it can meet is refused. Neither is traced."""
    check_form(mdp, policy)
    table = once_on_host(tabulate)(mdp, policy.copy() if isinstance(policy, PolicyView) else policy)
    if is_flawless(mdp, table):
        return table
    seen, bottom, markov = np.asarray(mdp.start)[:, None] > 0, 0, table.is_markov
    for step, rule in enumerate(step_tables(table)):
        state, level = np.nonzero(seen)
        choice = rule[state, column_of(bottom + level, int(table.offset[step]), rule.shape[1])]
        entry, action = _taken(mdp, step, state, choice)
        to, shift, chance = (
            at_step_on_host(x, step)[state[entry], action] for x in (mdp.next_state, mdp.shift, mdp.probability)
        )
        levels = (level[entry, None] + shift * (not markov))[chance > 0]
        seen, bottom = np.zeros((mdp.num_states, np.ptp(levels) + 1), bool), bottom + int(levels.min())
        seen[to[chance > 0], levels - levels.min()] = True
    return table


def is_flawless(mdp: MDP, table: TablePolicy) -> bool:
    """Whether a table has no flaw anywhere, even where it cannot get to."""
    return all(_is_sound(rule, at_step_on_host(mdp.allowed, step)) for step, rule in enumerate(step_tables(table)))


def check_endless(mdp: MDP, policy: EndlessPolicy) -> None:
    """Refuse the first flaw that a policy with no last step can meet before a terminal state."""
    rules, seen, known = np.asarray(policy.rules), np.asarray(mdp.start) > 0, np.array(mdp.terminal)
    if all(_is_sound(rule[:, None], np.asarray(mdp.allowed).min(0)) for rule in rules):
        return
    for step in itertools.takewhile(lambda step: step < mdp.horizon, itertools.count()):
        if not len(state := np.flatnonzero(seen & ~known)):
            return
        known[state] = step >= len(rules) - 1 and mdp.stationary  # From here on, a state has nothing new to show.
        entry, action = _taken(mdp, step, state, rules[min(step, len(rules) - 1), state])
        to, chance = (at_step_on_host(x, step)[state[entry], action] for x in (mdp.next_state, mdp.probability))
        seen = np.bincount(to[chance > 0], minlength=mdp.num_states) > 0


def _taken(mdp: MDP, step: int, state: np.ndarray, choice: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row and the action of each pair that these states' choices can take. A flaw among them is refused."""
    flaws = flaws_of(choice, at_step_on_host(mdp.allowed, step)[state], np)
    for row in np.flatnonzero(flaws)[:1]:
        raise flaw_error(int(flaws[row]), step, mdp.labels.states[state[row]], choice[row], mdp.labels.actions)
    return np.nonzero(choice > 0) if choice.ndim == 2 else (np.arange(len(state)), choice + 0)


def _is_sound(rule: np.ndarray, allowed: np.ndarray) -> bool:
    """Whether a step's table has no flaw anywhere. A table of actions may have millions of columns."""
    if rule.ndim == 2:
        low, high = rule.min(1)[:, None], rule.max(1)[:, None]
        if low.min() < 0 or high.max() >= allowed.shape[1]:
            return False
        actions = np.arange(allowed.shape[1])
        gaps = (~allowed & (low <= actions) & (actions <= high)).any(1)
        rule, allowed = rule[gaps], allowed[gaps]
    return not flaws_of(rule, allowed[:, None], np).any()


def flaw_error(flaw: int, step: int, state: Any, choice: np.ndarray, actions: Any) -> InputError:
    """The error for a flaw in the action or the probabilities `choice`. `actions` are the ids of the actions."""
    if flaw == _FORBIDDEN and not choice.ndim:
        return InputError(
            f"at step {step} the policy takes action {actions[int(choice)]!r} in state {state!r}, an action that "
            "its state does not have; choose among mdp.allowed."
        )
    what = f"the probabilities {np.array2string(choice, threshold=12)}" if choice.ndim else f"action {choice}"
    return InputError(f"at step {step} in state {state!r} the policy gives {what}, so it {FLAWS[flaw]}.")
