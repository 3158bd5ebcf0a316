"""Value classes: for each step, candidate laws of the reward-to-go (Assumption 7.1)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

from rsjax.bellman import backup
from rsjax.bellman.distributional import law_shape, step_back
from rsjax.core import Array, InputError, is_traced, static
from rsjax.core.numerics import at_step, at_step_on_host, first_minimum, map_in_batches, member, once_on_host
from rsjax.hypotheses.base import HypothesisClass, check_size, distinct, drop_levels, listed, move_levels
from rsjax.hypotheses.greedy_policies import GreedyPolicies, under
from rsjax.hypotheses.model_class import ModelClass
from rsjax.hypotheses.policy_class import PolicyClass
from rsjax.mdp import MDP, Lattice, Problem, ProblemLike, as_mdp
from rsjax.mdp.build import PROBABILITY_TOLERANCE
from rsjax.mdp.inputs import probability_array
from rsjax.mdp.unrounded import on_its_lattice
from rsjax.risk import RiskMeasure, parse


class ValueClass(HypothesisClass):
    """Z_1 × … × Z_H: for each step, J candidates for the law of the reward-to-go from every (state, level, action).

    Build one with `ValueClass.of`, `closure_values`, `model_values`, `greedy_closure` or `optimal_values`. A *chain*
    takes one candidate from each step.

    Attributes:
        laws: For each step, [J, S, levels, A, X] probabilities as in `rsjax.bellman.reward_to_go`. One level serves
            all if no candidate depends on the reward so far.
        lattice: The lattice that gives levels and the X rewards-to-go their meaning.
    """

    slot: ClassVar[str] = "values"

    laws: tuple[Array, ...]
    lattice: Lattice = static()

    @classmethod
    def of(cls, problem: ProblemLike, laws: Sequence[Any]) -> Self:
        """The class of these candidates. Only the sizes, actions and lattice of `problem` are used.

        ``laws[h]`` is [J, S, levels, A, X], or [J, S, A, X] for laws that ignore the reward so far. There are
        ``lattice.levels[h]`` levels and X = ``lattice.size - levels + 1`` rewards-to-go, from the least upwards.
        """
        mdp, tables = as_mdp(problem), listed("laws", laws, object)
        if len(tables) != mdp.horizon:
            raise InputError(f"laws has {len(tables)} entries and the horizon is {mdp.horizon}; give one per step.")
        return cls(tuple(_checked(mdp, step, table) for step, table in enumerate(tables)), mdp.lattice)

    def replace(self, **changes: Any) -> Self:
        """The class with other `laws` on the same lattice, which gives them their meaning and cannot be replaced."""
        return self._with(**changes) if changes.keys() == {"laws"} else super().replace(**changes)

    def __repr__(self) -> str:
        return f"ValueClass({' × '.join(f'{count:,}' for count in self.counts)} laws)"

    @property
    def counts(self) -> tuple[int, ...]:
        """J at each step."""
        return tuple(len(laws) for laws in self.laws)

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return len(self.laws), self.laws[0].shape[1], self.laws[0].shape[3]

    def _possible_rewards(self) -> list[np.ndarray]:
        ends = zip(self.lattice.low, self.lattice.high, strict=True)
        return [self.lattice.step * np.array([low, min(low + 1, high), high], float) for low, high in ends]

    def _on_lattice(self, lattice: Lattice) -> Self:
        def move(step: int) -> np.ndarray:
            laws = move_levels(np.asarray(self.laws[step]), step, self.lattice, lattice)
            to_go = self.lattice.step * (sum(self.lattice.low[step:]) + np.arange(laws.shape[-1], dtype=float))
            width = lattice.size - lattice.levels[step] + 1
            places = np.clip(np.round(to_go / lattice.step).astype(int) - sum(lattice.low[step:]), 0, width - 1)
            return laws @ (places[:, None] == np.arange(width))

        return self if self._fits(lattice) else type(self)(tuple(map(move, range(len(self.laws)))), lattice)


def _checked(mdp: MDP, step: int, table: Any) -> np.ndarray:
    laws, shape = probability_array(f"laws[{step}]", table), law_shape(mdp, step)
    markov = (shape[0], *shape[2:])
    if laws.shape[1:] not in (shape, markov) or not len(laws):
        raise InputError(
            f"laws[{step}] has shape {laws.shape}; after the axis of candidates it must be {shape} or {markov}."
        )
    exists = at_step_on_host(mdp.allowed, step)[:, None]
    laws = (laws if laws.ndim == 5 else laws[:, :, None]) * exists[..., None]
    sums = laws.sum(-1)
    for place in np.argwhere(exists & ((np.abs(sums - 1) > PROBABILITY_TOLERANCE) | (laws < 0).any(-1))):
        raise InputError(
            f"laws[{step}] of candidate {place[0]}, state {mdp.labels.states[place[1]]!r}, action "
            f"{mdp.labels.actions[place[3]]!r} sums to {sums[*place]:.6g}; give probabilities that are at least 0 and "
            "sum to 1."
        )
    return drop_levels(laws / np.where(exists, sums, 1)[..., None])


def closure_values(models: ModelClass, policies: PolicyClass) -> ValueClass:
    """The last step's reward laws, closed under the Bellman operator of every model and decision rule.

    The class is Bellman complete whenever each step of the truth is that of some model. Step h has up to
    (models that differ at h) × (rules of step h + 1) × (laws of step h + 1) laws, so it suits horizons of 3 or 4.
    """
    mdp, policies = _paired(models, policies)
    steps: list[np.ndarray] = []
    for step in reversed(range(mdp.horizon)):
        firsts = differing_at(models, step)
        rules, following = (policies.rules[step + 1], steps[0]) if steps else (None, None)
        check_size(
            f"return laws at step {step}",
            len(firsts) * (len(policies.rules[step + 1]) * len(steps[0]) if steps else 1),
            8 * math.prod(law_shape(mdp, step)),
            "The closure grows exponentially with the horizon: use fewer steps, models or policies, or model_values.",
        )
        laws = _images_of_each(member(models.mdps, firsts), following, rules, step)
        steps.insert(0, without_repeats(laws))
    return ValueClass(tuple(steps), mdp.lattice)


def model_values(models: ModelClass, policies: PolicyClass) -> ValueClass:
    """The reward-to-go laws of every policy in every model.

    The class holds the true laws whenever `models` holds the truth, and is seldom Bellman complete.
    """
    mdp, policies = _paired(models, policies)
    tails = max((len(rules) for rules in policies.rule_of[1:]), default=1)
    entries = sum(math.prod(law_shape(mdp, step)) for step in range(mdp.horizon))
    check_size("return laws at one step", len(models) * tails, 8 * entries, "Use fewer models, policies or steps.")
    return ValueClass(tuple(map(without_repeats, _tail_laws_of_each(models.mdps, policies))), mdp.lattice)


def completeness_error(problem: Problem, risk: RiskMeasure | str | None = None) -> float:
    """How far the problem's value class is from Bellman completeness under its policy class (Assumption 7.1).

    It is the largest, over steps h, rules π and candidates f of step h + 1, of the distance from T_π f to the nearest
    candidate of step h. A distance is the largest difference of CDFs over the (state, level, action) that can occur.
    For a problem with no policies, give the `risk`: the rules are then f's own greedy ones.
    """
    if getattr(problem, "values", None) is None or (problem.policies is None) == (risk is None):
        raise InputError(
            "completeness_error needs Problem(mdp, values=..., policies=...), or else Problem(mdp, values=...) and "
            "the risk measure of greedy play."
        )
    mdp, values = on_its_lattice(problem.mdp), problem.values
    if risk is None:
        return float(once_on_host(measure_completeness)(mdp, values, problem.policies))
    return greedy_completeness(mdp, values, GreedyPolicies.of(mdp, values.laws, parse(risk)))


@jax.jit
def measure_completeness(mdp: MDP, values: ValueClass, policies: PolicyClass) -> jax.Array:
    """`completeness_error`, for tracing."""
    errors = []
    for step, cells in enumerate(reachable(mdp)):
        following, rules = (values.laws[step + 1], policies.rules[step + 1]) if step + 1 < mdp.horizon else (None, None)
        images = _images(mdp, following, rules, step)
        errors.append(nearest(images.reshape(-1, *images.shape[-4:]), values.laws[step], cells)[0].max())
    return jnp.stack(errors).max()


@once_on_host
def greedy_completeness(mdp: MDP, values: ValueClass, policies: GreedyPolicies) -> float:
    """`completeness_error` for greedy play. It takes one step and one threshold at a time, and cannot be traced."""
    errors = []
    for step, cells in enumerate(reachable(mdp)):
        for following in _greedy_targets(values, policies, step + 1):
            errors.append(nearest(step_back_each(mdp, following, step), values.laws[step], cells)[0].max())
    return float(max(errors))


def _greedy_targets(values: ValueClass, policies: GreedyPolicies, step: int) -> Iterator[Array]:
    """The laws [J, S, levels, X] of a step under their own rules, once for each threshold whose rules are new."""
    if step == len(values.laws):
        return iter([np.ones((1, values.laws[0].shape[1], 1, 1))])
    different = distinct(np.asarray(policies.rules[step]))[0]
    return (under(values.laws[step], np.moveaxis(rules, -1, 0)) for rules in different)


def tail_laws(mdp: MDP, policies: PolicyClass) -> list[Array]:
    """For each step h, the laws [tails of step h + 1, S, levels, A, X] of the reward-to-go in `mdp`."""
    laws = [backup(mdp, mdp.horizon - 1)[None]]
    for step in reversed(range(mdp.horizon - 1)):
        rules = jnp.asarray(policies.rules[step + 1])[policies.rule_of[step + 1]]
        following = jnp.asarray(laws[0])[policies.rest_of[step + 1]]
        laws.insert(0, jax.vmap(_back_up, (None, 0, 0, None))(mdp, following, rules, step))
    return laws


@once_on_host
@jax.jit
def reachable(mdp: MDP) -> list[jax.Array]:
    """For each step, the [S, levels, A] that some policy can reach."""
    cells, seen = [], jnp.asarray(mdp.start)[:, None] > 0
    for step in range(mdp.horizon):
        cells.append(seen[..., None] & at_step(mdp.allowed, step)[:, None])
        state, shift, chance = (at_step(table, step)[:, None] for table in (mdp.next_state, mdp.shift, mdp.probability))
        level = jnp.arange(seen.shape[1])[:, None, None] + shift
        unseen = jnp.zeros((mdp.num_states, mdp.lattice.levels[step + 1]), bool)
        seen = unseen.at[state, level].max(cells[-1][..., None] & (chance > 0))
    return cells


def nearest(laws: Array, candidates: Array, cells: Array) -> tuple[Array, Array]:
    """For each of `laws`, the distance to the nearest candidate on `cells`, and that candidate's index."""
    if laws.shape[2] == candidates.shape[2] == 1:
        cells = cells.sum(1)[:, None] > 0
    if not is_traced(laws, candidates, cells):  # Every step has its own shapes, so compiling would take the longer.
        shape = (*cells.shape, laws.shape[-1])
        rows = (np.broadcast_to(each, (len(each), *shape))[:, cells].cumsum(-1) for each in (laws, candidates))
        distances = cdist(*(each.reshape(len(each), -1) for each in rows), "chebyshev")
        return distances.min(1), distances.argmin(1)
    cdfs = candidates.cumsum(-1)

    def search(law: jax.Array) -> tuple[jax.Array, jax.Array]:
        return first_minimum((jnp.abs(cdfs - law.cumsum(-1)) * cells[..., None]).max((1, 2, 3, 4)))

    return map_in_batches(search, (laws,), len(cdfs) * laws[0].size)


def _back_up(mdp: MDP, following: Array, rule: Array, step: int) -> Array:
    shape = law_shape(mdp, step + 1)
    return backup(mdp, step, jnp.broadcast_to(following, shape), jnp.broadcast_to(rule, shape[:3]))


def _images(mdp: MDP, following: Array | None, rules: Array | None, step: int) -> Array:
    """T_π f for every rule and candidate of the next step: [G, J, S, levels, A, X]."""
    if following is None or rules is None:
        return backup(mdp, step)
    over_candidates = jax.vmap(_back_up, (None, 0, None, None))
    return jax.vmap(over_candidates, (None, None, 0, None))(mdp, following, rules, step)


step_back_each = jax.jit(jax.vmap(step_back, (None, 0, None)), static_argnums=2)
_images_of_each = once_on_host(jax.jit(jax.vmap(_images, (0, None, None, None)), static_argnums=3))
_tail_laws_of_each = once_on_host(jax.jit(jax.vmap(tail_laws, (0, None))))


def differing_at(models: ModelClass, step: int) -> np.ndarray:
    """The first model with each of the class's kernels at `step`."""
    kernels = np.exp(np.moveaxis(at_step_on_host(models.log_probs, step), -1, 0))
    return np.unique(distinct(kernels)[1], return_index=True)[1]


def without_repeats(laws: np.ndarray) -> np.ndarray:
    """The distinct laws among [..., S, levels, A, X], with one level if none depends on it."""
    return distinct(drop_levels(laws.reshape(-1, *laws.shape[-4:])))[0]


def _paired(models: ModelClass, policies: PolicyClass) -> tuple[MDP, PolicyClass]:
    """One of the models, and the policies on their lattice."""
    if not isinstance(models, ModelClass) or not isinstance(policies, PolicyClass):
        raise InputError(
            f"models is a {type(models).__name__} and policies a {type(policies).__name__}; give a ModelClass and a "
            "PolicyClass."
        )
    mdp = models[0]
    policies._check(mdp)
    return mdp, policies._on_lattice(mdp.lattice)
