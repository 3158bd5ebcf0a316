"""The complexity measures of infinite classes, against known values and against finite lists of their members."""

import itertools
import math

import numpy as np
import pytest

import rsjax
from rsjax import envs, hypotheses
from rsjax.core import TooLargeError
from rsjax.hypotheses import bracketing_number, covering_number, covers, eluder, eluder_dimension, witness_rank
from rsjax.mdp import from_arrays
from tests.hypotheses.definitions import mdp_of

pytestmark = pytest.mark.usefixtures("quick_compile")


def die(probs, horizon=2):
    return from_arrays([[[1.0]]], range(len(probs)), reward_probs=[[probs]], horizon=horizon)


@pytest.mark.parametrize("kind", ["mixture", pytest.param("family", marks=pytest.mark.slow)])
def test_bernoulli_distributions(kind):
    if kind == "mixture":
        coins = hypotheses.linear_mixture([die([1, 0]), die([0, 1])])
    else:
        coins = hypotheses.parametric_models(lambda theta: die([1 - theta[0], theta[0]]), [(0, 1)])
    for epsilon in (3, 0.3, 0.25, 0.13, 1e-6):
        assert covering_number(coins, epsilon) == (math.ceil(1 / epsilon),) * 2
        assert bracketing_number(coins, epsilon) == (math.ceil(2 / epsilon),) * 2
    # The gaps of coins whose biases differ by c, at the inputs that are t times the indicator of a head.
    sizes = np.geomspace(0.01, 1, 400)
    for epsilon in (1, 0.6, 0.1, 0.03):
        assert eluder_dimension(coins, epsilon) == (eluder.scaled_length(np.outer(sizes, sizes), epsilon),) * 2


def test_weights_of_their_own_at_each_step_multiply_the_covers():
    coins = hypotheses.linear_mixture([die([0.75, 0.25], 3), die([0.25, 0.75], 3)], shared=False)
    assert (covering_number(coins, 0.13), bracketing_number(coins, 0.13)) == ((4**3,) * 2, (8**3,) * 2)
    with pytest.raises(TooLargeError, match="digits"):
        covering_number(hypotheses.linear_mixture([die([1, 0], 500), die([0, 1], 500)], shared=False), 1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_is_measured_like_a_fine_grid_of_its_members(seed):
    """The grid needs no more than the class, and the class no more than the grid at a scale less its spacing."""
    kernels = np.random.default_rng(seed).dirichlet(np.ones(4) / 3, (3, 2, 2))
    mixture = hypotheses.linear_mixture([mdp_of(kernel.reshape(2, 2, 2, 2), 2) for kernel in kernels])
    weights = np.array([(i, j, 60 - i - j) for i in range(61) for j in range(61 - i)]) / 60
    members = np.tensordot(weights, kernels, 1).reshape(len(weights), 4, 4)
    lower, upper = covering_number(mixture, 0.15)
    assert 4 < lower <= covering_number(members, 0.15 - 0.03).upper
    assert covers.packing(members, 0.3) <= upper < 20 * lower
    lower, upper = bracketing_number(mixture, 0.3)
    assert 4 < lower <= bracketing_number(members, 0.3 - 0.1).upper
    assert covers.packing(members, 0.3) <= upper
    # Each difference of two members is a multiple of one from the centre to the edge.
    angles, sizes = np.linspace(0, np.pi, 300), np.geomspace(0.05, 1, 40)
    moves = np.stack([np.cos(angles), np.sin(angles), -np.cos(angles) - np.sin(angles)], 1)
    moves = np.kron(sizes[:, None], 2 * moves / np.abs(moves).sum(1, keepdims=True))
    marks = np.array(list(itertools.product([0, 1], repeat=4)))
    found = eluder.scaled_length(np.abs(moves @ (kernels @ marks.T).reshape(3, -1)), 0.05)
    lower, upper = eluder_dimension(mixture, 0.05)
    assert 0.7 * found <= lower <= upper
    assert found <= upper < 3 * lower


def test_the_sides_of_a_die_are_separate_problems():
    """Each side but the last has the sequence of a coin, whose bias the earlier sides leave free."""
    dice, coins = (hypotheses.linear_mixture([die(side) for side in np.eye(sides)]) for sides in (4, 2))
    assert eluder_dimension(dice, 0.01).lower == 3 * eluder_dimension(coins, 0.01).lower


def test_the_dimension_of_a_mixture_does_not_grow_with_the_states():
    small, large = (eluder_dimension(envs.random_mixture(states=states), 0.01) for states in (4, 40))
    assert small.lower <= large.upper < 1.2 * small.upper < 3 * large.lower


@pytest.mark.slow
def test_a_family_and_a_mixture_that_are_the_same_class_have_bounds_that_meet():
    def family(theta):
        return die([theta[0], (1 - theta[0]) * theta[1], (1 - theta[0]) * (1 - theta[1])])

    same = hypotheses.parametric_models(family, [(0, 1)] * 2), hypotheses.linear_mixture(list(map(die, np.eye(3))))
    for measure in (eluder_dimension, covering_number, bracketing_number):
        lowers, uppers = zip(*(measure(models, 0.05) for models in same), strict=True)
        assert 10 < min(lowers) <= max(lowers) <= min(uppers)


def test_the_witness_rank_of_the_mixtures_of_hidden_arms():
    """W[θ, θ′] is the error of θ′ on the arm that θ plays. The upper bound counts the arms."""
    problem = envs.hidden_arm(actions=3)
    mixed = rsjax.Problem(problem.mdp, models=hypotheses.linear_mixture(list(problem.models)))
    weights = np.random.default_rng(0).dirichlet(np.ones(3), 20)
    # The truth is the last arm, so its error is the sum of the other two.
    rank = np.linalg.matrix_rank(np.abs(weights - [0, 0, 1]).T[weights.argmax(1)])
    assert witness_rank(mixed, "mean") == (rank, 3) == (2, 3)
