"""Best responses: the policy that minimises an expected penalty of the return, and the law that it gets.

The planners that need many of them are written as searches: generators that yield penalties and are sent the
responses. The searches of a whole stack of models then advance together, through one compiled program.
"""

import operator
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.penalties.recursion import minimise
from rsjax.bellman.penalties.windows import Penalty
from rsjax.core import Array, Scalar, is_traced
from rsjax.core.numerics import as_stack, member, to_device, to_host
from rsjax.core.numerics.stacks import BATCH_ENTRIES
from rsjax.mdp import MDP, Distribution, TablePolicy
from rsjax.operators import forward_push, prepare_push
from rsjax.operators.forward.host import push_on_host
from rsjax.risk import RiskMeasure


class Response(NamedTuple):
    """A best response: its expected penalty, the law of its return, and the risk measure of that law."""

    expected: Array
    probs: Array
    value: Scalar


class SearchResult(NamedTuple):
    """The penalty whose response is the best so far, that response's value, and a bound on the optimum."""

    penalty: np.ndarray
    value: float
    upper: float


Search: TypeAlias = Generator[list[np.ndarray], list[Response], SearchResult]


def batch_entries(models: MDP) -> int:
    """What one model's recursion counts for in a batch. At most 256 models share one."""
    return max(2 * models.num_states * models.num_actions * models.lattice.size, BATCH_ENTRIES // 256)


def batch_size(models: MDP) -> int:
    """How many recursions on the models of a stack to run at once."""
    return max(1, BATCH_ENTRIES // batch_entries(models))


def _as_penalty(values: Array) -> Penalty:
    """The penalty with these values. Its smallest neighbouring values are a safe scale for ties."""
    sizes = jnp.abs(values) if is_traced(values) else np.abs(values)
    return Penalty(values, scale=(sizes[1:] + sizes[:-1]).min() if len(values) > 1 else 0.0)


def respond(mdp: MDP, risk: RiskMeasure, penalty: Array) -> tuple[Response, TablePolicy]:
    """The best response to a penalty of each of the N returns. It can be traced."""
    found = minimise(mdp, _as_penalty(penalty))
    if is_traced(found):
        probs: Any = forward_push(mdp, found.policy, prepare_push(mdp))
        return Response(found.expected[0], probs, risk.value(jnp.asarray(mdp.lattice.atoms), probs)), found.policy
    found = to_host(found)
    probs = push_on_host(mdp, found.policy).probs
    return Response(found.expected[0], probs, risk(Distribution(mdp.lattice.atoms, probs))), found.policy


@jax.jit
def _respond_batch(models: MDP, risk: RiskMeasure, indices: Array, penalties: Array) -> tuple[Response, TablePolicy]:
    return jax.vmap(lambda index, penalty: respond(member(models, index), risk, penalty))(indices, penalties)


def run_searches(models: MDP, risk: RiskMeasure, searches: Sequence[Search]) -> tuple[Array, Array, TablePolicy]:
    """Run one search for each model of a stack, and return the values, upper bounds and policies, stacked."""
    alone = len(searches) == 1
    size = 1 if alone else min(batch_size(models), 2 * len(searches))
    models = member(models, 0) if alone else to_device(models)

    def batches(requests: list[tuple[int, np.ndarray]]) -> Iterator[tuple[Response, TablePolicy]]:
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            if alone:
                yield as_stack(respond(models, risk, batch[0][1]))
                continue
            indices, penalties = map(np.array, zip(*batch, *batch[:1] * (size - len(batch)), strict=True))
            answer = to_host(_respond_batch(models, risk, indices, penalties))
            yield jax.tree.map(operator.itemgetter(slice(len(batch))), answer)

    waiting, finished = {index: next(search) for index, search in enumerate(searches)}, {}
    while waiting:
        asked = [(index, penalty) for index, penalties in waiting.items() for penalty in penalties]
        responses = (Response(*row) for part, _ in batches(asked) for row in zip(*map(np.asarray, part), strict=True))
        for index, penalties in list(waiting.items()):
            try:
                waiting[index] = searches[index].send([next(responses) for _ in penalties])
            except StopIteration as stop:
                finished[index] = stop.value
                del waiting[index]

    results = [finished[index] for index in range(len(searches))]
    parts = [policy for _, policy in batches([(index, found.penalty) for index, found in enumerate(results)])]
    policies = parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    return np.array([found.value for found in results]), np.array([found.upper for found in results]), policies
