"""Planning only now and then, for any agent."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.protocol import Agent, Audit, Context, Decision, Task, Truth, checked_decision
from rsjax.core import Array, Index, InputError, Node, PyTree, check_choice, check_flag, check_number, is_traced, static
from rsjax.core.user_code import check_returned
from rsjax.core.xla.tuning import replace_if
from rsjax.mdp import Policy, Trajectory
from rsjax.risk import RiskMeasure

_DEFAULT_GROWTH = 1.01


class KeptPlan(Node):
    """The last decision, with the number of episodes and the visits from which it was made."""

    decision: Decision
    episode: Index
    visits: jax.Array | None


class ReplanState(Node):
    """What `Replan` carries."""

    learned: PyTree  # The learner's own state.
    plan: KeptPlan
    # What the rule "doubling" watches: the visits [T, S, A], or the rise of each log det Λ since the plan.
    evidence: jax.Array | None
    doubled: Array | bool = False  # Whether it has doubled.


class Replan(Agent):
    """An agent that keeps its policy until it has much more data. It learns from every episode all the same.

    This is another algorithm than the agent alone, so the results show the rule. The diagnostic `plans` counts the
    plans. Under a growth, on a table, a run of an agent that has `update_many` *leaps*: the episodes between two plans
    are drawn at once. Otherwise they are played one by one, and share one score.

    Attributes:
        agent: The learner.
        growth: Under the rule "growth", plan when the number of finished episodes has grown by this factor since the
            last plan. K episodes then take about log K / log(growth) plans. At 1 it plans in every episode.
        rule: "growth", or "doubling": plan when the visits to some (step, state, action) have doubled since the last
            plan. An agent with features waits instead until some det Λ has doubled, and one on a problem with no table
            until the number of episodes has.
        leap: False plays every episode. The regret has the same distribution either way, but a seed has other draws.
    """

    agent: Agent
    growth: float = static(default=_DEFAULT_GROWTH)
    rule: str = static(default="growth")
    leap: bool = static(default=True)

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Agent) or isinstance(self.agent, Replan):
            raise InputError(f"Replan's agent is {self.agent!r}; give a learner such as agents.LinearCVaR().")
        check_choice("rule", self.rule, ["growth", "doubling"])
        check_flag("leap", self.leap)
        if is_traced(self.growth) or np.ndim(self.growth):
            raise InputError("growth must be one plain number; sweep it with a Grid.")
        check_number("growth", self.growth, at_least=1, hint="The episodes grow by this factor between plans.")
        if self.rule == "doubling" and self.growth != _DEFAULT_GROWTH:
            raise InputError('the rule "doubling" has no growth; give one or the other.')
        object.__setattr__(self, "growth", float(self.growth))

    @property
    def needs_table(self) -> bool:  # type: ignore[override]
        return self.agent.needs_table

    @property
    def block_size(self) -> int | None:  # type: ignore[override]
        return self.agent.block_size

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        They may be the learner's, so that a `Grid` can sweep those. The key `replan` takes a growth or "doubling", as
        in a configuration file.
        """
        if (rule := changes.pop("replan", None)) is not None:
            doubling = isinstance(rule, str)
            changes |= {"rule": rule, "growth": _DEFAULT_GROWTH} if doubling else {"rule": "growth", "growth": rule}
        own = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        return super().replace(**own | {"agent": own.get("agent", self.agent).replace(**changes)} if changes else own)

    def next_plan(self, last: Index) -> jax.Array:
        """Under a growth, the number of finished episodes at the plan that follows the one at `last`."""
        growth, last = 2.0 if self.rule == "doubling" else self.growth, jnp.asarray(last)
        more = jnp.ceil((growth - 1) * (1 - 1e-6) * last)  # Rounding must not delay it.
        return last + jnp.minimum(
            more.clip(1, jnp.iinfo(last.dtype).max // 2).astype(last.dtype), jnp.iinfo(last.dtype).max - last
        )

    def plans(self, episodes: int) -> int:
        """About how many plans that many episodes take under a growth. The episodes of each are rounded up."""
        rate = self.growth - 1
        if rate * episodes <= 1:
            return episodes
        return round(1 / rate + math.log((rate * episodes + 0.5) / 1.5) / math.log1p(rate))

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return self.agent.objective(risk)

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        return self.replace(agent=self.agent.resolve(task, risk, episodes))

    def prepare(self, task: Task, risk: RiskMeasure) -> PyTree:
        return self.agent.prepare(task, risk)

    def menu(self, context: Context) -> Policy | None:
        return self.agent.menu(context)

    def init(self, context: Context, key: jax.Array) -> ReplanState:
        learned = self.agent.init(context, key)
        evidence = self._no_evidence(context, learned)
        shapes = jax.eval_shape(self._new_plan, context, learned, evidence, key)
        return ReplanState(learned, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes), evidence)

    def plan(self, context: Context, state: ReplanState, key: jax.Array) -> Decision:
        if state.evidence is None:
            due = context.episode >= self.next_plan(state.plan.episode)
        else:
            due = jnp.asarray(state.doubled)
        due |= context.episode == 0
        plan = replace_if(due, lambda: self._new_plan(context, state.learned, state.evidence, key), state.plan)
        return plan.decision.replace(note=plan, repeated=~due)

    def update(
        self, context: Context, state: ReplanState, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> ReplanState:
        plan, evidence, doubled = decision.note, state.evidence, state.doubled
        if evidence is not None and evidence.ndim == 1:
            gain = jnp.asarray(self.agent.information_gain(context, state.learned, trajectory))
            evidence = jnp.where(jnp.asarray(decision.repeated), evidence, 0) + gain
            doubled = (evidence >= math.log(2)).any()
        elif evidence is not None:
            steps = jnp.arange(context.task.horizon) % len(evidence)
            visited = steps, trajectory.observation[..., :-1], trajectory.action
            evidence = evidence.at[visited].add(1)
            doubled = (evidence[visited] - plan.visits[visited] >= plan.visits[visited]).any()
        learned = self.agent.update(context, state.learned, plan.decision, trajectory, key)
        return ReplanState(learned, plan, evidence, doubled)

    def final_policy(self, context: Context, state: ReplanState, key: jax.Array) -> Policy:
        return self.agent.final_policy(context, state.learned, key)

    def prepare_audit(self, context: Context, truth: Truth) -> PyTree:
        return self.agent.prepare_audit(context, truth)

    def audit(self, context: Context, state: ReplanState, decision: Decision, truth: Truth) -> Audit:
        audit = self.agent.audit(context, state.learned, decision.note.decision, truth)
        check_returned(f"{type(self.agent).__name__}.audit", audit, Audit, "return an Audit.")
        return audit.replace(summed={**(audit.summed or {}), "plans": 1.0 - jnp.asarray(decision.repeated)})

    def _new_plan(self, context: Context, learned: PyTree, evidence: jax.Array | None, key: jax.Array) -> KeptPlan:
        decision = checked_decision(self.agent, context, learned, key)
        visits = evidence if evidence is not None and evidence.ndim == 3 else None
        return KeptPlan(decision.replace(policy=decision.policy._detached()), jnp.int32(context.episode), visits)

    def _no_evidence(self, context: Context, learned: PyTree) -> jax.Array | None:
        task = context.task
        if self.rule != "doubling" or not task.tabular:
            return None
        steps, states = jnp.zeros(task.horizon, jnp.int32), jnp.zeros(task.horizon + 1, jnp.int32)
        blank = Trajectory(states, steps, 1.0 * steps, 1.0 * states, steps > 0, steps, states, 1.0 * steps)
        if (gain := jax.eval_shape(self.agent.information_gain, context, learned, blank)) is not None:
            return jnp.zeros(gain.size)
        pooled = getattr(self.agent, "pooled", False)
        return jnp.zeros((1 if pooled else task.horizon, task.num_states, task.num_actions), jnp.int32)


def obstacle_to_leaping(agent: Agent, task: Task) -> str | None:
    """Why the agent's episodes on this task are played one by one, or None if they are drawn many at once."""
    if not task.tabular:
        return "its problem has no table"
    if not (learner := learner_of(agent)).can_leap:
        return f"{type(learner).__name__} has no update_many to go with its update"
    if not isinstance(agent, Replan) or agent.growth == 1:
        return "it plans in every episode, which replan = 1.01 would change"
    if agent.rule == "doubling":
        return 'the rule "doubling" plans at random episodes, and a growth such as replan = 1.01 does not'
    if type(agent) is not Replan:
        return f"{type(agent).__name__} may have a rule of its own"
    return None if agent.leap else "leap is false"


def learner_of(agent: Agent) -> Agent:
    """The agent that a `Replan` wraps, or else `agent` itself."""
    return agent.agent if isinstance(agent, Replan) else agent
