"""RS-DisRL-V with no list of policies, against enumeration."""

import functools
import itertools

import jax
import numpy as np
import pytest

import rsjax
from rsjax import InputError, Problem, TooLargeError, agents, envs, hypotheses, risk
from rsjax.agents import Task
from rsjax.cli.classes import attach_classes
from rsjax.cli.plugins import Folder
from rsjax.hypotheses.policy_class import step_rules
from tests.bellman.models import lava
from tests.confidence import pseudocode
from tests.confidence.test_pseudocode import CVAR, A, H, M, S, mdp_of, record, steps

pytestmark = pytest.mark.usefixtures("quick_compile")

KERNELS = np.random.default_rng(3).dirichlet(np.ones(S * M) / 2, (3, S, A)).reshape(3, S, A, S, M)
START = np.array([0.6, 0.4])


@pytest.fixture(scope="module")
def models():
    return hypotheses.ModelClass.of(map(mdp_of, KERNELS[:2]))


def greedy(threshold, distributions, so_far):
    """The action with the least mean shortfall."""
    return pseudocode.first_best(-distributions @ np.maximum(threshold - so_far - np.arange(distributions.shape[1]), 0))


def believed(first):
    """The best CVaR of a first-step candidate [S, A, X], and the largest threshold that has it."""
    values = []
    for b in range(H + 1):
        distribution = sum(START[s] * first[s, greedy(b, first[s], 0)] for s in range(S))
        values.append(b - distribution @ np.maximum(b - np.arange(H + 1), 0) / CVAR.tau)
    return max(values), H - pseudocode.first_best(values[::-1])


@pytest.mark.parametrize(
    ("name", "literal", "radius"),
    [pytest.param("lsr", pseudocode.ValueLSR, 0.5, marks=pytest.mark.slow), ("mle", pseudocode.ValueMLE, 4.0)],
)
def test_it_plays_greedily_on_the_most_optimistic_chain_of_the_literal_version_spaces(models, name, literal, radius):
    problem = Problem(models[0], values=hypotheses.greedy_closure(models, CVAR))
    distributions, counts = problem.values.laws, problem.values.counts
    values, own = zip(*map(believed, distributions[0][:, :, 0]), strict=True)
    spaces = {b: literal(distributions, functools.partial(greedy, b), radius) for b in sorted(set(own))}
    shapes = [(len(spaces), counts[1]), (len(spaces), counts[2]), (1, 1)]
    agent, task = agents.RSDisRLV(name, radius), Task.of(problem)
    np.testing.assert_allclose(agent.resolve(task, CVAR, 25).prepare(task, CVAR).values, values)
    sizes = set()
    for violation, first, seen, key, _, policy, width in record(problem, agent, CVAR, 25):
        chains = {chain for b, space in spaces.items() for chain in space.chains() if own[chain[0]] == b}
        kept = {
            f[:-1]
            for f in itertools.product(*map(range, counts), [0])
            if all(violation[h][list(spaces).index(own[f[0]]) * (h < 2), f[h + 1], f[h]] <= 0 for h in range(H))
        }
        assert kept == chains
        starts = np.isin(range(counts[0]), [chain[0] for chain in chains])
        assert first == pseudocode.first_best(np.where(starts, values, -np.inf))
        rules, cells = step_rules(problem.mdp, policy), [(h, s, y) for h, s in np.ndindex(H, S) for y in range(h + 1)]
        played, at = [pseudocode.rule(rules, *cell).argmax() for cell in cells], spaces[own[first]].at
        greedy_ones = ([greedy(own[first], at(h, s, y)[f[h]], y) for h, s, y in cells] for f in chains if f[0] == first)
        assert played in greedy_ones

        ends = np.cumsum([np.prod(shape) for shape in shapes])
        draws = np.split(np.asarray(jax.random.uniform(key, (ends[-1],))), ends[:-1])
        for row, (b, space) in enumerate(spaces.items()):
            expected = space.add(steps(seen), [draws[h].reshape(shapes[h])[row * (h < 2)] for h in range(H)])
            assert b != own[first] or width == pytest.approx(expected)
        sizes.add(len(chains))
    assert len(spaces) > 1
    assert len(sizes) > 3


@pytest.fixture(scope="module")
def every_distribution():
    """Model 0's return distribution under each of the 4,096 deterministic policies of the state and reward so far."""
    occupancy = np.zeros((1, S, H + 1))
    occupancy[0, :, 0] = START
    for h in range(H):
        rules = np.array(list(itertools.product(range(A), repeat=S * (h + 1)))).reshape(-1, S, h + 1)
        after = np.zeros((len(occupancy), len(rules), S, H + 1))
        for s, y, r in np.ndindex(S, h + 1, M):
            after[..., y + r] += occupancy[:, s, y, None, None] * KERNELS[0, s, rules[:, s, y], :, r]
        occupancy = after.reshape(-1, S, H + 1)
    return occupancy.sum(1)


def kinked(returns):
    return jax.numpy.minimum(2.5 * returns, 0.25 * returns)


MEASURES = {
    "entropic": (risk.Entropic(1.5), lambda distributions, z: -np.log(distributions @ np.exp(-1.5 * z)) / 1.5),
    "var": (risk.VaR(0.3), lambda distributions, z: (distributions.cumsum(1) < 0.3).sum(1)),
    "oce": (risk.OCE(kinked), lambda distributions, z: (z + distributions @ np.asarray(kinked(z[:, None] - z))).max(1)),
    "utility": (risk.ExpectedUtility(jax.numpy.sqrt), lambda distributions, z: distributions @ np.sqrt(z)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MEASURES)
def test_the_optimal_values_of_the_truth_promise_and_reach_the_best_of_all_policies(every_distribution, name):
    (measure, definition), mdp = MEASURES[name], mdp_of(KERNELS[0])
    task = Task.of(Problem(mdp, values=hypotheses.optimal_values(hypotheses.ModelClass.of([mdp]), measure)))
    prepared, returns = agents.RSDisRLV().resolve(task, measure, 1).prepare(task, measure), np.arange(H + 1.0)
    cdf = pseudocode.cdf_to_go([KERNELS[0]] * H, step_rules(mdp, prepared.policies.policy(0, [0] * H)))
    played = np.diff([START @ [cdf(0, x, s, 0) for s in range(S)] for x in range(-1, H + 1)])
    best = definition(every_distribution, returns).max()
    np.testing.assert_allclose([prepared.values[0], definition(played[None], returns)[0]], best, rtol=1e-6)


@pytest.mark.slow
def test_the_greedy_closure_is_complete_and_the_optimal_values_are_not(models):
    builders = hypotheses.greedy_closure, hypotheses.optimal_values
    errors = [hypotheses.completeness_error(Problem(models[0], values=build(models, CVAR)), CVAR) for build in builders]
    assert errors[0] < 1e-12 < 0.01 < errors[1]


@pytest.mark.slow
def test_a_run_from_a_toml_table_is_optimistic_within_its_bound_and_hands_over_the_optimal_policy(tmp_path):
    tables, measure = {"values": {"kind": "optimal", "risk": "cvar:0.5"}}, risk.CVaR(0.5)
    problem = attach_classes(envs.hidden_arm(gap=0.4, horizon=1), tables, Folder(tmp_path))
    run = rsjax.simulate(problem, agents.RSDisRLV("lsr"), measure, jax.random.key(0), episodes=200)
    seen, wrong = run.diagnostics, np.cumsum(run.diagnostics["set_size"] == 2)
    assert seen["truth_in_set"].all()
    assert 0 < wrong[-1] < 200
    # Until the first model is ruled out, the agent believes in an arm that wins with 0.9, and plays one with 0.5.
    np.testing.assert_allclose(seen["optimistic_value"], 0.8, rtol=1e-5)
    np.testing.assert_allclose(run.cumulative_regret, 0.8 * wrong, rtol=1e-5)
    np.testing.assert_allclose([seen["cumulative_cdf_error"], seen["cumulative_width"]], [0.4 * wrong] * 2, rtol=1e-5)
    assert run.policy.action_probs(0, 0, 0.0).tolist() == [0, 1]


def test_refusals(models):
    with pytest.raises(InputError, match="has no greedy rule"):
        hypotheses.optimal_values(models, "wang:0.5")
    with pytest.raises(InputError, match="give a ModelClass"):
        hypotheses.greedy_closure([models[0]], "mean")
    with pytest.raises(TooLargeError, match="Use fewer models or steps"):
        hypotheses.optimal_values(hypotheses.ModelClass.of([lava(horizon=200)]), CVAR)
