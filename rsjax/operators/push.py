"""The forward push in JAX: the exact distribution of a policy's return on the lattice.

It has three forms, of which `prepare_push` picks the fastest: by dense transitions, by sparse outcomes, and over only
the (state, level) entries that some path reaches. In one step, an occupancy is [S, levels], and a rule is [S, levels]
actions or [S, levels, A] probabilities.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, Node, PyTree, check_shapes, is_traced
from rsjax.core.numerics import add_up, at_step, at_step_on_host, matmul, resize, scan_stage, stages, total
from rsjax.core.numerics.arrays import MOST_UNROLLED_TERMS
from rsjax.core.xla.tuning import materialise
from rsjax.mdp import MDP, Policy, TablePolicy, tabulate
from rsjax.mdp.policies.table import CompactPolicy, action_dtype
from rsjax.native import calls

# A scattered addition costs about as much as this many multiply-adds in a matrix product.
_SCATTER_COST = 48
_MOST_DENSE_SHIFTS = 32
_ENTRY_COST = 8  # Scattering one entry costs about as much as adding this many as part of a row.
_MOST_SUCCESSORS = 12 * 10**6


def forward_push(mdp: MDP, policy: Policy, prepared: PyTree = None) -> jax.Array:
    """The probability of each of the lattice's N returns under `policy`.

    The occupancy of (state, reward so far) starts at d₀(s, 0) = start(s), and moves forward by

        d_{h+1}(s′, y + r) = Σ d_h(s, y) · π_h(a | s, y) · P_h(s′, r | s, a).

    Mass that takes an action which its state does not have is lost. `rsjax.evaluate` is the same with checks and units.

    Args:
        mdp: The model.
        policy: Any policy.
        prepared: The answer of `prepare_push`, which makes a loop over many policies faster.
    """
    table = tabulate(mdp, policy)
    check_shapes(mdp, probability=(mdp.probability, "T S A O"), start=(mdp.start, "S"), offset=(table.offset, "H"))
    compact = table._as_compact()
    if compact is None or not (prepared is None or isinstance(prepared, Reachable)) or not native.serves(mdp):
        return _definition(mdp, table, prepared)
    forms = lambda mdp, _, compact: calls.push(mdp, compact), lambda mdp, table, _: _definition(mdp, table, None)
    return native.dispatch(*forms, mdp, table, compact)


def prepare_push(mdp: MDP) -> PyTree:
    """The arrays with which `forward_push` is fastest on this MDP, as a pytree. Make them outside a loop over policies.

    A dense MDP gets its transition matrix, so that a step is a matrix product. A sparse one gets the lists of the
    (state, reward so far) pairs that can occur, unless the native kernel will find those by itself.
    """
    dense_work = mdp.num_actions * mdp.num_states * mdp.lattice.span
    if dense_work <= _SCATTER_COST * mdp.num_outcomes and mdp.lattice.span <= _MOST_DENSE_SHIFTS:
        return _dense_transitions(mdp)
    return None if is_traced(mdp) or native.serves(mdp) else Reachable.of(mdp)


def _dense_transitions(mdp: MDP) -> Array | tuple[np.ndarray, np.ndarray]:
    """The transitions [T, S, A, S, M] or, if next state and reward are independent, the pair of their distributions."""
    if is_traced(mdp):
        return mdp.joint()
    joint = np.zeros((*mdp.shift.shape[:3], mdp.num_states, mdp.lattice.span))  # In NumPy, so nothing is compiled.
    np.add.at(joint, (*np.indices(mdp.shift.shape, sparse=True)[:3], mdp.next_state, mdp.shift), mdp.probability)
    moves, pays = joint.sum(-1), joint.sum(-2)
    independent = np.allclose(moves[..., None] * pays[..., None, :], joint, rtol=1e-13, atol=0)
    return (moves, pays) if independent else joint


def _definition(mdp: MDP, table: TablePolicy, prepared: PyTree) -> jax.Array:
    if isinstance(prepared, Reachable):
        return prepared.push(mdp, table)

    def advance(stage: range, occupancy: jax.Array, step: Index) -> tuple[jax.Array, None]:
        rule, levels = table._rule(stage, step, occupancy.shape[1]), mdp.lattice.levels[stage.stop]
        if prepared is None:
            return _push_sparse(mdp, step, rule, occupancy, levels), None
        now = jax.tree.map(lambda part: at_step(part, step), prepared)
        push = _push_independent if isinstance(now, tuple) else _push_dense
        return push(now, _by_pair(rule, occupancy, mdp.num_actions), levels), None

    occupancy = jnp.asarray(mdp.start)[:, None]
    for stage in table._stages():
        occupancy = occupancy if len(stage) == 1 else resize(occupancy, mdp.lattice.levels[stage.stop])
        occupancy = scan_stage(functools.partial(advance, stage), occupancy, stage)[0]
    return total(occupancy)


def _push_dense(transitions: PyTree, weights: jax.Array, levels: int) -> jax.Array:
    """The next occupancy, from the transitions [S, A, S, M] and the `weights` of `_by_pair`."""
    states, actions, _, span = transitions.shape
    flat = transitions.reshape(states * actions, states, span)
    if len(flat) <= MOST_UNROLLED_TERMS and len(flat) * span <= 2 * MOST_UNROLLED_TERMS:
        windows = enumerate(_shifted(weights, span, levels))
        return materialise(add_up(matmul(flat[:, :, shift].T, window) for shift, window in windows))
    moved = materialise(matmul(flat.reshape(len(flat), -1).T, weights)).reshape(states, span, -1)
    return add_up(resize(moved[:, shift], levels, before=shift) for shift in range(min(span, levels)))


def _push_independent(transitions: PyTree, weights: jax.Array, levels: int) -> jax.Array:
    """The same from independent distributions of the next state [S, A, S] and of the reward [S, A, M]."""
    moves, pays = transitions
    windows = enumerate(_shifted(weights, pays.shape[-1], levels))
    paid = materialise(add_up(pays[:, :, shift].reshape(-1, 1) * window for shift, window in windows))
    return materialise(matmul(moves.reshape(-1, len(moves)).T, paid))


def _by_pair(rule: jax.Array, occupancy: jax.Array, actions: int) -> jax.Array:
    """The occupancy of (state, action, level), as [S·A, levels]."""
    chosen = rule[:, None] == jnp.arange(actions)[:, None] if rule.ndim == 2 else jnp.swapaxes(rule, 1, 2)
    return (occupancy[:, None] * chosen).reshape(-1, occupancy.shape[1])


def _shifted(weights: jax.Array, span: int, levels: int) -> list[jax.Array]:
    """`weights` moved right by each shift."""
    padded = materialise(resize(materialise(weights), levels + span - 1, before=span - 1))
    return [padded[:, span - 1 - shift :][:, :levels] for shift in range(span)]


def _push_sparse(mdp: MDP, step: Index, rule: jax.Array, occupancy: jax.Array, levels: int) -> jax.Array:
    """The next occupancy, from the step's [S, A, O] outcomes."""
    next_state, shift, probability = (at_step(array, step) for array in (mdp.next_state, mdp.shift, mdp.probability))
    (states, actions, outcomes), width = probability.shape, occupancy.shape[1]
    if rule.ndim == 2 and (actions > _ENTRY_COST or width < _ENTRY_COST * actions):
        state, level = jnp.arange(states)[:, None], jnp.arange(width)

        def add_entries(outcome: jax.Array, moved: jax.Array) -> jax.Array:
            where = state, rule, outcome
            return moved.at[next_state[where], level + shift[where]].add(occupancy * probability[where], mode="drop")

        return jax.lax.fori_loop(0, outcomes, add_entries, jnp.zeros((states, levels), occupancy.dtype))

    weights = materialise(_by_pair(rule, occupancy, actions))
    numbers = jax.lax.ScatterDimensionNumbers((1,), (0,), (0, 1))

    def add_rows(outcome: jax.Array, moved: jax.Array) -> jax.Array:
        targets = jnp.stack([next_state[..., outcome].ravel(), shift[..., outcome].ravel()], -1)
        rows = weights * probability[..., outcome].reshape(-1, 1)
        return jax.lax.scatter_add(moved, targets, rows, numbers, mode="clip")

    # No shift reaches `levels`, so every row fits.
    return jax.lax.fori_loop(0, outcomes, add_rows, jnp.zeros((states, levels + width), occupancy.dtype))[:, :levels]


class Reachable(Node):
    """The entries that some path reaches at each step. They are often a hundredth of all, and are listed on the host.

    A stage's lists are padded to one length E with entries that hold no mass.
    """

    state: tuple[Array, ...]  # For each stage, [steps, E].
    level: tuple[Array, ...]  # For each stage, [steps, E].
    # For each stage, [steps, E, A, O]: the entry of the next step to which an outcome leads. After the last step an
    # entry is a level.
    successor: tuple[Array, ...]

    @classmethod
    def of(cls, mdp: MDP) -> Self | None:
        """The lists for a concrete MDP, or None if they would take more than about 100 MB."""
        size, steps, listed = mdp.lattice.size, [], 0
        state, level = np.arange(mdp.num_states), np.zeros(mdp.num_states, int)
        for step in range(mdp.horizon):
            if (listed := listed + len(state) * mdp.num_actions * mdp.num_outcomes) > _MOST_SUCCESSORS:
                return None
            to, shift, chance = (at_step_on_host(x, step)[state] for x in (mdp.next_state, mdp.shift, mdp.probability))
            possible = (chance > 0) & ((np.asarray(mdp.start) > 0)[:, None, None] if step == 0 else True)
            levels = np.where(possible, level[:, None, None] + shift, 0)
            codes, reached = possible * to.astype(int) * size + levels, np.zeros(mdp.num_states * size, bool)
            reached[codes] = True
            successor = levels if step == mdp.horizon - 1 else np.cumsum(reached, dtype=np.int32)[codes] - 1
            steps.append((state, level, successor.astype(np.int32)))
            state, level = np.divmod(np.flatnonzero(reached), size)

        def stack(stage: range) -> list[np.ndarray]:
            # Rounding the length up lets similar problems share one compiled program.
            length = max(len(entries[0]) for entries in steps[stage.start : stage.stop + 1])
            length += -length % (1 << max(length.bit_length() - 3, 0))
            return [
                np.stack([np.pad(a, [(0, length - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in arrays]).astype(np.int32)
                for arrays in zip(*steps[stage.start : stage.stop], strict=True)
            ]

        return cls(*zip(*map(stack, _stages(mdp.horizon)), strict=True))

    def push(self, mdp: MDP, policy: TablePolicy) -> jax.Array:
        """The distribution of the return."""
        own, mass = _stages(mdp.horizon), jnp.asarray(mdp.start)
        for stage in stages(mdp.horizon, [part.start for part in (*own, *policy._stages())]):
            index = next(index for index, part in enumerate(own) if stage.start in part)
            mass = self._cross(mdp, policy, stage, index, own[index].start, mass)
        return mass

    def _cross(self, mdp: MDP, policy: TablePolicy, stage: range, index: int, first: int, mass: jax.Array) -> jax.Array:
        lists = [jnp.asarray(arrays[index]) for arrays in (self.state, self.level, self.successor)]
        length = lists[0].shape[1]

        def advance(mass: jax.Array, step: Index) -> tuple[jax.Array, None]:
            state, level = lists[0][step - first], lists[1][step - first]
            choice, probability = policy._lookup(stage, step, state, level), at_step(mdp.probability, step)
            if policy.randomised:
                to, moved = lists[2][step - first], (mass[:, None] * choice)[..., None] * probability[state]
            else:
                to, moved = lists[2][step - first, jnp.arange(length), choice], probability[state, choice]
                moved = jnp.where((choice >= 0) & (choice < mdp.num_actions), mass, 0)[:, None] * moved
            following = jnp.zeros(mdp.lattice.size if stage.stop == mdp.horizon else length, mass.dtype)
            return following.at[to].add(moved, mode="promise_in_bounds", wrap_negative_indices=False), None

        return scan_stage(advance, jnp.pad(mass, (0, max(length - len(mass), 0)))[:length], stage)[0]


def _stages(horizon: int) -> list[range]:
    """The last step is a stage of its own, since it leads to levels and not to entries."""
    return stages(horizon, [horizon - 1])


def onward_distributions(mdp: MDP, policy: TablePolicy, state: Array, level: Array, wanted: Array) -> jax.Array:
    """[H, starts, N]: at each step h, the distributions of the sum of the shifts from step h + 1 on.

    Each takes one push of an occupancy [S, N], so the memory is linear in the number of returns.

    Args:
        mdp: The model.
        policy: A table on its lattice.
        state: [H, starts], the states at step h + 1.
        level: [H, starts], the levels there.
        wanted: [H, starts]. The others cost nothing, and get zeros.
    """
    check_shapes(mdp, state=(state, "H starts"), level=(level, "H starts"), wanted=(wanted, "H starts"))
    if policy.randomised or not native.serves(mdp):
        return _onward_by_pushes(mdp, policy, state, level, wanted)
    return native.dispatch(_onward_by_kernel, _onward_by_pushes, mdp, policy, state, level, wanted)


def every_rule(policy: TablePolicy, levels: int) -> jax.Array:
    """The decision rules of all the steps: [H, S, levels] actions or [H, S, levels, A] probabilities."""
    parts = [jax.vmap(lambda h, s=stage: policy._rule(s, h, levels))(jnp.asarray(stage)) for stage in policy._stages()]
    return jnp.concatenate(parts)


def _onward_by_pushes(mdp: MDP, policy: TablePolicy, state: Array, level: Array, wanted: Array) -> jax.Array:
    size = mdp.lattice.size
    rules = every_rule(policy, size)

    def advance(step: Index, occupancy: jax.Array) -> jax.Array:
        return _push_sparse(mdp, step, rules[step], occupancy, size)

    def push(start: tuple[jax.Array, ...]) -> jax.Array:
        step, state, level, wanted = start
        occupancy = jnp.zeros((mdp.num_states, size)).at[state, level].set(wanted * 1.0)
        occupancy = jax.lax.fori_loop(jnp.where(wanted, step + 1, mdp.horizon), mdp.horizon, advance, occupancy)
        return jax.lax.dynamic_slice_in_dim(resize(total(occupancy), 2 * size), level, size)

    steps = np.indices(state.shape, np.int32)[0]
    found = jax.lax.map(push, tuple(jnp.ravel(array) for array in (steps, state, level, wanted)))
    return found.reshape(*state.shape, size)


def _onward_by_kernel(mdp: MDP, policy: TablePolicy, state: Array, level: Array, wanted: Array) -> jax.Array:
    """The same distributions from the kernel of `forward_push`, which always begins at step 0 and level 0.

    The model gets one more action, which stays in its state and pays nothing, and the policy a first column that takes
    it. Offsets hold a push in that column up to its step, and then add its level. So all pushes share the tables.
    """

    def with_waiting(table: Array, entry: Array | int) -> jax.Array:
        return jnp.concatenate([table, jnp.broadcast_to(entry, table[:, :, :1].shape).astype(table.dtype)], 2)

    world = mdp._with(
        next_state=with_waiting(mdp.next_state, np.arange(mdp.num_states)[:, None, None]),
        shift=with_waiting(mdp.shift, 0),
        probability=with_waiting(mdp.probability, np.arange(mdp.num_outcomes) == 0),
    )
    # A level before a table's first column takes that column's action, so copies of it keep such levels from waiting.
    margin, dtype = 0 if policy.is_markov else mdp.lattice.levels[-2], action_dtype(mdp.num_actions + 1)
    heads = tuple(
        jnp.concatenate(
            [jnp.full(block[..., :1].shape, mdp.num_actions, dtype), block[..., :1].repeat(margin, 2), block], 2
        )
        for block in policy.blocks
    )

    def push(step: Array, state: Array, level: Array, wanted: Array) -> jax.Array:
        moving = 1 + margin + jnp.maximum(policy.offset + level, -margin)
        offset = jnp.where(jnp.arange(mdp.horizon) > step, moving, 0)
        start = wanted & (jnp.arange(mdp.num_states) == state)
        return calls.push(world._with(start=start), CompactPolicy(heads, offset))

    return jax.vmap(jax.vmap(push, (None, 0, 0, 0)))(jnp.arange(mdp.horizon), state, level, wanted)
