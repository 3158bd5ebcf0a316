"""Many episodes of one policy at once, with exactly the distribution that they have when played one by one.

The episodes go through the horizon together. At each step those that are alike form a *group*: they have the same
state, and the same memory of the reward so far. One multinomial draw shares a group among its actions and outcomes, and
the parts join the next step's groups. So the work is at most that of playing each episode, and at most that of one
forward push, however many episodes there are.
"""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, Node, PyTree, Scalar, TooLargeError, static
from rsjax.core.numerics import at_step
from rsjax.core.xla.tuning import for_cpu, in_any_run
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.policies.table import CompactPolicy
from rsjax.mdp.reach import step_rewards
from rsjax.native.calls import Shape, call, typed
from rsjax.operators.binomial import Words, hashed, share, split, words_of
from rsjax.operators.cells import Counter, Rules
from rsjax.operators.push import every_rule

_MOST_GROUPS = 2**31 - 1
_DRAWS_AT_ONCE = {True: 2**10, False: 2**16}  # On a CPU, and on an accelerator.
_OUTCOME, _MARK, _START = range(3)  # With the step, these give each kind of draw its own key.


class _Memory(Node):
    """What tells the groups of one state apart: the level and, if the policy reads a counter, its mark."""

    top: Array  # [H]. At each step, the levels from this one on are one group.
    levels: int = static()
    by_level: bool = static()  # Whether the answer tells them apart too.
    counter: Counter | None = None
    origin: Array | None = None  # As in `Rules`.
    density: Scalar | None = None

    @property
    def marks(self) -> int:
        return 1 if self.counter is None else self.counter.marks.shape[1]


def leap(mdp: MDP, policy: TablePolicy, episodes: Scalar, key: jax.Array, by_level: bool) -> jax.Array:
    """[H, S, A, O, L]: how often each outcome occurs, `by_level` or else with L = 1. The policy reads the level."""
    levels = mdp.lattice.levels[-2] if by_level or not policy.is_markov else 1
    top: Array = np.full(mdp.horizon, levels - 1)
    if not by_level and levels > 1:  # No level falls, so those past the last column of every later table act alike.
        widths = np.concatenate([np.full(len(block), block.shape[2]) for block in policy.blocks])
        top = jax.lax.cummax(jnp.where(widths > 1, widths - 1 - policy.offset, 0), reverse=True).clip(0, levels - 1)
    return _leap(mdp, policy, _Memory(top, levels, by_level), episodes, key)


def leap_on_counter(
    mdp: MDP, counter: Counter, rules: Rules, episodes: Scalar, key: jax.Array, by_level: bool
) -> jax.Array:
    """`leap` for a policy that reads the true reward so far from a counter."""
    levels = mdp.lattice.levels[-2] if by_level else 1
    policy = TablePolicy((rules.table,), np.zeros(mdp.horizon, np.int32), mdp.num_actions)
    memory = _Memory(np.full(mdp.horizon, levels - 1), levels, by_level, counter, rules.origin, rules.density)
    return _leap(mdp, policy, memory, episodes, key)


def _leap(mdp: MDP, policy: TablePolicy, memory: _Memory, episodes: Scalar, key: jax.Array) -> jax.Array:
    if (groups := mdp.num_states * memory.marks * memory.levels) > _MOST_GROUPS:
        raise TooLargeError(
            f"drawing many episodes at once needs {groups:,} pairs of a state and a reward so far, and the limit is "
            f"{_MOST_GROUPS:,}. Set leap to false, to play them one by one."
        )
    compact = policy._as_compact() or CompactPolicy(policy.blocks, policy.offset)
    given = jax.lax.stop_gradient((mdp, policy, compact, memory, jnp.asarray(episodes, float), words_of(key)))
    return native.dispatch(_kernel, _definition, *given) if native.backend() == "native" else _definition(*given)


def _shape(mdp: MDP, memory: _Memory) -> tuple[int, ...]:
    return mdp.horizon, *mdp.probability.shape[1:], memory.levels if memory.by_level else 1


def _definition(
    mdp: MDP, policy: TablePolicy, _: CompactPolicy, memory: _Memory, episodes: jax.Array, words: Words
) -> jax.Array:
    counter, shape = memory.counter, (mdp.num_states, memory.marks, memory.levels)
    table = every_rule(policy, memory.levels) if counter is None else policy.blocks[0]
    rules, size = Rules(table, memory.origin, memory.density), int(np.prod(shape))
    branches = mdp.num_outcomes * (mdp.num_actions if policy.randomised else 1)
    batch = min(size, max(1, _DRAWS_AT_ONCE[for_cpu()] // branches))

    def move(step: Index, group: jax.Array, n: jax.Array, after: jax.Array, counts: jax.Array) -> PyTree:
        """Share out some groups of `n` episodes, and add the parts to the next step's groups and to the counts."""
        state, mark, level = (part[:, None] for part in jnp.unravel_index(group, shape))
        action, outcome = np.divmod(np.arange(branches), mdp.num_outcomes)
        if counter is None:
            choice = rules.at(step, state, level, level)
        else:
            choice = rules.at(step, state, mark, jnp.asarray(counter.marks)[step, mark])
        if policy.randomised:
            taken: PyTree = state, action, outcome
            chance = jnp.maximum(choice[:, 0, action], 0)
        else:
            taken, chance = (state, choice.astype(int), outcome), (choice >= 0) & (choice < mdp.num_actions)
        parts = split(hashed(words, step, _OUTCOME), group, n, chance * at_step(mdp.probability, step)[taken])
        counts = counts.at[step, *taken, level * memory.by_level].add(parts)
        state = at_step(mdp.next_state, step)[taken]
        level = jnp.minimum(level + at_step(mdp.shift, step)[taken], jnp.asarray(memory.top)[step + 1])
        if counter is None:
            return after.at[state, 0, level].add(parts), counts
        mark, up, *_ = counter.move(step, mark, step_rewards(mdp, step, False, taken))
        raised = share(hashed(words, step, _MARK), group[:, None], np.arange(branches), parts, up, 1 - up)
        return after.at[state, mark, level].add(parts - raised).at[state, mark + 1, level].add(raised), counts

    def advance(step: jax.Array, progress: PyTree) -> PyTree:
        groups = jnp.append(progress[0], 0)  # The last pads the list of those that are not empty.
        listed = jnp.flatnonzero(groups, size=size + batch, fill_value=size)

        def move_batch(now: PyTree) -> PyTree:
            group = jax.lax.dynamic_slice_in_dim(listed, now[0], batch)
            return now[0] + batch, *move(step, group, groups[group], *now[1:])

        first = 0, jnp.zeros(shape), progress[1]
        return jax.lax.while_loop(lambda now: in_any_run(listed[now[0]] < size), move_batch, first)[1:]

    start = split(hashed(words, 0, _START), jnp.zeros(1, int), episodes[None], jnp.asarray(mdp.start)[None])[0]
    first = jnp.zeros(shape).at[:, 0, 0].set(start), jnp.zeros(_shape(mdp, memory))
    return jax.lax.fori_loop(0, mdp.horizon, advance, first)[1]


def _kernel(
    mdp: MDP, policy: TablePolicy, compact: CompactPolicy, memory: _Memory, episodes: jax.Array, words: Words
) -> jax.Array:
    real, counter = jnp.result_type(float), memory.counter
    kind = real if policy.randomised else np.int8 if compact.heads[0].dtype == np.int8 else np.int32
    offset, *tables = typed(np.int32, compact.offset, compact.ends, compact.tails, mdp.next_state, mdp.shift)
    blocks = typed(kind, *(head.reshape(*head.shape[:2], -1) for head in compact.heads))
    worth = mdp.discount ** np.arange(mdp.horizon, dtype=np.float64)
    reads = None if counter is None else counter.marks, mdp.reward, worth, memory.origin, memory.density
    arrays = [offset, *typed(real, mdp.probability), *tables, *typed(real, mdp.start), *blocks]
    arrays += [jnp.stack(words), *typed(np.int32, memory.top), *typed(real, episodes, *reads)]
    exact, levels = bool(counter and counter.exact), np.int32(memory.levels)
    return call("leap", arrays, [Shape(_shape(mdp, memory), real)], levels=levels, exact=exact)[0]
