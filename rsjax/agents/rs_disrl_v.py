"""RS-DisRL-V: Algorithm 2."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.confidence import Candidates, Comparison, ConfidenceAgent, ValueEstimator, ValueLSR, ValueMLE
from rsjax.agents.confidence.agent import cdf_errors, diagnostics, for_estimator, warn_if_far
from rsjax.agents.confidence.estimator import width_of
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth, resolved
from rsjax.core import Array, Index, InputError, check_memory, is_traced
from rsjax.core.numerics import once_on_host
from rsjax.hypotheses import PolicyClass, ValueClass
from rsjax.hypotheses.base import MEMORY_SHARE, SAME
from rsjax.hypotheses.greedy_policies import GreedyPolicies, under
from rsjax.hypotheses.greedy_values import optimal_chain
from rsjax.hypotheses.value_class import greedy_completeness, measure_completeness, nearest, reachable, tail_laws
from rsjax.mdp import MDP, Policy, Trajectory
from rsjax.mdp.policies.view import PolicyView
from rsjax.mdp.unrounded import on_its_lattice
from rsjax.operators import Ranking, most_optimistic
from rsjax.operators.optimism import along_chains, least_violating_chain, version_spaces
from rsjax.risk import RiskMeasure

_MOST_COUNTED = 1e30


class RSDisRLV(ConfidenceAgent):
    """RS-DisRL-V (Algorithm 2): play the policy whose version space holds the most optimistic return law.

    The problem must carry `values`, the class 𝒵, and may carry `policies`, the class Π. Episode k has three steps:

        line 4:  (π^k, Z^k) = the argmax of ρ(Z_1), over π in Π and the Z in the version space Ẑ_{k,π};
        line 5:  execute π^k, and add its trajectory to the history;
        line 6:  Ẑ_{k+1,π} = V-Est(history, 𝒵, π, γ), for every π.

    A version space is a set of *chains* (f_1, …, f_H), with one law of 𝒵 for each step. If all are empty, the agent
    acts on the chains that violate them least. `cumulative_class_regret` is the regret within Π (Theorem 7.4).

    Without `policies` it departs from the paper, and pairs each chain with one policy: the one that is greedy on it,
    at the best threshold of f_1. That needs the mean, entropic risk, CVaR, mean-CVaR, VaR, an OCE or a utility.

    Attributes:
        estimator: V-Est: "mle" (Algorithm 9), "lsr" (Algorithm 8) or a `ValueEstimator`.
        radius: γ: "tight", "theory" or a number.
        delta: The probability with which a named radius may lose the truth.
    """

    _estimators: ClassVar = {"mle": ValueMLE, "lsr": ValueLSR}
    _estimator_base: ClassVar = ValueEstimator
    _classes: ClassVar = ("values",)

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        return super().resolve(task if task.values is None else _with_policies(task, risk), risk, episodes)

    def prepare(self, task: Task, risk: RiskMeasure) -> Candidates:
        """Line 4's objective ρ(Z_1), for every pair of a policy and an f_1. It does not depend on the data."""
        listed, task = task.policies is not None, _with_policies(task, risk)
        policies, tails = task.policies, len(task.policies.rule_of[1]) if task.horizon > 1 else 1
        _check_size(task)
        values, probs = (_beliefs if listed else _greedy_beliefs)(task.start, task.values, policies, risk)
        ranking = Ranking.of(values, task.lattice.width)
        if listed:
            # Policies that differ only at the first step share a version space, so `rank` keeps the best of each.
            ranking = ranking.replace(rank=_best_of_tails(ranking.rank, policies.rest_of[0], tails))
            policies = policies[np.arange(len(policies))]
        return Candidates(policies, values, probs, ranking, self.estimator.prepare(task, risk))

    def menu(self, context: Context) -> Policy | None:
        """The listed policies. Greedy ones are as many as the chains, so each is scored when it is played."""
        return None if context.task.policies is None else context.prepared.policies

    def init(self, context: Context, key: jax.Array) -> Any:
        """Line 2: before any data, every version space is the whole class."""
        return self.estimator.init(_for_estimator(context))

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        """Line 4: choose the most optimistic policy and chain. The runner then executes the policy, which is line 5."""
        inner = _for_estimator(context)
        policies, constraints = inner.task.policies, version_spaces(self.estimator.violation(inner, state, self.radius))
        self._check_constraints(inner.task, constraints)
        violation = first_step_violation(policies, constraints)  # ≤ 0 for each f_1 of Ẑ_{k,π}
        pair = most_optimistic(context.prepared.ranking, violation)  # (π^k, Z^k_1)
        policy = _policy_of(context, pair)
        if isinstance(policies, GreedyPolicies):
            own = zip(constraints, ValueEstimator.next_rules(inner.task, policy), strict=True)
            chain = least_violating_chain([step[rule] for step, rule in own], pair)  # Z^k
            return Decision(policies.policy(policy, chain), note=(pair, constraints))
        return Decision(PolicyView.of(context.prepared.policies, policy), choice=policy, note=(pair, constraints))

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        """Line 6: add the episode to the estimator's statistics, from which `plan` reads the next version spaces."""
        inner, choice = _for_estimator(context), _policy_of(context, decision.note[0])
        return self.estimator.update(inner, state, trajectory, choice=choice, radius=self.radius, key=key)

    def final_policy(self, context: Context, state: Any, key: jax.Array) -> Policy:
        policy = self.plan(context, state, key).policy
        return policy.copy() if isinstance(policy, PolicyView) else policy

    def prepare_audit(self, context: Context, truth: Truth) -> Comparison:
        mdp, values, policies = on_its_lattice(truth.mdp), context.task.values, _for_estimator(context).task.policies
        if isinstance(policies, GreedyPolicies):
            whose, errors, regrets = "the optimal policy", jnp.zeros(0), {}
            distance, links = _compare_greedy(mdp, values, policies, optimal_chain(mdp, context.risk))
            known = mdp, values, policies
            incompleteness = np.asarray(0.0 if is_traced(known) else greedy_completeness(*known))  # It only warns.
        else:
            assert truth.menu_values is not None
            whose, errors = "some policy", cdf_errors(context.prepared.probs, truth.menu_probs)
            regrets = {"cumulative_class_regret": truth.menu_values.max() - truth.menu_values}
            distance, incompleteness, links = _compare(mdp, values, policies)
        warn_if_far(
            distance,
            f"the value class lacks the true return laws of {whose}: the CDF of the nearest candidate is {{}} away. "
            "The run goes on, with truth_in_set 0 and no guarantee of optimism.",
        )
        warn_if_far(
            incompleteness,
            "the value class is not Bellman complete: its completeness error is {}. The run goes on, and the regret "
            "bound of Theorem 7.4 does not cover it.",
        )
        return Comparison(errors, distance <= SAME, links, regrets)

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        """The number of pairs of a policy and a chain of its version space, and Conditions 7.2 and 7.3."""
        inner, choice = _for_estimator(context), _policy_of(context, decision.note[0])
        holds = [step <= 0 for step in decision.note[1]]
        kept = [step.ravel()[links].all() for step, links in zip(holds, truth.prepared.true_index, strict=True)]
        width = width_of(self.estimator, inner, state, truth.trajectory, choice, resolved(self.radius))
        if decision.choice is None:  # With no menu, the true law is known only now.
            errors = cdf_errors(context.prepared.probs, jnp.asarray(truth.probs)[None])
            truth = truth.replace(prepared=truth.prepared.replace(cdf_errors=errors))
        size = _count_chains(inner.task.policies, holds)
        return diagnostics(context, decision, truth, size, jnp.stack(kept).all(), width)

    def _check_constraints(self, task: Task, steps: list[Any]) -> None:
        shapes = ValueEstimator.shapes(task)
        if [np.shape(step) for step in steps] != shapes or any(step.dtype == bool for step in steps):
            raise InputError(
                f"{type(self.estimator).__name__}.violation returned {jax.tree.map(jax.typeof, steps)}; return numbers "
                f"of shapes {shapes}, at most 0 where the constraint holds."
            )


def _with_policies(task: Task, risk: RiskMeasure) -> Task:
    """The task, with the greedy policies of its values if it lists none."""
    if task.policies is not None:
        return task
    return task.replace(policies=GreedyPolicies.of(task, task.values.laws, risk))


def _for_estimator(context: Context) -> Context:
    if context.task.policies is None:
        context = context.replace(task=context.task.replace(policies=context.prepared.policies))
    return for_estimator(context)


def _policy_of(context: Context, pair: Index) -> Index:
    """The index of a candidate's policy or, in greedy play, of its threshold."""
    if context.task.policies is None:
        return jnp.asarray(context.prepared.policies.threshold_of)[pair]
    return pair // context.task.values.counts[0]


def first_step_violation(policies: PolicyClass | GreedyPolicies, constraints: list[jax.Array]) -> jax.Array:
    """For each f_1, the minimum over the chains that start at it of the largest violation along the chain.

    It has a row for each *tail*, which is what a policy does from the second step on. A constraint links f_h only
    to the policy's decision rule and the candidate of step h + 1, so one backward pass finds it. In greedy play there
    is one row, in which each f_1 has its own threshold.
    """

    def link(step: jax.Array, rest: jax.Array) -> jax.Array:
        return jnp.maximum(step, rest[..., None]).min(1)

    by_tail = along_chains(policies.rule_of, policies.rest_of, constraints, link)
    return policies.of_first_laws(by_tail) if isinstance(policies, GreedyPolicies) else by_tail.ravel()


def _count_chains(policies: PolicyClass | GreedyPolicies, holds: list[jax.Array]) -> jax.Array:
    def link(step: jax.Array, rest: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.einsum("tij,ti->tj", step, rest), _MOST_COUNTED)

    chains = along_chains(policies.rule_of, policies.rest_of, [step * 1.0 for step in holds], link)
    each = (
        policies.of_first_laws(chains) if isinstance(policies, GreedyPolicies) else chains.sum(1)[policies.rest_of[0]]
    )
    return jnp.minimum(each.sum(), _MOST_COUNTED)


def _check_size(task: Task) -> None:
    counts, tails = task.values.counts, [len(rules) for rules in task.policies.rule_of[1:]]
    links = sum(count * first * second for count, first, second in zip(tails, counts, counts[1:], strict=False))
    needed = 8.0 * (links + len(task.policies) * counts[0] * task.lattice.size)
    members = "thresholds" if isinstance(task.policies, GreedyPolicies) else "policies"
    what = f"{len(task.policies):,} {members} with up to {max(counts):,} return laws a step"
    check_memory(what, needed, "Use smaller classes.", share=MEMORY_SHARE)


@once_on_host
@jax.jit(static_argnums=2)
def _best_of_tails(rank: jax.Array, tail_of: jax.Array, tails: int) -> jax.Array:
    return jax.ops.segment_max(rank.reshape(len(tail_of), -1), tail_of, tails).ravel()


@once_on_host
@jax.jit
def _beliefs(start: Array, values: ValueClass, policies: PolicyClass, risk: RiskMeasure) -> tuple[Array, Array]:
    """ρ(Z_1) and the law of Z_1 for each policy and first-step candidate. The start state is part of the risk."""
    rules, laws = policies.rules[0][:, :, 0], values.laws[0][:, :, 0]
    probs = jnp.einsum("s,gsa,jsax->gjx", start, rules, laws, precision="highest")
    atoms = jnp.asarray(values.lattice.atoms)
    scores = jax.vmap(jax.vmap(lambda law: risk.value(atoms, law)))(probs)
    return scores[policies.rule_of[0]].ravel(), probs[policies.rule_of[0]].reshape(-1, len(atoms))


@once_on_host
@jax.jit
def _greedy_beliefs(
    start: Array, values: ValueClass, policies: GreedyPolicies, risk: RiskMeasure
) -> tuple[Array, Array]:
    """ρ(Z_1) and the law of Z_1 for each first-step candidate, under its own greedy rule."""
    actions = policies.of_first_laws(jnp.moveaxis(policies.rules[0][:, :, 0], -1, 1))
    probs = jnp.einsum("s,jsx->jx", start, under(values.laws[0][:, :, 0], actions), precision="highest")
    return jax.vmap(lambda law: risk.value(jnp.asarray(values.lattice.atoms), law))(probs), probs


@once_on_host
@jax.jit
def _compare(mdp: MDP, values: ValueClass, policies: PolicyClass) -> tuple[Array, Array, list[Array]]:
    """The class's distance from the true laws, its completeness error, and the constraints on the true chains."""
    steps = zip(tail_laws(mdp, policies), values.laws, reachable(mdp), strict=True)
    distances, found = zip(*(nearest(*step) for step in steps), strict=True)
    links, counts = [], values.counts
    for step in range(mdp.horizon - 1):
        target = policies.rule_of[step + 1] * counts[step + 1] + found[step + 1][policies.rest_of[step + 1]]
        links.append(target * counts[step] + found[step])
    return jnp.concatenate(distances).max(), measure_completeness(mdp, values, policies), [*links, found[-1]]


@once_on_host
def _compare_greedy(
    mdp: MDP, values: ValueClass, policies: GreedyPolicies, optimal: list[Array]
) -> tuple[Array, list[Array]]:
    """The class's distance from the laws of the `optimal` policy, and the constraints on their chain."""
    steps = zip(optimal, values.laws, reachable(mdp), strict=True)
    distances, found = zip(*(nearest(law[None], *step) for law, *step in steps), strict=True)
    threshold, counts = jnp.asarray(policies.threshold_of)[found[0]], values.counts
    links = [(threshold * counts[h + 1] + found[h + 1]) * counts[h] + found[h] for h in range(mdp.horizon - 1)]
    return jnp.concatenate(distances).max(), [*links, found[-1]]
