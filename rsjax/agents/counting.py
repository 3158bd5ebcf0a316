"""The tabular baselines. They share their settings and their counts, so each is only a `plan`."""

import math
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.agents.protocol import Agent, Context, CVaRAgent, Decision, entropic_objective, number, option, resolved
from rsjax.core import Array, Index, Scalar, check_choice, check_flag
from rsjax.core.numerics import at_step, running_total
from rsjax.mdp import Task, Trajectory
from rsjax.operators import (
    Counts,
    backward_induction,
    bernstein_bonus,
    best_threshold,
    hoeffding_bonus,
    value_iteration,
)
from rsjax.operators.induction import Greedy
from rsjax.operators.markov import greedy_maximum, markov_induction, targets_of
from rsjax.risk import CVaR, Entropic, Mean, RiskMeasure
from rsjax.risk.entropic import certainty_equivalent


class CountingAgent(Agent):
    """A tabular learner that knows neither the transitions nor the rewards.

    Attributes:
        bonus: The scale of the bonus. At 1, or "theory", the agent is optimistic with probability 1 − δ.
        delta: δ.
        log_term: L, the logarithm in the bonus. By default it follows from the sizes, δ and the number of episodes;
            set it to be able to extend a sweep.
        pooled: Whether the steps share their counts, which needs a stationary problem.
    """

    bonus: Scalar | str = number(1.0, at_least=0, names=["theory"])
    delta: Scalar = number(0.05, above=0, below=1)
    log_term: Scalar | None = number(None, above=0)
    pooled: bool = option(False, check_flag)

    def _events(self, task: Task) -> int:
        """The events of one episode in the union bound."""
        return task.horizon * task.num_states * task.num_actions

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        union = math.log(self._events(task) * episodes) - jnp.log(self.delta)
        return self.replace(
            bonus=1.0 if isinstance(self.bonus, str) else self.bonus,
            log_term=union if self.log_term is None else self.log_term,
        )

    def init(self, context: Context, key: jax.Array) -> Counts:
        return Counts.empty(context.task, pooled=self.pooled)

    def update(
        self, context: Context, state: Counts, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> Counts:
        return state.add(context.task, trajectory)


class CountingEntropicAgent(CountingAgent):
    """A counting agent that optimises entropic risk.

    Attributes:
        aversion: The aversion to optimise. By default, that of the entropic risk by which the run is scored.
    """

    aversion: Scalar | None = number(None, hint="Positive is risk-averse, 0 is the mean, negative seeks risk.")

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return entropic_objective(self, risk, self.aversion)


class UCBVI(CountingAgent):
    """Value iteration for the mean on the empirical model, plus a bonus, clipped at the highest return that remains.

    After Azar, Osband and Munos (2017). Backwards over the steps, Q_h(s, a) = Ê[r + V_{h+1}(s′)] + bonus_h(s, a), where
    Ê is the mean over the n visits. A pair that was never tried gets the highest value.

    Attributes:
        bound: With L = log(HSAK/δ) and R the range of the rewards that remain, "hoeffding" is the bonus R√(L/n).
            "bernstein" is that of `rsjax.operators.BernsteinBonus`.
    """

    bound: str = option("hoeffding", check_choice, choices=["hoeffding", "bernstein"])

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        return Mean()

    def plan(self, context: Context, state: Counts, key: jax.Array) -> Decision:
        task, scale, log_term = context.task, resolved(self.bonus), resolved(self.log_term)
        hoeffding = jnp.where(state.visits() > 0, hoeffding_bonus(state, scale * task.range_to_go, log_term), jnp.inf)
        bonus = hoeffding if self.bound == "hoeffding" else bernstein_bonus(state, scale, log_term)
        return Decision(value_iteration(task, state.model(), bonus).policy)


class CVaRUCBVI(CVaRAgent, CountingAgent):
    """The shortfall recursion on the empirical model, less a bonus, clipped at 0 (Wang, Kallus and Sun, 2023).

    With y the reward so far less a threshold, Q_h(s, y, a) = Ê[V_{h+1}(s′, y + r)] − bonus_h(s, a), where Ê is the mean
    over the n visits. The threshold b maximises b − V_1(s_1, −b) / tau.

    Attributes:
        bound: With L = log(HSAK/δ) and R the range of the returns, "hoeffding" is the bonus R√(L/n). "bernstein" is
            that of `rsjax.operators.BernsteinBonus`.
    """

    bound: str = option("hoeffding", check_choice, choices=["hoeffding", "bernstein"])

    def plan(self, context: Context[CVaR], state: Counts, key: jax.Array) -> Decision:
        task, scale, log_term = context.task, resolved(self.bonus), resolved(self.log_term)
        (low, high), tau = task.return_range, context.risk.tau
        hoeffding = hoeffding_bonus(state, scale * (high - low), log_term)
        bonus = hoeffding if self.bound == "hoeffding" else bernstein_bonus(state, scale, log_term)
        shortfall = backward_induction(task, state.model(), bonus, tau=tau)
        return Decision(shortfall.greedy(best_threshold(shortfall, tau)))


class OptimisticMDP(CVaRAgent, CountingAgent):
    """Exact CVaR planning in an optimistic version of the empirical model (Bastani, Ma, Shen and Xu, 2022).

    With ε = bonus·√(L / 2n) and L = log(6SAK/δ), each transition probability is lowered by ε, and that mass goes to
    an absorbing state that pays the highest reward. The reward's CDF is lowered by ε, and that mass goes to the highest
    reward. Next state and reward stay coupled as they were observed.
    """

    def _events(self, task: Task) -> int:
        return 6 * task.num_states * task.num_actions

    def plan(self, context: Context[CVaR], state: Counts, key: jax.Array) -> Decision:
        epsilon = hoeffding_bonus(state, resolved(self.bonus), resolved(self.log_term) / 2)
        shortfall = backward_induction(context.task, state.model().replace(radius=epsilon), tau=context.risk.tau)
        return Decision(shortfall.greedy(best_threshold(shortfall, context.risk.tau)))


class RSVI2(CountingEntropicAgent):
    """Value iteration for entropic risk on the empirical model, with a bonus on the exponential scale.

    After Fei, Yang, Chen and Wang (2021). With β = −aversion, and values in [0, R] above the lowest that remains,

        exp(βQ_h(s, a)) = Ê[exp(β(r + V_{h+1}(s′)))] + bonus·(exp(βR) − 1)·√(SL/n),    L = log(HSAK/δ).

    Q is clipped at R, and a pair that was never tried gets that value.
    """

    def plan(self, context: Context[Entropic], state: Counts, key: jax.Array) -> Decision:
        task, scale, log_term = context.task, resolved(self.bonus), resolved(self.log_term)
        bonus = hoeffding_bonus(state, scale * task.range_to_go, task.num_states * log_term)
        bonus = jnp.where(state.visits() > 0, bonus, jnp.inf)
        return Decision(value_iteration(task, state.model(), bonus, aversion=context.risk.aversion).policy)


class RODI(CountingEntropicAgent):
    """Model-based distributional optimism: an entropic backup after moving mass from the worst outcomes to the best.

    After Liang and Luo (2024). The mass moved is c/2, with c = bonus·√(2SL/n) and L = log(HSAK/δ). The rewards are
    learned too, so outcomes are ordered by r + V(s′), and the best is the highest reward followed by the best state.
    """

    def plan(self, context: Context[Entropic], state: Counts, key: jax.Array) -> Decision:
        task, model = context.task, state.model()
        c = hoeffding_bonus(state, resolved(self.bonus), 2 * task.num_states * resolved(self.log_term))
        mass = jnp.where(state.visits() > 0, jnp.minimum(c / 2, 1), 1)
        highest_reward = jnp.asarray(task.step_range[1])

        def back_up(step: Index, value: jax.Array) -> Greedy:
            seen, best = model.at(step), highest_reward[step] + value.max()
            moved = _move_mass(targets_of(task, step, seen, value), seen.weight, at_step(mass, step)[..., None], best)
            return greedy_maximum(task, step, certainty_equivalent(*moved, context.risk.aversion))

        return Decision(markov_induction(task, back_up).policy)


def _move_mass(outcome: jax.Array, probs: Array, mass: jax.Array, best: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The outcomes and probabilities [S, A, C + 1] after `mass` has gone from the lowest outcomes to `best`."""
    order = jnp.argsort(outcome, -1)
    outcome = jnp.broadcast_to(jnp.take_along_axis(outcome, order, -1), probs.shape)
    probs = jnp.take_along_axis(probs, order.reshape((1,) * (3 - order.ndim) + order.shape), -1)
    kept = jnp.where(mass < 1, jnp.clip(running_total(probs) - mass, 0, probs), 0)
    return jnp.append(outcome, jnp.full_like(mass, best), -1), jnp.append(kept, mass, -1)
