import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import rsjax
from rsjax import TooLargeError
from rsjax.mdp import from_outcomes
from rsjax.mdp.lattice import common_step


def repeated_draws(rewards, horizon=3, **options):
    zeros = np.zeros(len(rewards))
    return from_outcomes(zeros, zeros, zeros, zeros + 1 / len(rewards), rewards, horizon=horizon, **options)


def lattice_rewards(mdp):
    """[H, O]: what each outcome counts for on the lattice."""
    return mdp.lattice.step * (np.array(mdp.lattice.low)[:, None] + mdp.shift[:, 0, 0])


@pytest.mark.parametrize(
    ("rewards", "step"),
    [
        ([-20, -2, 0], 2),
        ([4.509999999999997, -0.5300000000000002, 7.010000000000001], 0.01),
        ([999.9999999999942, 1000.0000000000362, -420], 20),
        ([1 / 3, 1], 1 / 3),
        ([3e-12, 5e-12], 1e-12),
        ([3e15, 5e15], 1e15),
    ],
)
def test_the_common_step_is_found_through_float_noise(rewards, step):
    lattice = repeated_draws(rewards).lattice
    assert (lattice.step, lattice.exact) == (pytest.approx(step, rel=1e-9), True)


def test_rewards_with_no_common_step_are_rounded_and_say_so():
    assert common_step([np.array([1, np.sqrt(2), np.pi])], np.pi) is None
    lattice = repeated_draws([1, np.sqrt(2), np.pi]).lattice
    assert not lattice.exact
    assert "rounding error" in repr(lattice)


def test_all_rewards_zero_is_a_point_mass():
    mdp = repeated_draws([0.0])
    returns = rsjax.evaluate(mdp, rsjax.TablePolicy.markov(np.zeros((3, 1))))
    assert (returns.atoms.tolist(), returns.probs.tolist()) == ([0], [1])


@hypothesis.settings(max_examples=100)
@hypothesis.given(
    st.lists(st.integers(-(10**7), 10**7).map(lambda x: x / 99_991), min_size=1, max_size=4, unique=True),
    st.sampled_from([1, 0.9, 0.5]),
    st.sampled_from([None, 0.013, 1, 500]),
)
def test_every_return_is_an_atom_and_its_rounding_error_is_bracketed(rewards, discount, resolution):
    mdp = repeated_draws(rewards, discount=discount, resolution=resolution)
    lattice = mdp.lattice
    errors = discount ** np.arange(3)[:, None] * mdp.reward[0, 0, 0] - lattice_rewards(mdp)
    totals = [sum(path) for path in itertools.product(*errors)]
    assert lattice.error[0] - 1e-7 <= min(totals) <= max(totals) <= lattice.error[1] + 1e-7
    assert np.abs(errors).max() <= (resolution or lattice.step) / 2 + 1e-9
    assert lattice.lowest == pytest.approx(lattice_rewards(mdp).min(1).sum())
    assert lattice.highest == pytest.approx(lattice_rewards(mdp).max(1).sum())
    assert lattice.size == round((lattice.highest - lattice.lowest) / lattice.step) + 1


def test_a_discount_narrows_the_later_steps():
    lattice = repeated_draws([0, 8], discount=0.5).lattice
    assert (lattice.step, lattice.high, lattice.levels) == (2, (4, 2, 1), (1, 5, 7, 8))


def test_the_rounded_mdp_pays_its_lattice_points_with_no_discount():
    rounded = repeated_draws([0, 1], discount=0.9, resolution=0.25).rounded()
    assert (rounded.discount, rounded.lattice.exact) == (1, True)
    assert rounded.reward[:, 0, 0, 1].tolist() == [1, 1, 0.75]


def test_too_fine_a_resolution_is_refused_with_one_that_fits():
    with pytest.raises(TooLargeError, match=r"resolution 1e-12 gives .* such as \d"):
        repeated_draws([0, 1], resolution=1e-12)
