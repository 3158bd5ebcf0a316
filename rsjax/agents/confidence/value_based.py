"""RS-DisRL-V (Algorithm 2)."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Context, Task, Truth
from rsjax.agents.confidence.estimator import ValueEstimator
from rsjax.agents.confidence.meta import Candidates, Comparison, ConfidenceAgent, cdf_errors, for_estimator, warn_if_far
from rsjax.agents.confidence.value_estimators import ValueLSR, ValueMLE
from rsjax.core.errors import InputError
from rsjax.core.kernels import settle
from rsjax.core.node import Leaf
from rsjax.core.numerics import once_on_host
from rsjax.hypotheses import PolicyClass, ValueClass
from rsjax.hypotheses.base import SAME, check_memory
from rsjax.hypotheses.values import measure_completeness, nearest, reachable, tail_laws
from rsjax.mdp import MDP, TablePolicy
from rsjax.risk import RiskMeasure

_MOST_COUNTED = 1e30


class RSDisRLV(ConfidenceAgent):
    """RS-DisRL-V (Algorithm 2): play the policy whose version space holds the most optimistic return law.

    The problem must carry `values` and `policies`. A version space is a set of chains (f_1, …, f_H), and each
    constraint links f_h only to the rule and candidate of step h + 1, so one backward pass finds the feasible f_1.
    `cumulative_class_regret` is the regret against the best policy of the class, which Theorem 7.4 bounds.

    Attributes:
        estimator: "mle" (Algorithm 9), "lsr" (Algorithm 8) or a `ValueEstimator`.
        radius: γ: "tight", "theory" or a number.
        delta: The probability with which a named radius may lose the truth.
    """

    _estimators: ClassVar = {"mle": ValueMLE, "lsr": ValueLSR}
    _estimator_base: ClassVar = ValueEstimator
    _classes: ClassVar = ("values", "policies")

    def prepare(self, task: Task, risk: RiskMeasure) -> Candidates:
        """No constraint involves the first rule, so policies that differ only there share their version space."""
        candidates = super().prepare(task, risk)
        tails = len(task.policies.rule_of[1]) if task.horizon > 1 else 1
        return candidates.replace(rank=_best_of_tails(candidates.rank, task.policies.rest_of[0], tails))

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
        regrets = {"cumulative_class_regret": truth.menu_values.max() - truth.menu_values}
        return Comparison(cdf_errors(context.prepared.probs, truth.menu_probs), distance <= SAME, links, regrets)

    def _candidates(self, task: Task, risk: RiskMeasure) -> tuple[TablePolicy, Leaf, Leaf]:
        policies, counts = task.policies, task.values.counts
        tails = [len(rules) for rules in policies.rule_of[1:]]
        links = sum(count * first * second for count, first, second in zip(tails, counts, counts[1:], strict=False))
        check_memory(
            f"{len(policies):,} policies with up to {max(counts):,} return laws a step",
            8.0 * (links + len(policies) * counts[0] * task.lattice.size),
            "Use smaller classes.",
        )
        return policies[np.arange(len(policies))], *_beliefs(task.start, task.values, policies, risk)

    def _constraints(self, context: Context, state: Any) -> list[jax.Array]:
        steps = self.estimator.violation(for_estimator(context), state, self.radius)
        shapes = ValueEstimator.shapes(context.task)
        if [np.shape(step) for step in steps] != shapes or any(step.dtype == bool for step in steps):
            raise InputError(
                f"{type(self.estimator).__name__}.violation returned {jax.tree.map(jax.typeof, steps)}; return numbers "
                f"of shapes {shapes}, at most 0 where the constraint holds."
            )
        return list(steps)

    def _violation(self, task: Task, constraints: list[jax.Array]) -> jax.Array:
        """For each tail of the second step and each f_1, the worst constraint of the best chain that starts there."""

        def link(step: jax.Array, rest: jax.Array) -> jax.Array:
            return jnp.maximum(step, rest[..., None]).min(1)

        return _along_chains(task.policies, constraints, link).ravel()

    def _inspect(self, task: Task, constraints: list[jax.Array], truth: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The size counts the pairs of a policy and a chain of its version space."""

        def link(step: jax.Array, rest: jax.Array) -> jax.Array:
            return jnp.minimum(jnp.einsum("tij,ti->tj", step, rest), _MOST_COUNTED)

        holds = [step <= 0 for step in constraints]
        chains = _along_chains(task.policies, [step * 1.0 for step in holds], link).sum(1)
        size = chains[task.policies.rest_of[0]].sum()
        kept = [step.ravel()[links].all() for step, links in zip(holds, truth, strict=True)]
        return jnp.minimum(size, _MOST_COUNTED), jnp.stack(kept).all()


def _along_chains(
    policies: PolicyClass, steps: list[jax.Array], link: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """A backward pass to [tails, J], in which `link` joins a step's [tails, J', J] to the rest's [tails, J']."""
    rest = steps[-1][0]
    for step in reversed(range(len(steps) - 1)):
        rest = settle(link(steps[step][policies.rule_of[step + 1]], rest[policies.rest_of[step + 1]]))
    return rest


@once_on_host
@jax.jit(static_argnums=2)
def _best_of_tails(rank: jax.Array, tail_of: jax.Array, tails: int) -> jax.Array:
    return jax.ops.segment_max(rank.reshape(len(tail_of), -1), tail_of, tails).ravel()


@once_on_host
@jax.jit
def _beliefs(start: Leaf, values: ValueClass, policies: PolicyClass, risk: RiskMeasure) -> tuple[Leaf, Leaf]:
    """ρ(Z_1) and the law of Z_1 for each policy and first-step candidate. The start state is part of the risk."""
    rules, laws = policies.rules[0][:, :, 0], values.laws[0][:, :, 0]
    probs = jnp.einsum("s,gsa,jsax->gjx", start, rules, laws, precision="highest")
    atoms = jnp.asarray(values.lattice.atoms)
    scores = jax.vmap(jax.vmap(lambda law: risk.value(atoms, law)))(probs)
    return scores[policies.rule_of[0]].ravel(), probs[policies.rule_of[0]].reshape(-1, len(atoms))


@once_on_host
@jax.jit
def _compare(mdp: MDP, values: ValueClass, policies: PolicyClass) -> tuple[Leaf, Leaf, list[Leaf]]:
    """The class's distance from the true laws, its completeness error, and the constraints on the true chains."""
    steps = zip(tail_laws(mdp, policies), values.laws, reachable(mdp), strict=True)
    distances, found = zip(*(nearest(*step) for step in steps), strict=True)
    links, counts = [], values.counts
    for step in range(mdp.horizon - 1):
        target = policies.rule_of[step + 1] * counts[step + 1] + found[step + 1][policies.rest_of[step + 1]]
        links.append(target * counts[step] + found[step])
    return jnp.concatenate(distances).max(), measure_completeness(mdp, values, policies), [*links, found[-1]]
