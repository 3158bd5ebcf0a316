"""Backward induction over (state, position), and the best threshold. Learners and planners share them.

The position is the level of the reward so far less that of a threshold, so a step adds its shift to it, and one table
serves every threshold. Each step computes a window of positions. Outside it, values go on along straight lines.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, Node, PyTree, Scalar, check_number, check_shapes, static
from rsjax.core.numerics import add_up, backward, first_maximum, first_minimum, matmul, resize
from rsjax.core.xla.tuning import materialise
from rsjax.mdp import MDP, TablePolicy, Task, action_dtype
from rsjax.mdp.policies.table import with_offset


class Induction(Node):
    """What backward induction finds, for every threshold at once.

    A threshold is given by its level: its index among the lattice's returns. A shortfall is in points of the
    lattice: multiply it by ``lattice.step`` for reward units. On true rewards the points are those of the policy's
    own grid.

    Attributes:
        expected: The least expected shortfall from the start. Entry i is for the threshold i points below the highest.
        policy: The greedy policy for the threshold of level 0.
        first: The position at the start under the highest threshold, which is minus its level.
        q: Q for each block of the policy, [steps, S, A, columns]. It costs nothing in a compiled program that does
            not read it.
    """

    expected: Array
    policy: TablePolicy
    first: int = static()
    q: tuple[jax.Array, ...] | None = None

    def greedy(self, threshold: Scalar) -> TablePolicy:
        """The greedy policy for the threshold of this level."""
        return with_offset(self.policy, self.policy.offset - threshold)

    def cvar(self, tau: Scalar) -> jax.Array:
        """The estimate of the optimal CVaR, in reward units: the maximum over b of b − shortfall(b) / tau."""
        lattice = self.policy.lattice
        assert lattice is not None
        return lattice.lowest + lattice.step * maximise_threshold(self.expected, self.first, tau)[0]


def best_threshold(shortfall: Induction, tau: Scalar) -> jax.Array:
    """The level of the threshold b that maximises b − shortfall(b) / tau. Of thresholds that tie, it is the largest.

    This is b_k of Algorithm 10. The maximum is the optimal CVaR, since the CVaR of a return Z is the maximum over b of
    b − E[(b − Z)⁺] / tau (Rockafellar and Uryasev, 2000).
    """
    check_shapes(None, expected=(shortfall.expected, "thresholds"), tau=(jnp.asarray(tau), ""))
    check_number("tau", tau, above=0, at_most=1, batch=True)
    return maximise_threshold(shortfall.expected, shortfall.first, tau)[1]


def maximise_threshold(expected: Array, first: Index, tau: Scalar) -> tuple[jax.Array, jax.Array]:
    """The maximum of level − expected / tau, and the level that attains it."""
    below, scaled = jnp.arange(len(expected)), expected / tau
    index = materialise(first_maximum(materialise(-below - scaled))[1])
    return (-first - below - scaled).max(), jnp.asarray(-first - index, jnp.int32)


@dataclasses.dataclass(frozen=True)
class StageWindows:
    """The positions that are computed. The steps of a stage share one width, so that they can be scanned."""

    first: tuple[int, ...]  # The first position of each step, and of the values after the last step.
    widths: dict[range, int]  # The number of positions at each step of each stage, in the order of the stages.
    start: int  # The first of the positions at which an episode can begin.
    starts: int  # The number of those.

    def offset(self) -> np.ndarray:
        """The offset of the greedy policy for the threshold of level 0."""
        return -np.array(self.first[:-1], np.int32)

    def at_start(self, values: jax.Array) -> jax.Array:
        """The columns of the first step's values at which an episode can begin."""
        return values[..., self.start - self.first[0] :][..., : self.starts]


class Greedy(NamedTuple):
    """One step's V [S, width], its greedy actions [S, width] and its Q [S, A, width]. A Markov step has no width."""

    value: PyTree
    action: jax.Array
    q: jax.Array


def greedy_minimum(q: jax.Array, allowed: jax.Array, scale: Scalar = 1.0, floor: float | None = None) -> Greedy:
    """Minimise Q [..., A, width] over the actions that exist, with ties to the lowest, and raise V to `floor`."""
    q = materialise(jnp.where(allowed[..., None], q, jnp.inf))
    least, action = first_minimum(q, axis=q.ndim - 2, scale=scale)
    value = least if floor is None else jnp.maximum(least, floor)
    return Greedy(*materialise((value, action.astype(action_dtype(q.shape[-2])))), q)


def run_induction(
    problem: Task | MDP,
    window: StageWindows,
    last: PyTree,
    back_up: Callable[[Index, PyTree, int], Greedy],
    slopes: tuple[Scalar | None, Scalar | None],
) -> Induction:
    """Run backward induction on an MDP or a task.

    Args:
        problem: It gives the sizes, the lattice and the distribution of the first state.
        window: The positions to compute.
        last: The values after the last step, [S, columns]. Of a tuple, the first gives `expected`.
        back_up: From (step, the next values, width) to the step's choice. Column u + shift of the next values follows
            column u of this step.
        slopes: How the values go on before and after their columns. None stands for a slope of 0 on the left, and for
            values of 0 on the right.
    """
    moves, spans = -np.diff(window.first), np.diff(problem.lattice.levels)

    def enter(values: PyTree, stage: range) -> PyTree:
        """Within a scan the values keep one width, which must hold both this stage's columns and the next one's."""
        if len(stage) == 1:
            return values
        return jax.tree.map(lambda value: _extend(value, 0, max(window.widths[stage], value.shape[1]), slopes), values)

    def step_back(values: PyTree, step: Index, stage: range) -> tuple[PyTree, PyTree]:
        width, steps = window.widths[stage], slice(stage.start, stage.stop)
        least, most, reach = int(moves[steps].min()), int(moves[steps].max()), width + int(spans[steps].max())

        def align(value: jax.Array) -> jax.Array:
            value = _extend(value, least, reach + most - least, slopes)
            if least == most:
                return value
            return jax.lax.dynamic_slice_in_dim(value, jnp.asarray(moves - least)[step], reach, 1)

        value, action, q = back_up(step, jax.tree.map(align, values), width)
        if len(stage) > 1:
            value = jax.tree.map(lambda new, old: _extend(new, 0, old.shape[1], slopes), value, values)
        return value, (action, q)

    values, outputs = backward(step_back, last, list(window.widths), enter)
    blocks, q = zip(*outputs, strict=True)
    expected = matmul(jnp.asarray(problem.start)[None], window.at_start(jax.tree.leaves(values)[0]))[0]
    policy = TablePolicy(blocks, window.offset(), problem.num_actions, problem.lattice)
    return Induction(expected, policy, window.start, q)


def _extend(values: jax.Array, start: int, width: int, slopes: tuple[Scalar | None, Scalar | None]) -> jax.Array:
    """Columns `start` to ``start + width`` of `values`, which go on either side as `slopes` say."""
    (left, right), size, end = slopes, values.shape[1], start + width
    parts = [values[:, max(start, 0) : max(end, 0)]]
    if start < 0:
        parts.insert(0, values[:, :1] + (0 if left is None else left) * jnp.arange(start, min(end, 0)))
    if end > size and right is not None:
        parts.append(values[:, -1:] + right * (1 + jnp.arange(max(start - size, 0), end - size)))
    return resize(jnp.concatenate(parts, 1), width)


def of_action(q: Array, action: jax.Array) -> jax.Array:
    """The entries of Q [S, A, ...] at `action` [S, ...]."""
    return materialise(add_up(jnp.where(action == index, q[:, index], 0) for index in range(q.shape[1])))
