"""The first episode of a run whose score cannot be trusted.

A compiled program cannot raise an error, so it notes the fault beside the run's tallies, and the host reports it.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents import Agent, Decision
from rsjax.agents.replan import learner_of
from rsjax.core import Array, Index, InputError, Node, Scalar
from rsjax.core.numerics import map_in_batches, member
from rsjax.core.user_code import is_array, is_built_in, outline
from rsjax.core.xla.branches import replace_if
from rsjax.mdp import MDP, Environment, Policy
from rsjax.mdp.policies.validity import FLAWS, check_form
from rsjax.referee import Optimum, Referee, Score

_TEXTS = [
    *(f"its policy {flaw}." for flaw in FLAWS),
    *(f"a policy in Decision.executed {flaw}." for flaw in FLAWS),
    *(f"its final policy, which it hands over before episode {{following:,}}, {flaw}." for flaw in FLAWS),
    "its Decision.choice is not the index of a policy of its menu.",
    "its Decision.repeated is true, and there is no earlier episode.",
    "the environment gave a reward that is not finite.",
    "its score is not finite. Either the law of the return does not sum to 1, since the policy or the MDP holds "
    "wrong probabilities, or the risk measure is not finite on that law. If the measure overflows, use float64.",
    "its regret is {regret:.6g}, which is further below 0 than rounding and the bounds on the optimum allow. The "
    "optimum or the score is wrong. If the risk measure or its planner is your own, check that they agree; otherwise "
    "this is a bug in rsjax.",
]
EXECUTED, FINAL = len(FLAWS), 2 * len(FLAWS)  # What is added to the number of a flaw in such a policy.
NO_SUCH_CHOICE, NOTHING_TO_REPEAT, REWARD_NOT_FINITE, NOT_FINITE, BELOW_ZERO = range(3 * len(FLAWS), len(_TEXTS))
BEATEN = -1  # A regret below 0 where the planner gave no upper bound. This alone is no error.
HISTORY_FULL = -2  # A transition that the agent had no room to keep. This is no error either.
COARSE = -3  # A score whose bracket stayed wide. It still holds, so nor is this.


class Fault(Node):
    """A run's first fault: its kind, which is 0 if there is none, its episode from 1, and that episode's regret."""

    kind: Array
    episode: Array
    regret: Array

    @classmethod
    def none(cls, shape: tuple[int, ...] = ()) -> Self:
        """No fault so far."""
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape))

    def then(self, kind: Index, episode: Index, regret: Scalar = 0.0) -> Self:
        """The first fault once this episode is counted. An error takes the place of a warning."""
        first = jnp.where(kind > 0, self.kind <= 0, (kind < 0) & (self.kind == 0))
        new = type(self)(*(jnp.asarray(x) for x in (kind, episode, regret)))
        return jax.tree.map(lambda new, old: jnp.where(first, new.astype(old.dtype), old), new, self)

    def earliest(self) -> int | None:
        """Among a vector of runs, the one with the earliest error or else the earliest warning, if there is any."""
        kind = np.asarray(self.kind)
        return int(np.lexsort((self.episode, kind < 0, kind == 0))[0]) if kind.any() else None

    def report(self, run: str) -> str:
        """Raise the error of one run with a fault, or return the text of its warning."""
        kind, episode, regret = int(self.kind), int(self.episode), float(self.regret)
        if kind == HISTORY_FULL:
            return (
                f"{run}, episode {episode:,}: its history is full. It keeps what it has, and leaves out "
                "all later transitions, which the results count as dropped_transitions. Raise the agent's capacity."
            )
        if kind == COARSE:
            return (
                f"{run}, episode {episode:,}: this policy's return has more detail than the referee's finest grid, so "
                "its regret is known to less than 2%. The results' regret_error holds all the same."
            )
        if kind != BEATEN:
            raise InputError(f"{run}, episode {episode:,}: {_TEXTS[kind].format(regret=regret, following=episode + 1)}")
        return (
            f"{run}, episode {episode:,}: its regret is {regret:.6g}. The planner of this measure gives no "
            "upper bound, and the agent has found a better policy, so regret is against a value below the optimum."
        )


def first_of(*kinds: Index) -> jax.Array:
    """The first of these kinds that is not 0."""
    kind = jnp.asarray(kinds[-1], jnp.int32)
    for earlier in reversed(kinds[:-1]):
        kind = jnp.where(earlier != 0, earlier, kind).astype(jnp.int32)
    return kind


def score_fault(score: Score, optimum: Optimum) -> jax.Array:
    """The kind of fault in an episode's score. A law whose mass is not 1 has the regret NaN."""
    kind = (score.regret < optimum.least_regret) * jnp.where(optimum.above < jnp.inf, BELOW_ZERO, BEATEN)
    kind = jnp.where(jnp.isfinite(score.regret), kind, NOT_FINITE)
    return kind if score.coarse is None else first_of(kind, COARSE * score.coarse)


def has_own_plan(agent: Agent) -> bool:
    """Whether the agent's policies come from the user's code. The library's tables are sound, and are not searched."""
    learner = learner_of(agent)
    return not all(
        is_built_in(method) for part in (agent, learner) for method in (part.plan, part.menu, part.final_policy)
    )


def check_decision(world: MDP | Environment, decision: Decision, has_menu: bool) -> None:
    """Refuse a decision whose shapes do not fit `world`."""
    check_form(world, decision.policy)
    if decision.executed is not None:
        check_stack(world, decision.executed, "Decision.executed")
    for name, kinds, wanted in [("choice", "iu", "whole number"), ("repeated", "biuf", "boolean")]:
        value = getattr(decision, name)
        if value is not None and not (is_array(value) and not np.ndim(value) and jnp.result_type(value).kind in kinds):
            raise InputError(f"Decision.{name} is {outline(value)}; it must be one {wanted}.")
    if decision.choice is not None and isinstance(world, MDP) and not has_menu:
        raise InputError("Decision.choice is an index into the agent's menu, and it has none; leave choice out.")


def check_stack(world: MDP | Environment, stack: Any, name: str) -> None:
    """Require policies for `world`, stacked on a leading axis."""
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(stack)}
    if not isinstance(stack, Policy) or len(lengths) != 1 or lengths & {(), (0,)}:
        raise InputError(
            f"{name} is {outline(stack)}; it must be one Policy whose every array has a leading axis of policies, as "
            "jax.vmap gives."
        )
    jax.eval_shape(lambda stack: check_form(world, member(stack, 0)), stack)


def decision_fault(referee: Referee, decision: Decision, menu_size: int, episode: Index) -> jax.Array:
    """The kind of the first fault in a decision."""

    def search() -> jax.Array:
        kinds = [referee.flaw(decision.policy)]
        if decision.executed is not None:
            flaw = jax.vmap(referee.flaw)(decision.executed).max()
            kinds.append((flaw > 0) * (EXECUTED + flaw))
        return first_of(*kinds)

    kinds = []
    if decision.choice is not None:
        kinds.append(NO_SUCH_CHOICE * ((decision.choice < 0) | (decision.choice >= menu_size)))
    if decision.repeated is None:
        return first_of(*kinds, search())
    repeated = jnp.asarray(decision.repeated, bool)
    found = search() if decision.executed is not None else replace_if(~repeated, search, jnp.int32(0))
    return first_of(*kinds, NOTHING_TO_REPEAT * (repeated & (episode == 0)), found)


@jax.jit
def menu_flaws(referee: Referee, menu: Policy) -> jax.Array:
    """The number of the flaw that each policy of a stack meets, or 0."""
    return map_in_batches(referee.flaw, (menu,), referee.score_entries)


def play_fault(flaws: jax.Array, returns: Array, base: int = 0) -> jax.Array:
    """The kind of fault in episodes of an environment, from the policy's flaw and the return of each."""
    return first_of((flaws.max() > 0) * (base + flaws.max()), REWARD_NOT_FINITE * ~jnp.isfinite(returns).all())
