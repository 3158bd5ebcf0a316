"""Fed the same trajectories and draws, each algorithm gives the sets and choices of its printed pseudocode."""

import itertools

import jax
import numpy as np
import pytest

from rsjax import Problem, agents, hypotheses, risk
from rsjax.agents import Context, Task
from rsjax.bellman import distributional
from rsjax.core.numerics import to_device, to_host
from rsjax.hypotheses.policy_class import step_rules
from rsjax.mdp import from_arrays, rollout
from rsjax.operators.statistics.finite import least_violations
from tests.confidence import pseudocode

pytestmark = pytest.mark.usefixtures("quick_compile")

H, S, A, M = 3, 2, 2, 2
CVAR = risk.CVaR(0.4)


def record(problem, agent, measure, episodes):
    """In float64, each episode's violation, choice, trajectories, update key, f_1's violation, policy and width."""
    task = Task.of(problem)
    agent = agent.resolve(task, measure, episodes)
    prepared = agent.prepare(task, measure)
    with jax.enable_x64(True):
        context, world = to_device((Context(task, measure, prepared), problem.mdp))

        def episode(state, key):
            playing, updating = jax.random.split(key)
            decision = agent.plan(context, state, key)
            if decision.executed is None:
                seen = rollout(world, decision.policy, playing)
            else:
                seen = jax.vmap(rollout, (None, 0, 0))(world, decision.executed, jax.random.split(playing, H))
            choice, violation, _ = decision.note
            starts = least_violations(context.task.policies, violation) if task.policies else violation
            inner, index, unlisted = context.prepared.for_estimator(context), decision.choice, None
            if index is None:  # Greedy play.
                index, unlisted = context.prepared.choice(task, choice), decision.policy
            width = agent.estimator.set_width(inner, state, seen, choice=index, radius=agent.radius)
            noted = (violation, choice, seen, jax.random.key_data(updating), starts, unlisted, width)
            return agent.update(context, state, decision, seen, updating), noted

        keys = jax.random.split(jax.random.key(0), episodes)
        records = to_host(jax.lax.scan(episode, agent.init(context, keys[0]), keys)[1])
    return [jax.tree.map(lambda leaf, k=k: leaf[k], records) for k in range(episodes)]


def steps(seen):
    columns = (seen.observation[..., :-1], seen.level[..., :-1], seen.action, seen.shift, seen.observation[..., 1:])
    return np.stack(columns, -1).tolist()


def mdp_of(kernel):
    arrival = kernel.sum(-1)
    given = np.where(arrival[..., None] > 0, kernel / np.maximum(arrival, 1e-300)[..., None], 1 / M)
    return from_arrays(arrival, np.arange(M), reward_probs=given, horizon=H, start=[0.6, 0.4])


def product_class(rewards):
    """Per-step kernels, their problem and the shared reward distribution. The first kernels rule some outcomes out."""
    rng = np.random.default_rng(3)
    shape = {"independent": (1, 1, S, A, 1), "dependent": (1, 1, S, A, S), "unknown": (H, 3, S, A, S)}[rewards]
    distribution, arrival = rng.dirichlet(np.ones(M), shape), rng.dirichlet(np.ones(S), (H, 3, S, A))
    arrival[:, 0, 0, 0] = [1, 0]
    classes = arrival[..., None] * distribution
    models = hypotheses.product_models([[mdp_of(kernel) for kernel in step] for step in classes])
    shared = None if rewards == "unknown" else np.broadcast_to(distribution[0, 0], (S, A, S, M))
    return classes, Problem(models[14], models=models), shared


def assert_optimistic(choice, members, values):
    assert choice == pseudocode.first_best(np.where(members, values, -np.inf))


@pytest.mark.parametrize("agent", [agents.RSDisRLM("mle", 3.0), agents.RSDisRLLowRank(radius=6.0)], ids=["5", "6"])
def test_likelihood_sets(agent):
    classes, problem, _ = product_class("dependent")
    values, history, sizes = hypotheses.optimal_plans(problem.models, CVAR).values, [], set()
    for violation, choice, seen, *_ in record(problem, agent, CVAR, 50):
        members = pseudocode.model_mle(classes, history, agent.radius)
        np.testing.assert_array_equal(violation <= 0, members)
        assert_optimistic(choice, members, values)
        history += steps(seen) if seen.action.ndim == 2 else [steps(seen)]
        sizes.add(members.sum())
    assert len(sizes) > 3


@pytest.mark.parametrize(
    ("rewards", "measure", "radius", "stored"),
    [
        ("independent", CVAR, 0.01, True),
        pytest.param("dependent", risk.Entropic(1.0), 0.03, True, marks=pytest.mark.slow),
        pytest.param("unknown", CVAR, 0.5, True, marks=pytest.mark.slow),
        pytest.param("dependent", CVAR, 0.03, False, marks=pytest.mark.slow),
    ],
)
def test_algorithm_4(rewards, measure, radius, stored, monkeypatch):
    if not stored:
        monkeypatch.setattr(distributional, "MOST_STORED_ENTRIES", 0)
    classes, problem, distribution = product_class(rewards)
    plans, literal = (
        hypotheses.optimal_plans(problem.models, measure),
        pseudocode.ModelLSR(classes, radius, distribution),
    )
    thetas, sizes = list(itertools.product(*classes)), set()
    assert (agents.ModelLSR().prepare(Task.of(problem), measure).cdfs.table is not None) == stored
    for violation, choice, seen, *_, width in record(problem, agents.RSDisRLM("lsr", radius), measure, 80):
        members = literal.confidence_set()
        np.testing.assert_array_equal(violation <= 0, members)
        assert_optimistic(choice, members, plans.values)
        policy = step_rules(problem.mdp, plans.copy_policy(int(choice)))
        assert width == pytest.approx(literal.add(steps(seen), pseudocode.cdf_to_go(thetas[choice], policy)))
        sizes.add(members.sum())
    assert len(sizes) > 3


@pytest.fixture(scope="module")
def value_problem():
    """Randomised policies that use the reward so far, two of which share their last two rules."""
    rng = np.random.default_rng(5)
    kernels = rng.dirichlet(np.ones(S * M), (2, S, A)).reshape(2, S, A, S, M)
    models = hypotheses.ModelClass.of(map(mdp_of, kernels))
    utilities = rng.normal(size=(3, H, S, H, A))
    utilities[1, 1:] = utilities[0, 1:]
    policies = hypotheses.softmax_policies(models[0], utilities, sharpness=2.0)
    return Problem(models[1], values=hypotheses.closure_values(models, policies), policies=policies)


@pytest.mark.parametrize(
    ("name", "literal", "radius"), [("lsr", pseudocode.ValueLSR, 0.2), ("mle", pseudocode.ValueMLE, 2.0)]
)
def test_version_spaces(value_problem, name, literal, radius):
    problem, classes = value_problem, value_problem.policies
    distributions, shapes = problem.values.laws, agents.ValueEstimator.shapes(Task.of(problem))
    spaces = [literal(distributions, step_rules(problem.mdp, policy), radius) for policy in classes]
    first = [
        np.einsum("s,sa,jsax->jx", problem.mdp.start, space.policy[0][:, 0], distributions[0][:, :, 0])
        for space in spaces
    ]
    values = [pseudocode.cvar(distribution, 0.4) for distribution in np.concatenate(first)]
    every, sizes = np.array(list(itertools.product(*(range(len(step)) for step in distributions), [0]))), set()
    for violation, choice, seen, key, starts, _, width in record(problem, agents.RSDisRLV(name, radius), CVAR, 30):
        counts = [rules * targets for rules, targets, _ in shapes]
        draws = np.split(np.asarray(jax.random.uniform(key, (sum(counts),))), np.cumsum(counts)[:-1])
        members = np.zeros((len(classes), len(distributions[0])), bool)
        for index, space in enumerate(spaces):
            tail = classes.rest_of[0][index]
            rules = [classes.rule_of[1][tail], classes.rule_of[2][classes.rest_of[1][tail]], 0]
            kept = np.all([violation[h][rules[h], every[:, h + 1], every[:, h]] <= 0 for h in range(H)], 0)
            chains = space.chains()
            assert set(map(tuple, every[kept, :-1].tolist())) == chains
            members[index, [chain[0] for chain in chains]] = True
            own = space.add(steps(seen), [draws[h].reshape(shapes[h][:2])[rules[h]] for h in range(H)])
            assert index != choice // len(distributions[0]) or width == pytest.approx(own)
            sizes.add(len(chains))
        np.testing.assert_array_equal(starts.reshape(-1, len(distributions[0]))[classes.rest_of[0]] <= 0, members)
        assert_optimistic(choice, members.ravel(), values)
    assert len(sizes) > 10
