"""One run as pure functions: the work before its first episode, its episodes, and `simulate`, which plays them all.

The compiled program of a sweep calls the same functions. The referee does all that depends on the problem.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.agents import Agent, Audit, Context, Decision, Replan
from rsjax.agents.protocol import checked_decision
from rsjax.agents.replan import learner_of, obstacle_to_leaping
from rsjax.core import Array, Index, InputError, Node, PyTree, RsjaxWarning, Scalar, check_count, is_traced, jit
from rsjax.core.memory import check_memory, memory_budget
from rsjax.core.numerics import Sum, member, new_views, to_device
from rsjax.core.user_code import afresh, attributed, check_returned, current_code, outline
from rsjax.mdp import Policy, Problem, ProblemLike, Task, as_problem, check_form
from rsjax.mdp.unrounded import for_learners
from rsjax.operators import Counts
from rsjax.operators.statistics.history import dropped_transitions
from rsjax.referee import EpisodeScore, Optimum, Referee, RunParameters, referee_for
from rsjax.referee.base import FINAL, HISTORY_FULL, Fault, first_of, has_own_plan
from rsjax.risk import RiskMeasure, parse
from rsjax.risk.base import as_it_is_now
from rsjax.sweep import trial
from rsjax.sweep.results_file import REGRET_ERROR

Settings = TypeVar("Settings", Agent, RiskMeasure)
# Each draw comes from (run, stream, episode), never from a position in a batch or a chunk.
WORLD_STREAM, _INIT, _PLAN, _UPDATE, _SCORE, _LEAP = range(6)
_LEAST_LARGE_ENTRIES, _ENTRIES_PER_EPISODE = 10_000, 100  # Of one step of `Visits.by_level`.


class PreparedProblem(Node):
    """What the runs of one block have in common: a problem, and the arrays that were prepared for it."""

    referee: Referee  # It holds the truth.
    task: Task  # What the agent knows of it.
    prepared: PyTree = None  # The answer of `Agent.prepare`.

    def context(self, run: RunParameters, episode: Index) -> Context:
        """What the agent is given after this many episodes."""
        counted = jnp.asarray(episode, int if self.leaps(run) else jnp.int32)
        return Context(self.task, run.objective, self.prepared, counted)

    def leaps(self, run: RunParameters) -> bool:
        """Whether the episodes between two plans are drawn at once. Its state is then that of the learner alone."""
        return obstacle_to_leaping(run.agent, self.task) is None

    def player(self, run: RunParameters) -> Agent:
        """The agent whose methods are called."""
        return learner_of(run.agent) if self.leaps(run) else run.agent


class Period(Node):
    """The episodes of one plan, from `start` to before `end`, in a run that leaps.

    They are drawn whole when the plan is made, wherever the run stops or records. So its numbers depend on neither.
    """

    start: jax.Array
    end: jax.Array
    rates: dict[str, jax.Array]  # What each of them adds to the summed tallies.
    state: PyTree  # The carry's before them.
    scored: tuple[PyTree, ...] | None  # Likewise.


class Carry(Node):
    """All that one run carries from episode to episode: the agent's state and, apart from it, the tallies."""

    state: PyTree
    summed: dict[str, Sum]
    least: dict[str, jax.Array]
    latest: dict[str, jax.Array]
    scored: tuple[PyTree, ...] | None = None
    """The fields of the last episode's `EpisodeScore`, for an agent that leaps or whose policies are `repeated`."""
    period: Period | None = None
    """In a run that leaps, the last period. `summed` is then that of its start, and `state` that of its end."""
    fault: Fault | None = None
    """The first fault. Whoever will report it sets it before playing, and takes it off again: it is never stored."""

    def sums(self, episode: Index) -> dict[str, Sum]:
        """The summed tallies after this many episodes, which have been played."""
        if (period := self.period) is None:
            return self.summed
        added = {name: self.summed[name].add((episode - period.start) * rate) for name, rate in period.rates.items()}
        return self.summed | added


def prepare_problem(problem: Problem, agents: Sequence[Agent] = (), dtype: str | None = None) -> PreparedProblem:
    """The part of `PreparedProblem` that depends on the problem alone.

    An environment is first tried, for these agents and in the precision of their runs, by default the present one.
    """
    if problem.table is None:
        with jax.enable_x64((dtype or jnp.result_type(float)) == "float64"):
            pooled = any(getattr(learner_of(agent), "pooled", None) is True for agent in agents)
            trial.try_environment(problem, any(map(has_own_plan, agents)), pooled)
    return PreparedProblem(referee_for(problem.mdp), Task.of(problem))


def set_up(
    shared: PreparedProblem, agent: Agent, risk: RiskMeasure, optimum: Optimum, episodes: int
) -> tuple[PreparedProblem, RunParameters]:
    """Resolve and prepare the agent, and make the referee ready for it. It must be ready for this measure."""
    task, name = shared.task, type(agent).__name__
    if agent.needs_table and not task.tabular:
        raise InputError(f"{name} needs a tabular MDP, and {type(shared.referee.world).__name__} has no table.")
    agent, risk = _with_floats(agent), _with_floats(risk)
    objective = agent.objective(risk)
    check_returned(f"{name}.objective", objective, RiskMeasure, "return a risk measure.")
    agent = agent.resolve(task, objective, episodes)
    check_returned(f"{name}.resolve", agent, Agent, "return the agent, as self.replace(...) does.")
    run = RunParameters(agent, objective, risk, optimum)
    with jax.default_matmul_precision("highest"):
        prepared = agent.prepare(task, objective)
        referee = shared.referee.for_agent(run, Context(task, objective, prepared))
    return shared.replace(referee=referee, prepared=prepared), run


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


def stream(key: jax.Array, name: int, episode: Index, apart: bool = False) -> jax.Array:
    """The key of one stream of one episode of the run with `key`. `apart` computes it in a branch that is always taken.

    On a CPU, XLA wakes a second thread whenever more than eight operations are ready, which can cost as much as an
    episode's kernels. `fold_in` alone begins with eight, and a branch counts as one.
    """
    key, fold_in = jax.random.fold_in(key, name), jax.random.fold_in
    return jax.lax.cond(episode >= 0, fold_in, lambda key, _: key, key, episode) if apart else fold_in(key, episode)


def begin(shared: PreparedProblem, run: RunParameters, key: jax.Array) -> Carry:
    """The carry before the first episode."""
    with jax.default_matmul_precision("highest"):
        state = shared.player(run).init(shared.context(run, 0), stream(key, _INIT, 0))
    trial.check_first_state(run.agent, state)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.result_type(leaf)), state)
    if leaps := shared.leaps(run):  # `_widened` would do this too, at the price of a second trace.
        state = jax.tree.map(_float_counts, state, is_leaf=lambda part: isinstance(part, Counts))
    zero = jnp.zeros((), int)
    after, audit, scored, _ = jax.eval_shape(_play, shared, run, state, None, key, zero, zero if leaps else None)
    state, scored = _widened(state, after), jax.tree.map(jnp.zeros_like, scored)
    rates = dict.fromkeys(audit.summed or {}, jnp.zeros(()))
    return Carry(
        state,
        {name: Sum.of(0.0) for name in [*rates, *["plans"] * leaps]},
        {name: jnp.asarray(jnp.inf, float) for name in audit.least or {}},
        {name: jnp.asarray(jnp.nan, float) for name in audit.latest or {}},
        scored,
        Period(zero, zero, rates, state, scored) if leaps else None,
    )


def _float_counts(part: PyTree) -> PyTree:
    return part.replace(count=part.count.astype(float)) if isinstance(part, Counts) else part


def _widened(state: PyTree, after: PyTree) -> PyTree:
    """`state`, with each whole number in the type that `update_many` has given it. Visits are floats."""
    if jax.tree.structure(state) != jax.tree.structure(after):  # type: ignore[operator]
        return state
    return jax.tree.map(
        lambda old, new: old.astype(jnp.result_type(new)) if jnp.issubdtype(old.dtype, jnp.signedinteger) else old,
        state,
        after,
    )


def play_until(play: Callable[[jax.Array, Carry], Carry], carry: Carry, first: Index, end: Index) -> Carry:
    """Call `play`, which is `play_episode` for one run or a block, for each episode or period in a range."""
    if carry.period is None:
        return jax.lax.fori_loop(first, end, play, carry)

    def upcoming(carry: PyTree) -> jax.Array:
        return carry.period.end.ravel()[0]  # The runs of a block have the same periods.

    return jax.lax.while_loop(lambda carry: upcoming(carry) < end, lambda carry: play(upcoming(carry), carry), carry)


def play_episode(
    shared: PreparedProblem, run: RunParameters, carry: Carry, key: jax.Array, episode: Index, last: Index | None = None
) -> Carry:
    """Plan, play, score and learn. `episode` counts from 0.

    A run that leaps plays the whole period that begins there, or its part up to the run's `last` episode.
    """
    count = None
    if carry.period is not None:
        end = cast(Replan, run.agent).next_plan(episode := jnp.asarray(episode, int))
        count = (end if last is None else jnp.minimum(end, last)) - episode
    state, audit, scored, kind = _play(shared, run, carry.state, carry.scored, key, episode, count)
    rates = {name: jnp.asarray(value, float) for name, value in (audit.summed or {}).items()}
    summed, terms = carry.sums(episode), rates if count is None else {"plans": 1.0}
    return Carry(
        state,
        summed | {name: summed[name].add(term) for name, term in terms.items()},
        {name: jnp.minimum(carry.least[name], value) for name, value in (audit.least or {}).items()},
        {name: jnp.asarray(value, float) for name, value in (audit.latest or {}).items()},
        scored,
        carry.period and Period(jnp.asarray(episode), end, rates, carry.state, carry.scored),
        carry.fault and carry.fault.then(kind, episode + 1, rates.get("cumulative_regret", 0.0)),
    )


@jit  # Traced once, however often its shapes are asked for.
def _play(
    shared: PreparedProblem,
    run: RunParameters,
    state: PyTree,
    scored: PyTree,
    key: jax.Array,
    episode: jax.Array,
    count: jax.Array | None,
) -> tuple[PyTree, Audit, PyTree, jax.Array]:
    """One turn of the loop over k, or `count` turns with one plan. The lines are those of Algorithms 1 and 2."""
    agent, referee, context = shared.player(run), shared.referee, shared.context(run, episode)
    key = key if count is None else jax.random.fold_in(key, episode >> 16 >> 16)  # A stream reads only 32 bits.
    with jax.default_matmul_precision("highest"):
        decision = checked_decision(agent, context, state, stream(key, _PLAN, episode))  # Line 4: plan.
        decision = decision if count is None else decision.replace(repeated=None)
        if has_own_plan(agent):
            referee.check(decision)
        last, luck, own = (
            scored and EpisodeScore(*scored),
            stream(key, WORLD_STREAM, episode, apart=context.task.tabular and native.serves(context.task)),
            stream(key, _UPDATE, episode),
        )
        played = referee.play(run.replace(agent=agent), context, state, decision, last, luck)  # Line 5: play.
        trajectory, kind, audit, score = played
        trial.check_audit(agent, audit)
        if count is None or score is None:
            after = agent.update(context, state, decision, trajectory, own)  # Line 6: learn.
        else:
            keys = stream(key, _LEAP, episode), own
            state = _widened(state, after := _leap(referee, agent, context, state, decision, score, count, keys))
    trial.check_next_state(agent, state, after, "update" if count is None else "update_many")
    if score is not None:
        error = {} if score.error is None else {REGRET_ERROR: score.error}
        audit = audit.replace(summed={**(audit.summed or {}), "cumulative_regret": score.regret, **error})
    if (dropped := dropped_transitions(after)) is not None:
        audit = audit.replace(latest={"dropped_transitions": dropped})
        kind = first_of(kind, HISTORY_FULL * (dropped != dropped_transitions(state)))
    kept = score is not None and (decision.repeated is not None or count is not None)
    return after, audit, tuple(score or ()) if kept else None, kind


def _leap(
    referee: Referee,
    agent: Agent,
    context: Context,
    state: PyTree,
    decision: Decision,
    score: EpisodeScore,
    count: jax.Array,
    keys: tuple[jax.Array, jax.Array],
) -> PyTree:
    """The state after `count` episodes of one decision. The keys are the world's and the agent's."""
    task, by_level = context.task, agent.needs_levels(context)

    def at_once(state: PyTree) -> PyTree:
        visits = referee.play_many(decision, score, count.astype(float), keys[0], by_level)
        return agent.update_many(context, state, decision, visits, keys[1])

    def one(index: jax.Array, state: PyTree) -> PyTree:
        luck, own = (jax.random.fold_in(key, index) for key in keys)
        return agent.update(context, state, decision, referee.play_one(decision, score, luck), own)

    # The visits by level can be a large table, and a short period then costs less when it is played.
    entries = by_level * task.num_states * task.num_actions * task.num_outcomes * task.lattice.levels[-2]
    if entries < _LEAST_LARGE_ENTRIES:
        return at_once(state)
    state, in_turn = (
        _widened(state, jax.eval_shape(at_once, state)),
        functools.partial(jax.lax.fori_loop, 0, count, one),
    )
    return jax.lax.cond(count * _ENTRIES_PER_EPISODE > entries, at_once, in_turn, state)


def final_policy(shared: PreparedProblem, run: RunParameters, carry: Carry, key: jax.Array, episodes: Index) -> Policy:
    """The policy that the agent would hand over after this many episodes."""
    if (period := carry.period) is not None:  # The period goes beyond them, so it is played again up to there.
        carry = play_episode(
            shared, run, carry.replace(state=period.state, scored=period.scored), key, period.start, episodes
        )
    return _final_policy(shared, run, carry.state, key, episodes)


def _final_policy(
    shared: PreparedProblem, run: RunParameters, state: PyTree, key: jax.Array, episodes: Index
) -> Policy:
    with jax.default_matmul_precision("highest"):
        policy = shared.player(run).final_policy(shared.context(run, episodes), state, stream(key, _PLAN, episodes))
    if has_own_plan(run.agent):
        with attributed(f"in {type(run.agent).__name__}.final_policy"):
            check_form(shared.referee.world, policy)
    return policy


def sampled_score(
    shared: PreparedProblem, run: RunParameters, carry: Carry, key: jax.Array, episodes: Index, rollouts: int
) -> tuple[dict[str, jax.Array], Fault | None]:
    """The Monte Carlo score of `final_policy`, and the run's first fault."""
    policy = final_policy(shared, run, carry, key, episodes)
    values, kind = shared.referee.sample(run.risk, policy, stream(key, _SCORE, episodes), rollouts)
    return values, carry.fault and carry.fault.then(kind, episodes)


class Simulation(Node):
    """The record of one run.

    Attributes:
        cumulative_regret: [episodes]. NaN for a problem with no table.
        optimum: The reference for regret, in reward units.
        diagnostics: The agent's diagnostics by name, each [episodes].
        state: The agent's last state. Where `Replan` leaps, it is that of the learner within.
        policy: The policy that it would hand over.
        regret_error: [episodes], the most by which `cumulative_regret` can be off. 0 where it is exact.
    """

    cumulative_regret: Array
    optimum: Scalar
    diagnostics: dict[str, jax.Array]
    state: PyTree
    policy: Policy
    regret_error: Array | None = None


def simulate(problem: ProblemLike, agent: Agent, risk: RiskMeasure, key: jax.Array, *, episodes: int) -> Simulation:
    """Run `agent` on `problem`, scored by `risk`. It can be called inside `jax.jit` and `jax.vmap`.

    With ``key=jax.random.key(seed)`` it meets the same draws as that seed of `rsjax.run` on a single problem.

    An invalid policy or an impossible regret raises `InputError`. Under a transformation the regret is NaN from that
    episode on and, if the agent is your own, the compiled program stops with the same message.
    """
    episodes = check_count("episodes", episodes)
    check_memory(f"the record of {episodes:,} episodes", 16 * episodes, "Use rsjax.run, which records fewer.")
    if not isinstance(agent, Agent):
        raise InputError(f"agent is {agent!r}; give an agent such as agents.LinearCVaR(). A Grid needs rsjax.run.")
    _check_key(key)
    problem, agent, risk = new_views((as_problem(problem), agent, parse(risk)))
    learner = type(learner_of(agent)).__name__
    with attributed(f"risk {type(risk).__name__}"):
        trial.check_measure(risk, problem.mdp)
    name = f"agent {learner!r}, problem 'problem', risk {type(risk).__name__ if is_traced(risk) else risk.spec!r}"
    played = for_learners(problem)
    with native.pinned(), attributed(f"{name}, every seed, episode 1"):
        trial.check_agent(agent)
        with as_it_is_now(risk):
            shared = prepare_problem(played, [agent])
            referee, optimum = shared.referee.for_measure(risk, problem.mdp, memory_budget())
            with afresh(problem, agent):
                ready = set_up(shared.replace(referee=referee), agent, risk, optimum, episodes)
        play, arguments = functools.partial(_simulate, episodes=episodes), (*to_device(new_views(ready)), key)
        with current_code((problem, agent, risk), play, *arguments):
            run, fault = play(*arguments)
    if not is_traced(fault):
        _report(name, fault, jax.random.key_data(key))
    elif has_own_plan(agent):  # JAX does not cache a program with a callback, so built-in agents go without.
        found = jax.lax.stop_gradient(fault), jax.random.key_data(key)
        zero = jax.ShapeDtypeStruct((), np.int8)
        report = jax.pure_callback(functools.partial(_report, name), zero, *found, vmap_method="broadcast_all")
        run = run.replace(cumulative_regret=run.cumulative_regret + report)  # An unused callback would be dropped.
    return run


def _check_key(key: jax.Array) -> None:
    with contextlib.suppress(TypeError, ValueError):
        if jax.random.key_data(key).ndim == 1:
            return
    raise InputError(f"key is {outline(key)}; give one key, such as jax.random.key(0). For several, use jax.vmap.")


def _report(name: str, fault: Fault, words: Array) -> np.ndarray:
    """Raise or warn of the earliest fault among any batch of runs, whose keys have these words."""
    runs = jax.tree.map(np.ravel, fault)
    if (row := runs.earliest()) is not None:
        *high, low = np.reshape(words, (len(runs.kind), -1))[row].tolist()
        run = f"{name}, key {[*high, low]}" if any(high) else f"{name}, seed {low}"
        warnings.warn(member(runs, row).report(run), RsjaxWarning, stacklevel=3)
    return np.zeros(np.shape(fault.kind), np.int8)


@jit(static_argnames="episodes")
def _simulate(
    shared: PreparedProblem, parameters: RunParameters, key: jax.Array, episodes: int
) -> tuple[Simulation, Fault]:
    def play(episode: jax.Array, carry: Carry) -> Carry:
        return play_episode(shared, parameters, carry, key, episode, episodes)

    def advance(carry: Carry, episode: jax.Array) -> tuple[Carry, dict[str, jax.Array]]:
        carry = play(episode, carry) if carry.period is None else play_until(play, carry, episode, episode + 1)
        return carry, {
            name: tally.total for name, tally in carry.sums(episode + 1).items()
        } | carry.least | carry.latest

    first, numbers = begin(shared, parameters, key), jnp.arange(episodes)
    carry, record = jax.lax.scan(advance, first.replace(fault=Fault.none()), numbers)
    policy = _final_policy(shared, parameters, carry.state, key, episodes)
    fault = carry.fault
    assert fault is not None
    regret = record.pop("cumulative_regret", jnp.full(episodes, jnp.nan))
    regret = jnp.where((fault.kind > 0) & (numbers + 1 >= fault.episode), jnp.nan, regret)
    if has_own_plan(parameters.agent):
        flaw = shared.referee.flaw(policy, key)
        fault = fault.then((flaw > 0) * (FINAL + flaw), episodes)
    error = record.pop(REGRET_ERROR, 0) + (numbers + 1) * parameters.optimum.common_error
    policy = shared.referee.handed_over(policy)
    return Simulation(regret, parameters.optimum.value, record, carry.state, policy, error), fault
