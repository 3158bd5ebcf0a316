"""One run's episodes, as pure functions. `simulate` and the batched driver both call these."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Agent, Audit, Context, Decision, Task, Truth
from rsjax.agents.replan import Replan
from rsjax.core.errors import InputError
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import Sum
from rsjax.core.rarely import replace_if
from rsjax.mdp import MDP, Environment, Policy, Problem, TablePolicy, rollout
from rsjax.mdp.tabulate import tabulate
from rsjax.operators import prepare_push
from rsjax.risk import RiskMeasure
from rsjax.sweep.names import OUTLINE_VARIABLES, RUN_DIMENSIONS
from rsjax.sweep.scoring import origin, score, score_menu

Settings = TypeVar("Settings", Agent, RiskMeasure)

# Each draw comes from (run, stream, episode), never from a position in a batch or a chunk.
WORLD_STREAM, _INIT, _PLAN, _UPDATE, SCORE_STREAM = range(5)


class Shared(Node):
    """What the runs of one block have in common: a problem, and the arrays that were prepared for it."""

    world: MDP | Environment
    task: Task
    prepared: Any = None
    push: Any = None
    menu_probs: Leaf = None
    menu_gaps: Leaf = None
    audit: Any = None


class Setting(Node):
    """The numbers that may differ between the runs of one block."""

    agent: Agent
    objective: RiskMeasure
    risk: RiskMeasure
    optimum: Leaf
    target: Leaf
    """The optimum less `scoring.origin`, subtracted before the precision is lowered."""


class Carry(Node):
    """All that one run carries from episode to episode: the agent's state and, apart from it, the tallies."""

    state: Any
    summed: dict[str, Sum]
    least: dict[str, jax.Array]
    latest: dict[str, jax.Array]
    scored: tuple[jax.Array, jax.Array] | None = None
    """The return law and the regret of the last episode, for an agent whose policies are `repeated`."""


def share(problem: Problem) -> Shared:
    """The part of `Shared` that depends on the problem alone."""
    world = problem.mdp
    return Shared(world, Task.of(problem), push=prepare_push(world) if isinstance(world, MDP) else None)


def set_up(shared: Shared, agent: Agent, risk: RiskMeasure, optimum: Leaf, episodes: int) -> tuple[Shared, Setting]:
    """Do the work that no seed changes."""
    task, world = shared.task, shared.world
    if agent.needs_table and not task.tabular:
        raise InputError(f"{type(agent).__name__} needs a tabular MDP, and {type(world).__name__} has no table.")
    agent, risk = _with_floats(agent), _with_floats(risk)
    objective = agent.objective(risk)
    agent = agent.resolve(task, objective, episodes)
    target = optimum - origin(world.lattice, risk) if isinstance(world, MDP) else optimum
    with jax.default_matmul_precision("highest"):
        shared = shared.replace(prepared=agent.prepare(task, objective))
        if isinstance(world, MDP):
            context = Context(task, objective, shared.prepared)
            menu = agent.menu(context)
            probs, gaps = (None, None) if menu is None else score_menu(world, risk, target, menu)
            truth = Truth(world, risk, optimum, probs, None if gaps is None else optimum - gaps)
            shared = shared.replace(menu_probs=probs, menu_gaps=gaps, audit=agent.prepare_audit(context, truth))
    return shared, Setting(agent, objective, risk, optimum, target)


def _with_floats(node: Settings) -> Settings:
    """`node` with whole numbers as floats, except where it declares an int: ``bonus=1`` is ``bonus=1.0``."""
    if isinstance(node, Replan):
        return node.replace(agent=_with_floats(node.agent))
    changes = {
        field.name: float(value)
        for field in dataclasses.fields(node)
        if type(value := getattr(node, field.name)) in (int, np.int32, np.int64)
        and field.metadata.get("pytree_node", True)
        and "int" not in str(field.type)
        and (field.type in (float, "float") or type(field.default) is not int)
    }
    return node.replace(**changes) if changes else node


def stream(key: jax.Array, name: int, episode: Leaf) -> jax.Array:
    """The key of one stream of one episode of the run with `key`."""
    return jax.random.fold_in(jax.random.fold_in(key, name), episode)


def begin(shared: Shared, setting: Setting, key: jax.Array) -> Carry:
    """The carry before the first episode."""
    with jax.default_matmul_precision("highest"):
        state = setting.agent.init(_context(shared, setting, 0), stream(key, _INIT, 0))
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.result_type(leaf)), state)
    after, audit, scored = jax.eval_shape(_play, shared, setting, state, None, key, jnp.int32(0))
    _check_state(setting.agent, state, after)
    return Carry(
        state,
        {name: Sum.of(0.0) for name in audit.summed or {}},
        {name: jnp.asarray(jnp.inf, float) for name in audit.least or {}},
        {name: jnp.asarray(jnp.nan, float) for name in audit.latest or {}},
        jax.tree.map(jnp.zeros_like, scored),
    )


def play_episode(shared: Shared, setting: Setting, carry: Carry, key: jax.Array, episode: Leaf) -> Carry:
    """Plan, score, act and learn. `episode` counts from 0."""
    state, audit, scored = _play(shared, setting, carry.state, carry.scored, key, episode)
    return Carry(
        state,
        {name: carry.summed[name].add(value) for name, value in (audit.summed or {}).items()},
        {name: jnp.minimum(carry.least[name], value) for name, value in (audit.least or {}).items()},
        {name: jnp.asarray(value, float) for name, value in (audit.latest or {}).items()},
        scored,
    )


def final_policy(shared: Shared, setting: Setting, carry: Carry, key: jax.Array, episodes: Leaf) -> Policy:
    """The policy that the agent would hand over after this many episodes."""
    with jax.default_matmul_precision("highest"):
        return setting.agent.final_policy(
            _context(shared, setting, episodes), carry.state, stream(key, _PLAN, episodes)
        )


def _context(shared: Shared, setting: Setting, episode: Leaf) -> Context:
    return Context(shared.task, setting.objective, shared.prepared, jnp.asarray(episode, jnp.int32))


@jax.jit  # Traced once, however often its shapes are asked for.
def _play(
    shared: Shared, setting: Setting, state: Any, scored: Any, key: jax.Array, episode: Leaf
) -> tuple[Any, Audit, Any]:
    agent, world, context = setting.agent, shared.world, _context(shared, setting, episode)
    with jax.default_matmul_precision("highest"):
        decision = agent.plan(context, state, stream(key, _PLAN, episode))
        if not isinstance(decision, Decision):
            raise InputError(
                f"{type(agent).__name__}.plan returned a {type(decision).__name__}; return Decision(policy)."
            )
        world_key = stream(key, WORLD_STREAM, episode)
        if decision.executed is None:
            policy = decision.policy
            # The score needs a table, which is then the faster to play. A repeated policy is not scored.
            if isinstance(world, MDP) and (decision.repeated is None or isinstance(policy, TablePolicy)):
                policy = tabulate(world, policy)
            trajectory = rollout(world, policy, world_key)
        else:
            keys = jax.random.split(world_key, len(jax.tree.leaves(decision.executed)[0]))
            trajectory = jax.vmap(rollout, (None, 0, 0))(world, decision.executed, keys)
        scored = _score(shared, setting, decision, scored) if isinstance(world, MDP) else None
        audit = Audit() if scored is None else _audit(shared, setting, context, state, decision, scored)
        state = agent.update(context, state, decision, trajectory, stream(key, _UPDATE, episode))
        return state, audit, None if decision.repeated is None else scored


def _score(shared: Shared, setting: Setting, decision: Decision, last: Any) -> tuple[jax.Array, jax.Array]:
    """The return law of the episode's policy, and its exact regret. `last` is that of the episode before, if kept."""
    if decision.choice is not None:
        return shared.menu_probs[decision.choice], shared.menu_gaps[decision.choice]
    mdp: Any = shared.world
    anew = functools.partial(score, mdp, setting.risk, setting.target, decision.policy, shared.push)
    return anew() if last is None else replace_if(jnp.logical_not(decision.repeated), anew, last)


def _audit(shared: Shared, setting: Setting, context: Context, state: Any, decision: Decision, scored: Any) -> Audit:
    """The episode's regret, with the agent's own diagnostics."""
    mdp: Any = shared.world
    risk, optimum, (probs, gap) = setting.risk, setting.optimum, scored
    values = None if shared.menu_gaps is None else optimum - shared.menu_gaps
    truth = Truth(mdp, risk, optimum, shared.menu_probs, values, shared.audit, probs, optimum - gap)
    audit = setting.agent.audit(context, state, decision, truth)
    taken = {"cumulative_regret", "label", *RUN_DIMENSIONS, *OUTLINE_VARIABLES}
    for name, value in (item for group in (audit.latest, audit.summed, audit.least) for item in (group or {}).items()):
        if name in taken or not name.isidentifier() or jnp.ndim(value):
            raise InputError(
                f"{type(setting.agent).__name__}.audit gives {name!r} of shape {jnp.shape(value)}; a diagnostic is one "
                "number, under a plain name that the results do not already use."
            )
        taken.add(name)
    return audit.replace(summed={**(audit.summed or {}), "cumulative_regret": gap})


def _check_state(agent: Agent, before: Any, after: Any) -> None:
    def layout(state: Any) -> list[str]:
        leaves = jax.tree.leaves_with_path(state)
        return [f"state{jax.tree_util.keystr(path)}: {leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves]

    if layout(before) != layout(after):
        raise InputError(
            f"{type(agent).__name__}.update must return a state laid out like that of init. "
            f"init gives {layout(before)}, and update gives {layout(after)}."
        )
