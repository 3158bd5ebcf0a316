"""Choosing the marks of a counter. They decide how narrow a score's bracket is, and never whether it holds."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, is_traced
from rsjax.core.numerics import at_step_on_host
from rsjax.mdp import MDP, Policy
from rsjax.operators.host_push import Push

STRIDES = (64, 32, 16, 8, 4, 1)  # A score is first tried on every 64th mark.
PILOTS = 33
_BEYOND = np.array([0.03, 0.07, 0.15, 0.3, 0.6, 1.2, 3, 10])  # Marks outside the pilots' range, in widths of it.
_MOST_SUMS, _MOST_LISTED_ENTRIES = 8192, 2 * 10**7
_MOST_EVEN_MARKS, _GROWTH = 512, 0.16  # Of the coarsest counter. Beyond its even marks, each gap grows by this share.
_MOST_CELLS, _MOST_MARKS = 5 * 10**6, 2 * 10**7  # Of a finer counter: (state, mark) and (step, mark).


def every_sum(mdp: MDP) -> np.ndarray | None:
    """[H + 1, K]: every reward so far that some policy can have at each step, if they are few."""
    state = np.flatnonzero(mdp.start)
    so_far, sums = np.zeros(len(state)), [np.zeros(1)]
    most = min(_MOST_SUMS, _MOST_LISTED_ENTRIES // (mdp.horizon * mdp.num_states))
    for step in range(mdp.horizon):
        if len(state) * mdp.num_actions * mdp.num_outcomes > _MOST_LISTED_ENTRIES:
            return None
        possible = at_step_on_host(mdp.probability, step)[state] > 0
        totals = (so_far[:, None, None] + mdp.discount**step * mdp._rewards_at(step)[state])[possible]
        values, place = np.unique(totals, return_inverse=True)
        new = np.append(True, np.diff(values) > 1e-13 * np.abs(values[1:]))
        sums.append(values[new])
        if len(sums[-1]) > most:
            return None
        pairs = np.unique(
            (np.cumsum(new) - 1)[place] * mdp.num_states + at_step_on_host(mdp.next_state, step)[state][possible]
        )
        so_far, state = sums[-1][pairs // mdp.num_states], pairs % mdp.num_states
    width = _rounded_up(max(2, *map(len, sums)))
    return np.array([np.pad(values, (0, width - len(values)), "edge") for values in sums])


def usual_range(mdp: MDP, policy: Policy) -> np.ndarray:
    """[H + 1, 2]: the 5% and the 95% quantile of the reward so far, in the episodes that are still going on."""
    push, ends = Push(mdp, policy, effort=0.02), np.zeros((mdp.horizon + 1, 2))

    def note(step: int) -> None:
        order = np.argsort(push.points.so_far)
        if len(mass := push.points.mass[order].cumsum()):
            ends[step:] = push.points.so_far[order][np.searchsorted(mass, mass[-1] * np.array([0.05, 0.95]))]

    step = -1
    for step in push:
        note(step)
    note(step + 1)
    return ends


def spaced_marks(mdp: MDP, usual: np.ndarray, widest: np.ndarray, spacing: float) -> tuple[np.ndarray, tuple[int, ...]]:
    """[H + 1, K] marks, and the strides at which to try them.

    At the first stride they are `spacing` apart within the `usual` range of each step, and ever further apart out to
    the `widest`. Where episodes can end early, every step has the same marks, so that an ended episode keeps its own.
    """
    if is_traced(mdp) or np.any(mdp.terminal):
        usual, widest = (np.broadcast_to([ends.min(), ends.max()], ends.shape) for ends in (usual, widest))
    spacing = max(spacing, np.ptp(usual, axis=1).max() / _MOST_EVEN_MARKS, 1e-6 * np.abs(usual).max())
    first = spacing * np.floor(usual[:, :1] / spacing)
    even = math.ceil(np.ptp(usual, axis=1).max() / spacing) + 1
    reach = np.array([(first - widest[:, :1]).max(), (widest[:, 1:] - first).max() - even * spacing]).clip(0)
    left, right = np.ceil(np.log1p(_GROWTH * reach / spacing) / _GROWTH).astype(int).tolist()
    count = _rounded_up(left + even + right)
    most = min(_MOST_CELLS / mdp.num_states, _MOST_MARKS / mdp.horizon)
    finest = min(stride for stride in STRIDES if stride == STRIDES[0] or count * STRIDES[0] / stride <= most)
    place = np.arange(count * STRIDES[0] // finest + 1) * finest / STRIDES[0] - left
    beyond = place - (within := place.clip(0, count - left - right))
    marks = first + spacing * (within + np.sign(beyond) * np.expm1(_GROWTH * np.abs(beyond)) / _GROWTH)
    marks[0] = 0
    return marks, tuple(stride // finest for stride in STRIDES if stride >= finest)


def own_marks(so_far: Array, between: int, static: Array) -> jax.Array:
    """[H + 1, N] marks where one policy's episodes go, from the rewards so far [PILOTS, H + 1] of some of them.

    Each eighth of these episodes gets `between` even gaps, so the policy is told its reward so far on its own scale,
    however far that is from the best policy's. A sum that many episodes share is a mark.
    """
    knots = jnp.sort(so_far.T, stable=False)[:, :: PILOTS // 8]
    inner = knots[:, :-1, None] + jnp.diff(knots)[..., None] * (np.arange(between) / between)
    first, last = knots[:, :1], knots[:, -1:]
    beyond = jnp.maximum(last - first, 1e-4 * jnp.abs(last)) * _BEYOND
    marks = jnp.hstack([first - beyond[:, ::-1], inner.reshape(len(knots), -1), last, last + beyond])
    return marks.clip(static[:, :1], static[:, -1:])


def _rounded_up(count: int) -> int:
    """Similar problems then have the same shapes, and share one compiled program."""
    return count + -count % (1 << max(count.bit_length() - 2, 0))
