"""One run's episodes, as pure functions. `simulate` and the batched driver both call these."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.base import Agent, Audit, Context, Decision, Task, Truth
from rsjax.bellman.evaluation import Evaluator, tabulate
from rsjax.core.errors import InputError
from rsjax.core.kernels import total
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import Sum
from rsjax.mdp import MDP, Environment, Policy, Problem, rollout
from rsjax.risk import RiskMeasure

# Each draw comes from (run, stream, episode), never from a position in a batch or a chunk.
_WORLD, _INIT, _PLAN, _UPDATE, SCORE_STREAM = range(5)


class Shared(Node):
    """What the runs of one block have in common: a problem, and the arrays that were prepared for it."""

    world: MDP | Environment
    task: Task
    prepared: Any = None
    kernel: Leaf = None
    menu_probs: Leaf = None
    menu_values: Leaf = None
    audit: Any = None


class Setting(Node):
    """The numbers that may differ between the runs of one block."""

    agent: Agent
    objective: RiskMeasure
    risk: RiskMeasure
    optimum: Leaf


class Carry(Node):
    """All that one run carries from episode to episode: the agent's state and, apart from it, the tallies."""

    state: Any
    summed: dict[str, Sum]
    least: dict[str, jax.Array]
    latest: dict[str, jax.Array]


def share(problem: Problem) -> Shared:
    """The part of `Shared` that depends on the problem alone."""
    world = problem.mdp
    return Shared(world, Task.of(problem), kernel=Evaluator.of(world).kernel if isinstance(world, MDP) else None)


def set_up(shared: Shared, agent: Agent, risk: RiskMeasure, optimum: Leaf, episodes: int) -> tuple[Shared, Setting]:
    """Do the work that no seed changes."""
    task, world = shared.task, shared.world
    if agent.needs_table and not task.tabular:
        raise InputError(f"{type(agent).__name__} needs a tabular MDP, and {type(world).__name__} has no table.")
    objective = agent.objective(risk)
    agent = agent.resolve(task, objective, episodes)
    with jax.default_matmul_precision("highest"):
        shared = shared.replace(prepared=agent.prepare(task, objective))
        if isinstance(world, MDP):
            context = Context(task, objective, shared.prepared)
            menu = agent.menu(context)
            probs, values = (None, None) if menu is None else _score_menu(Evaluator(world, shared.kernel), risk, menu)
            audit = agent.prepare_audit(context, Truth(world, risk, optimum, probs, values))
            shared = shared.replace(menu_probs=probs, menu_values=values, audit=audit)
    return shared, Setting(agent, objective, risk, optimum)


@jax.jit
def _score_menu(evaluator: Evaluator, risk: RiskMeasure, menu: Policy) -> tuple[jax.Array, jax.Array]:
    def score(policy: Policy) -> tuple[jax.Array, jax.Array]:
        probs = evaluator.return_probs(policy)
        return probs, risk.value(jnp.asarray(evaluator.mdp.lattice.atoms), probs)

    return jax.lax.map(score, menu, batch_size=64)


def stream(key: jax.Array, name: int, episode: Leaf) -> jax.Array:
    """The key of one stream of one episode of the run with `key`."""
    return jax.random.fold_in(jax.random.fold_in(key, name), episode)


def begin(shared: Shared, setting: Setting, key: jax.Array) -> Carry:
    """The carry before the first episode."""
    with jax.default_matmul_precision("highest"):
        state = setting.agent.init(_context(shared, setting, 0), stream(key, _INIT, 0))
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.result_type(leaf)), state)
    after, audit = jax.eval_shape(_play, shared, setting, state, key, jnp.int32(0))
    _check_state(setting.agent, state, after)
    return Carry(
        state,
        {name: Sum.of(0.0) for name in audit.summed or {}},
        {name: jnp.asarray(jnp.inf, float) for name in audit.least or {}},
        {name: jnp.asarray(jnp.nan, float) for name in audit.latest or {}},
    )


def play_episode(shared: Shared, setting: Setting, carry: Carry, key: jax.Array, episode: Leaf) -> Carry:
    """Plan, score, act and learn. `episode` counts from 0."""
    state, audit = _play(shared, setting, carry.state, key, episode)
    return Carry(
        state,
        {name: carry.summed[name].add(value) for name, value in (audit.summed or {}).items()},
        {name: jnp.minimum(carry.least[name], value) for name, value in (audit.least or {}).items()},
        {name: jnp.asarray(value, float) for name, value in (audit.latest or {}).items()},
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
def _play(shared: Shared, setting: Setting, state: Any, key: jax.Array, episode: Leaf) -> tuple[Any, Audit]:
    agent, world, context = setting.agent, shared.world, _context(shared, setting, episode)
    with jax.default_matmul_precision("highest"):
        decision = agent.plan(context, state, stream(key, _PLAN, episode))
        if not isinstance(decision, Decision):
            raise InputError(
                f"{type(agent).__name__}.plan returned a {type(decision).__name__}; return Decision(policy)."
            )
        world_key = stream(key, _WORLD, episode)
        if decision.executed is None:
            policy = tabulate(world, decision.policy) if isinstance(world, MDP) else decision.policy
            trajectory = rollout(world, policy, world_key)
        else:
            keys = jax.random.split(world_key, len(jax.tree.leaves(decision.executed)[0]))
            trajectory = jax.vmap(rollout, (None, 0, 0))(world, decision.executed, keys)
        audit = _score(shared, setting, context, state, decision) if isinstance(world, MDP) else Audit()
        return agent.update(context, state, decision, trajectory, stream(key, _UPDATE, episode)), audit


def _score(shared: Shared, setting: Setting, context: Context, state: Any, decision: Decision) -> Audit:
    """The episode's exact regret, with the agent's own diagnostics."""
    mdp: Any = shared.world
    atoms = jnp.asarray(mdp.lattice.atoms)
    if decision.choice is None:
        probs = Evaluator(mdp, shared.kernel).return_probs(decision.policy)
        # Mass is lost when a policy takes an action that does not exist. That must not look like a result.
        value = jnp.where(jnp.abs(total(probs) - 1) < 1e-2, setting.risk.value(atoms, probs), jnp.nan)
    else:
        probs, value = shared.menu_probs[decision.choice], shared.menu_values[decision.choice]
    truth = Truth(mdp, setting.risk, setting.optimum, shared.menu_probs, shared.menu_values, shared.audit, probs, value)
    audit = setting.agent.audit(context, state, decision, truth)
    gap = setting.optimum - value
    # An optimal policy's gap is rounding error of one sign, which a long run would pile up.
    noise = 8 * jnp.finfo(gap.dtype).eps * (jnp.abs(setting.optimum) + total(jnp.abs(atoms) * probs))
    return audit.replace(summed={**(audit.summed or {}), "cumulative_regret": jnp.where(jnp.abs(gap) <= noise, 0, gap)})


def _check_state(agent: Agent, before: Any, after: Any) -> None:
    def layout(state: Any) -> list[str]:
        leaves = jax.tree.leaves_with_path(state)
        return [f"state{jax.tree_util.keystr(path)}: {leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves]

    if layout(before) != layout(after):
        raise InputError(
            f"{type(agent).__name__}.update must return a state laid out like that of init. "
            f"init gives {layout(before)}, and update gives {layout(after)}."
        )
