"""The distributional Bellman operator on the augmented MDP (Definition 5.1).

The laws of step h are an array [S, Y, A, X]. Y = ``lattice.levels[h]`` counts the levels of the reward so far, and
X = N − Y + 1 the values of the reward-to-go: entry x is ``lattice.step * (sum(lattice.low[h:]) + x)``. Their size is
quadratic in the lattice, so use `evaluate` where the law of the whole return is enough.
"""

import jax
import jax.numpy as jnp

from rsjax.core.checks import check_count
from rsjax.core.errors import InputError, TooLargeError
from rsjax.core.memory import format_bytes, memory_budget
from rsjax.core.node import Leaf
from rsjax.core.numerics import float64_on_host
from rsjax.mdp import MDP, Policy
from rsjax.mdp.problem import ProblemLike, as_mdp
from rsjax.mdp.tabulate import tabulate
from rsjax.operators.outcomes import true_model, weighted_sum


@float64_on_host
def backup(problem: ProblemLike, step: int, following: Leaf = None, rule: Leaf = None) -> Leaf:
    """One application of the operator: f(x | s, y, a) = E[f′(x − r | s′, y + r, a′)], with a′ drawn from `rule`.

    It can be traced, and is linear in `following`. An action that its state does not have gets zeros.

    Args:
        problem: The model.
        step: h, from 0, as a Python int.
        following: The laws of step h + 1. None at the last step.
        rule: The decision rule of step h + 1: [S, Y] actions or [S, Y, A] probabilities. None at the last step.

    Returns:
        The laws of step h.
    """
    mdp = as_mdp(problem)
    step = check_count("step", step, at_least=0, at_most=mdp.horizon - 1)
    _check_size(mdp, range(step, step + 1))
    shape = _shape(mdp, step + 1)
    if step == mdp.horizon - 1 and following is None:
        return _backup(mdp, jnp.ones((*shape[:2], 1)), step)
    if getattr(following, "shape", None) != shape or getattr(rule, "shape", None) not in (shape[:2], shape[:3]):
        raise InputError(
            f"following has shape {getattr(following, 'shape', None)} and rule {getattr(rule, 'shape', None)}; "
            f"at step {step} they must be {shape}, and {shape[:2]} or {shape[:3]}."
        )
    return _backup(mdp, _mix(jnp.asarray(following), jnp.asarray(rule)), step)


@float64_on_host
def reward_to_go(problem: ProblemLike, policy: Policy) -> tuple[Leaf, ...]:
    """The laws of the reward-to-go under `policy` from every (state, level, action), by step. It can be traced."""
    mdp = as_mdp(problem)
    _check_size(mdp, range(mdp.horizon))
    return _reward_to_go(mdp, policy)


@jax.jit
def _reward_to_go(mdp: MDP, policy: Policy) -> tuple[jax.Array, ...]:
    table, laws = tabulate(mdp, policy), []
    mixed = jnp.ones((mdp.num_states, mdp.lattice.size, 1))
    for step in reversed(range(mdp.horizon)):
        laws.append(_backup(mdp, mixed, step))
        mixed = _mix(laws[-1], table.rule(range(step, step + 1), step, mdp.lattice.levels[step]))
    return tuple(reversed(laws))


def _mix(laws: jax.Array, rule: jax.Array) -> jax.Array:
    """[S, Y, X]: the laws with the action drawn from the rule."""
    weights = rule if rule.ndim == 3 else rule[..., None] == jnp.arange(laws.shape[2])
    return (weights[..., None] * laws).sum(2)


@jax.jit(static_argnums=2)
def _backup(mdp: MDP, mixed: jax.Array, step: int) -> jax.Array:
    _, levels, _, values = _shape(mdp, step)
    most = values - mixed.shape[2]
    padded = jnp.pad(mixed, [(0, 0), (0, 0), (most, most)])

    def shifted(state: jax.Array, shift: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(padded, (state, shift, most - shift), (1, levels, values))[0]

    return jnp.swapaxes(weighted_sum(true_model(mdp, step), shifted), 1, 2)


def _shape(mdp: MDP, step: int) -> tuple[int, int, int, int]:
    levels = mdp.lattice.levels[step]
    return mdp.num_states, levels, mdp.num_actions, mdp.lattice.size - levels + 1


def _check_size(mdp: MDP, steps: range) -> None:
    sizes = [
        8 * states * levels * actions * values for states, levels, actions, values in (_shape(mdp, h) for h in steps)
    ]
    if (needed := sum(sizes) + 2 * max(sizes)) > memory_budget():
        raise TooLargeError(
            f"the laws of the reward-to-go over {mdp.lattice.size:,} returns need {format_bytes(needed)}, and the "
            f"limit is {format_bytes(memory_budget())}. Use a coarser resolution, or call evaluate."
        )
