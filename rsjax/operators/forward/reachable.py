"""The forward push over only those (state, level) entries that some path reaches.

They are often a hundredth of all entries, and they depend on the MDP alone, so they are listed once, on the host.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, Node
from rsjax.core.numerics import at_step, at_step_on_host, scan_stage, stages
from rsjax.mdp import MDP, TablePolicy

_MOST_SUCCESSORS = 12 * 10**6


class Reachable(Node):
    """The entries of each step, by stage. A stage's lists are padded to one length E with entries that hold no mass."""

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
        """The law of the return."""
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
