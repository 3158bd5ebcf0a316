"""The compiled program that advances one block of runs.

A block's layout depends on the problem and the agent alone, and no run reads another's arrays. So a run's numbers do
not depend on the other runs of its block.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.core.node import Leaf, Node
from rsjax.mdp import Policy
from rsjax.sweep import loop, monte_carlo
from rsjax.sweep.lanes import map_lanes

STOPS = 256
"""The most recorded episodes in one call."""


def compile_for(lowered: Any, platform: str) -> Any:
    """Compile a lowered program so that the barriers of `settle` hold.

    jaxlib 0.10 drops them on CPU before it fuses, which costs up to four times the time. Told to keep them, it refuses
    the few programs that have one in a very small loop, and those are compiled as usual.
    """
    if platform == "cpu" and jax.__version_info__ < (0, 11):
        try:
            return lowered.compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
        except jax.errors.JaxRuntimeError as error:
            if "opt-barrier" not in str(error):
                raise
    return lowered.compile()


class Lanes(Node):
    """The runs of a block: each leaf has a leading run axis. Keys are raw words."""

    setting: loop.Setting
    key: Leaf


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a program.

    Attributes:
        runs_last: Whether to compute with the run axis last. Arguments and results always have it first.
        rollouts: The episodes of one Monte Carlo score, or 0 where regret is exact.
    """

    runs_last: bool
    rollouts: int


def _key(lane: Lanes) -> jax.Array:
    return jax.random.wrap_key_data(lane.key, impl="threefry2x32")


def begin_one(shared: loop.Shared, lane: Lanes) -> loop.Carry:
    """One run's carry before the first episode."""
    return loop.begin(shared, lane.setting, _key(lane))


def play_one(common: tuple[loop.Shared, Leaf], run: tuple[Lanes, loop.Carry]) -> loop.Carry:
    """One run's carry after one more episode."""
    (shared, episode), (lane, carry) = common, run
    return loop.play_episode(shared, lane.setting, carry, _key(lane), episode)


def _policy_one(common: tuple[loop.Shared, Leaf], run: tuple[Lanes, loop.Carry]) -> Policy:
    (shared, episodes), (lane, carry) = common, run
    return loop.final_policy(shared, lane.setting, carry, _key(lane), episodes)


def score_one(rollouts: int, common: tuple[loop.Shared, Leaf], run: tuple[Lanes, loop.Carry]) -> dict[str, jax.Array]:
    """One run's Monte Carlo score."""
    (shared, episodes), (lane, _) = common, run
    key = loop.stream(_key(lane), loop.SCORE_STREAM, episodes)
    return monte_carlo.monte_carlo(shared.world, _policy_one(common, run), lane.setting.risk, key, rollouts)


def _map_first(function: Callable[[Any, Any], Any], shared: Any, lanes: Any) -> Any:
    if len(jax.tree.leaves(lanes)[0]) > 1:
        return jax.vmap(function, (None, 0))(shared, lanes)
    # Without vmap, slices stay slices and branches stay branches.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(shared, jax.tree.map(lambda x: x[0], lanes)))


@jax.jit(keep_unused=True)  # A carry that needs no argument would otherwise be made on the first device.
def begin(shared: loop.Shared, lanes: Lanes) -> loop.Carry:
    """The carry of every run before the first episode."""
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), _map_first(begin_one, shared, lanes))


@jax.jit
def final_policies(shared: loop.Shared, lanes: Lanes, carry: loop.Carry, episodes: Leaf) -> Policy:
    """The policy that each run hands over."""
    return _map_first(_policy_one, (shared, episodes), (lanes, carry))


@jax.jit(static_argnums=0)
def advance(
    layout: Layout, shared: loop.Shared, lanes: Lanes, carry: loop.Carry, bounds: Leaf, count: Leaf, scored: Leaf
) -> tuple[loop.Carry, dict[str, jax.Array]]:
    """Play from episode ``bounds[0]`` to ``bounds[count]``, and record at each bound after the first.

    Only the first `scored` bounds get a Monte Carlo score. Each record is [STOPS, 2, runs]: a value, and the rounding
    error to take off it. The bounds are data, so one program serves every length, stride and chunk.
    """
    width = len(lanes.key)
    enter, mapped, leave = _arrangement(layout, width)
    lanes, carry = jax.tree.map(enter, (lanes, carry))
    zero = enter(jnp.zeros(width))

    def play(episode: jax.Array, carry: loop.Carry) -> loop.Carry:
        return mapped(play_one, (shared, episode), (lanes, carry))

    def leg(index: jax.Array, progress: tuple[loop.Carry, Any]) -> tuple[loop.Carry, Any]:
        carry, records = progress
        carry = jax.lax.fori_loop(bounds[index], bounds[index + 1], play, carry)
        plain = carry.least | carry.latest
        if layout.rollouts:
            score = functools.partial(score_one, layout.rollouts)
            plain |= jax.lax.cond(
                index < scored,
                lambda: mapped(score, (shared, bounds[index + 1]), (lanes, carry)),
                lambda: dict.fromkeys(monte_carlo.NAMES, zero),
            )
        now = {name: jnp.stack([tally.total, tally.excess]) for name, tally in carry.summed.items()}
        now |= {name: jnp.stack([value, zero]) for name, value in plain.items()}
        return carry, {name: records[name].at[index].set(now[name].reshape(2, width)) for name in records}

    empty = {name: jnp.zeros((STOPS, 2, width)) for name in variables(layout, carry)}
    carry, records = jax.lax.fori_loop(jnp.int32(0), count, leg, (carry, empty))
    return jax.tree.map(leave, carry), records


def _arrangement(layout: Layout, width: int) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """How an array enters the loop over episodes, how a function is mapped over the runs there, and how it leaves."""
    if layout.runs_last:
        return lambda leaf: jnp.moveaxis(leaf, 0, -1), map_lanes, lambda leaf: jnp.moveaxis(leaf, -1, 0)
    if width == 1:  # If a lone run kept its axis within the loop, XLA would copy its state in every episode.
        return lambda leaf: leaf[0], lambda function, shared, run: function(shared, run), lambda leaf: leaf[None]
    return lambda leaf: leaf, _map_first, lambda leaf: leaf


def variables(layout: Layout, carry: loop.Carry) -> list[str]:
    """The names that a program records."""
    return [*carry.summed, *carry.least, *carry.latest, *(monte_carlo.NAMES if layout.rollouts else ())]
