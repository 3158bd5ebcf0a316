"""RS-DisRL-V: Algorithm 2."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.confidence import Candidates, Comparison, ConfidenceAgent, ValueEstimator, ValueLSR, ValueMLE
from rsjax.agents.confidence.agent import cdf_errors, diagnostics, for_estimator, warn_if_far
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth
from rsjax.core import Array, InputError, check_memory
from rsjax.core.numerics import once_on_host
from rsjax.hypotheses import PolicyClass, ValueClass
from rsjax.hypotheses.base import MEMORY_SHARE, SAME
from rsjax.hypotheses.value_class import measure_completeness, nearest, reachable, tail_laws
from rsjax.mdp import MDP, Trajectory
from rsjax.mdp.policies.view import PolicyView
from rsjax.operators import Ranking, most_optimistic
from rsjax.operators.optimism import along_chains, version_spaces
from rsjax.risk import RiskMeasure

_MOST_COUNTED = 1e30


class RSDisRLV(ConfidenceAgent):
    """RS-DisRL-V (Algorithm 2): play the policy whose version space holds the most optimistic return law.

    The problem must carry `values` and `policies`, the classes 𝒵 and Π. Episode k has three steps:

        line 4:  (π^k, Z^k) = the argmax of ρ(Z_1), over π in Π and the Z in the version space Ẑ_{k,π};
        line 5:  execute π^k, and add its trajectory to the history;
        line 6:  Ẑ_{k+1,π} = V-Est(history, 𝒵, π, γ), for every π.

    A version space is a set of *chains* (f_1, …, f_H), with one law of 𝒵 for each step. If all are empty, the agent
    acts on the chains that violate them least. `cumulative_class_regret` is the regret within Π (Theorem 7.4).

    Attributes:
        estimator: V-Est: "mle" (Algorithm 9), "lsr" (Algorithm 8) or a `ValueEstimator`.
        radius: γ: "tight", "theory" or a number.
        delta: The probability with which a named radius may lose the truth.
    """

    _estimators: ClassVar = {"mle": ValueMLE, "lsr": ValueLSR}
    _estimator_base: ClassVar = ValueEstimator
    _classes: ClassVar = ("values", "policies")

    def prepare(self, task: Task, risk: RiskMeasure) -> Candidates:
        """Line 4's objective ρ(Z_1), for every pair of a policy and an f_1. It does not depend on the data."""
        policies, tails = task.policies, len(task.policies.rule_of[1]) if task.horizon > 1 else 1
        _check_size(task)
        values, probs = _beliefs(task.start, task.values, policies, risk)
        # Policies that differ only at the first step share a version space, so `rank` keeps the best of each.
        ranking = Ranking.of(values, task.lattice.width)
        ranking = ranking.replace(rank=_best_of_tails(ranking.rank, policies.rest_of[0], tails))
        tables = self.estimator.prepare(task, risk)
        return Candidates(policies[np.arange(len(policies))], values, probs, ranking, tables)

    def init(self, context: Context, key: jax.Array) -> Any:
        """Line 2: before any data, every version space is the whole class."""
        return self.estimator.init(for_estimator(context))

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        """Line 4: choose the most optimistic policy and chain. The runner then executes the policy, which is line 5."""
        constraints = version_spaces(self.estimator.violation(for_estimator(context), state, self.radius))
        self._check_constraints(context.task, constraints)
        violation = first_step_violation(context.task.policies, constraints)  # ≤ 0 for each f_1 of Ẑ_{k,π}
        pair = most_optimistic(context.prepared.ranking, violation)  # (π^k, Z^k_1)
        policy = pair // context.task.values.counts[0]
        return Decision(PolicyView.of(context.prepared.policies, policy), choice=policy, note=(pair, constraints))

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        """Line 6: add the episode to the estimator's statistics, from which `plan` reads the next version spaces."""
        return self.estimator.update(
            for_estimator(context), state, trajectory, choice=decision.choice, radius=self.radius, key=key
        )

    def prepare_audit(self, context: Context, truth: Truth) -> Comparison:
        distance, incompleteness, links = _compare(truth.mdp, context.task.values, context.task.policies)
        warn_if_far(
            distance,
            "the value class lacks the true return laws of some policy: the CDF of the nearest candidate is {} away. "
            "The run goes on, with truth_in_set 0 and no guarantee of optimism.",
        )
        warn_if_far(
            incompleteness,
            "the value class is not Bellman complete: its completeness error is {}. The run goes on, and the regret "
            "bound of Theorem 7.4 does not cover it.",
        )
        assert truth.menu_values is not None
        regrets = {"cumulative_class_regret": truth.menu_values.max() - truth.menu_values}
        return Comparison(cdf_errors(context.prepared.probs, truth.menu_probs), distance <= SAME, links, regrets)

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        """The number of pairs of a policy and a chain of its version space, and Conditions 7.2 and 7.3."""
        holds = [step <= 0 for step in decision.note[1]]
        kept = [step.ravel()[links].all() for step, links in zip(holds, truth.prepared.true_index, strict=True)]
        return diagnostics(context, decision, truth, _count_chains(context.task.policies, holds), jnp.stack(kept).all())

    def _check_constraints(self, task: Task, steps: list[Any]) -> None:
        shapes = ValueEstimator.shapes(task)
        if [np.shape(step) for step in steps] != shapes or any(step.dtype == bool for step in steps):
            raise InputError(
                f"{type(self.estimator).__name__}.violation returned {jax.tree.map(jax.typeof, steps)}; return numbers "
                f"of shapes {shapes}, at most 0 where the constraint holds."
            )


def first_step_violation(policies: PolicyClass, constraints: list[jax.Array]) -> jax.Array:
    """For each f_1, the minimum over the chains that start at it of the largest violation along the chain.

    It has a row for each *tail*, which is what a policy does from the second step on. A constraint links f_h only
    to the policy's decision rule and the candidate of step h + 1, so one backward pass finds it.
    """

    def link(step: jax.Array, rest: jax.Array) -> jax.Array:
        return jnp.maximum(step, rest[..., None]).min(1)

    return along_chains(policies.rule_of, policies.rest_of, constraints, link).ravel()


def _count_chains(policies: PolicyClass, holds: list[jax.Array]) -> jax.Array:
    def link(step: jax.Array, rest: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.einsum("tij,ti->tj", step, rest), _MOST_COUNTED)

    chains = along_chains(policies.rule_of, policies.rest_of, [step * 1.0 for step in holds], link).sum(1)
    return jnp.minimum(chains[policies.rest_of[0]].sum(), _MOST_COUNTED)


def _check_size(task: Task) -> None:
    counts, tails = task.values.counts, [len(rules) for rules in task.policies.rule_of[1:]]
    links = sum(count * first * second for count, first, second in zip(tails, counts, counts[1:], strict=False))
    needed = 8.0 * (links + len(task.policies) * counts[0] * task.lattice.size)
    what = f"{len(task.policies):,} policies with up to {max(counts):,} return laws a step"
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
def _compare(mdp: MDP, values: ValueClass, policies: PolicyClass) -> tuple[Array, Array, list[Array]]:
    """The class's distance from the true laws, its completeness error, and the constraints on the true chains."""
    steps = zip(tail_laws(mdp, policies), values.laws, reachable(mdp), strict=True)
    distances, found = zip(*(nearest(*step) for step in steps), strict=True)
    links, counts = [], values.counts
    for step in range(mdp.horizon - 1):
        target = policies.rule_of[step + 1] * counts[step + 1] + found[step + 1][policies.rest_of[step + 1]]
        links.append(target * counts[step] + found[step])
    return jnp.concatenate(distances).max(), measure_completeness(mdp, values, policies), [*links, found[-1]]
