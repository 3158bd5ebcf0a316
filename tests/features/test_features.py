import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

import rsjax
from rsjax import agents, envs, features, io, risk
from rsjax.cli import main
from tests.features.worlds import Drift, polynomials

pytestmark = pytest.mark.usefixtures("quick_compile")
POINTS = np.random.default_rng(0).uniform([-1.5, 0], [1.5, 4], (30, 2))
BOX = [-1, 0], [1, 4]


def values(function):
    return np.asarray(jax.jit(jax.vmap(function))(POINTS), float)


def test_one_tiling_names_the_cell_of_a_histogram():
    cells = np.digitize(POINTS[:, 0], [-1 / 3, 1 / 3]) * 4 + np.digitize(POINTS[:, 1], [1, 2, 3])
    tiles = features.Tiles(*BOX, bins=[3, 4])
    np.testing.assert_array_equal(values(tiles.index), cells)
    np.testing.assert_array_equal(values(tiles), np.eye(12)[cells])


@pytest.mark.parametrize(("low", "count", "each"), [(0, 100, 1), (0, 41, 1), (-7, 25, 3), (0, 49, 7)])
def test_whole_numbers_fall_in_the_tiles_that_they_begin(low, count, each):
    numbers = np.arange(count * each)
    found = jax.jit(jax.vmap(features.Tiles(low, low + count * each, count).index))(low + numbers[:, None])
    np.testing.assert_array_equal(found, numbers // each)


def test_the_square_of_a_subclass_is_that_of_its_own_features():
    class Stretched(features.RadialBases):
        def __call__(self, observation):
            return super().__call__(observation / 2)

    plain, square = values(Stretched(*BOX, 3)), values(Stretched(*BOX, 3)._square)
    np.testing.assert_allclose(square @ square.T, (plain @ plain.T) ** 2, atol=1e-5)


def test_several_tilings_share_the_fraction_of_a_tile_that_two_points_have_in_common():
    tiles = features.Tiles(0, 1, bins=5, tilings=8)
    assert tiles([0.31]) @ tiles([0.36]) == pytest.approx(6 / 8)
    assert tiles([0.31]) @ tiles([0.52]) == 0


def test_radial_bases_are_normalised_bumps_and_their_short_square_is_exact():
    bases = features.RadialBases(*BOX, centres=[3, 5], width=0.7)
    centres = np.array([(x, y) for x in (-1, 0, 1) for y in range(5)])
    bumps = np.exp(-((POINTS[:, None] - centres) ** 2).sum(-1) / (2 * 0.7**2))
    bumps /= np.linalg.norm(bumps, axis=1, keepdims=True)
    np.testing.assert_allclose(values(bases), bumps, atol=1e-5)
    square = values(bases._square)
    assert square.shape[1] == 5 * 9
    np.testing.assert_allclose(square @ square.T, (bumps @ bumps.T) ** 2, atol=1e-5)


def test_random_fourier_features_approach_the_gaussian_kernel():
    found, scaled = values(features.RandomFourier(*BOX, size=20_000, width=0.5)), POINTS / [1, 2]
    np.testing.assert_allclose(found @ found.T, np.exp(-((scaled[:, None] - scaled) ** 2).sum(-1) / 2), atol=0.03)


class Halves(features.Basis):
    def __call__(self, observation):
        return jnp.array([observation[0] < 0, observation[0] >= 0])

    def index(self, observation):
        return jnp.int32(observation[0] < 0)  # The wrong way round.


class Powers(features.Basis):
    count: int = 3

    def __call__(self, observation):
        return observation[0] ** jnp.arange(self.count)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "needs a tabular MDP or features"),
        (lambda: np.ones((3, 2, 2)), "Give a function from an observation"),
        (lambda: features.Tiles, "Give a function from an observation"),
        (lambda: lambda observation, action: observation, r"it must take \(observation\)"),
        (lambda: lambda observation: jnp.ones(4), r"float\d+\[4\]; they must be an array \[2, d\]"),
        (lambda: lambda observation: jnp.ones((3, 2)), r"must be an array \[2, d\]"),
        (lambda: lambda observation: [[1.0], [0.0]], "are a list of 2"),
        (lambda: lambda observation: jnp.eye(2) * jnp.log(observation[0]), r"observation \[-0.*not all finite"),
        (lambda: lambda observation: jnp.zeros((2, 2)), "are 0 at all"),
        (lambda: lambda observation: jnp.eye(2) if observation[0] > 0 else -jnp.eye(2), "cannot be traced"),
        (lambda: lambda observation: np.eye(2) * np.cos(observation[0]), "cannot be traced"),
        (lambda: lambda observation: jnp.ones((2, 100)), "φ ⊗ φ has 5,050"),
        (Powers, "cannot be traced.*rsjax.static"),
        (Halves, "not the one-hot vector"),
        (lambda: features.Tiles([0, 0], [1, 1]), "low has 2 entries, and an observation has 1"),
        (lambda: features.Tiles(1, 0), "low below high"),
        (lambda: features.Tiles(-np.inf, 0), "finite number"),
        (lambda: features.Tiles(0, 1, bins=2.5), "whole number"),
        (lambda: features.Tiles(0, 1, bins=10**6, tilings=2), "over 1,000,000 features"),
        (lambda: features.RandomFourier(0, 1, size=7), "must be even"),
    ],
)
def test_bad_features_are_refused_before_any_episode(make, message):
    with pytest.raises(rsjax.InputError, match=message):
        rsjax.sweep.estimate(rsjax.Problem(Drift(), features=make()), agents.LinearCVaR(), "mean", episodes=9, seeds=1)


def test_a_table_takes_no_function():
    with pytest.raises(rsjax.InputError, match=r"array \[S, A, d\]"):
        rsjax.Problem(envs.history_matters(), features=polynomials)


def actions(policy):
    return [int(policy(step, [x], 0.2)) for step in range(3) for x in (-0.9, -0.2, 0.4, 0.9)]


def test_a_stored_policy_acts_as_before_and_knows_the_function_that_it_needs(tmp_path):
    problem, path = rsjax.Problem(Drift(), features=polynomials), tmp_path / "policy.npz"
    agent = agents.Replan(agents.LinearCVaR(), rule="doubling")
    policy = rsjax.simulate(problem, agent, risk.CVaR(0.9), jax.random.key(0), episodes=200).policy
    io.save_policy(path, policy, problem)
    assert set(actions(policy)) == {0, 1}
    assert actions(io.load_policy(path, problem)) == actions(io.load_policy(path).with_features(polynomials))
    assert actions(io.load_policy(path, problem)) == actions(policy)
    assert io.Actor(path, problem).act([0.9]) == policy(0, [0.9], 0.0)
    with pytest.raises(rsjax.InputError, match="acts on your features polynomials"):
        io.Actor(path).act([0.9])
    with pytest.raises(rsjax.InputError, match="not the polynomials on which"):
        io.load_policy(path).with_features(lambda observation: polynomials(-observation))
    with pytest.raises(rsjax.InputError, match="not the polynomials on which"):
        io.load_policy(path).with_features(lambda observation: polynomials(jnp.minimum(observation, 50)))
    with pytest.raises(rsjax.InputError, match=r"the problem has \(1, \(1,\)\)"):
        io.load_policy(path, type("Single", (Drift,), {"num_actions": 1})())
    with pytest.raises(rsjax.InputError, match="are NaN"):
        policy(0, [1e30], 0.0)
    with pytest.raises(rsjax.InputError, match=r"observation has shape \(2,\)"):
        policy(0, [0.1, 0.2], 0.0)


CONFIG = """
episodes = 60
seeds = 1
record = 60
rollouts = 50
risk = "mean"
keep_policies = true
[env]
source = "tests.features.worlds:Drift"
[env.features]
{}
[agents.lsvi]
kind = "lsvi-ucb"
"""


def command(folder, table):
    (folder / "sweep.toml").write_text(CONFIG.format(table))
    return CliRunner().invoke(main, ["run", str(folder / "sweep.toml"), "--out", str(folder / "out")])


@pytest.mark.slow
def test_a_file_runs_with_ready_features_and_its_policy_needs_no_problem(tmp_path):
    assert "Did you mean" in command(tmp_path, 'kind = "tile"').stderr
    assert "high is missing" in command(tmp_path, 'kind = "tiles"\nlow = -1').stderr
    assert command(tmp_path, 'kind = "tiles"\nlow = -1\nhigh = [1]\nbins = 2').exit_code == 0
    policy = rsjax.sweep.open_policy(tmp_path / "out")
    assert policy.features.source.bins == (2,)
    assert policy(2, [-0.5], 0.0) == 0  # The last step pays x·(action − ½) on average.
    assert "bins" in command(tmp_path, 'kind = "tiles"\nlow = -1\nhigh = [1]\nbins = 3').stderr


@pytest.mark.slow
def test_a_sweep_notices_that_its_own_features_have_changed(tmp_path):
    source = "import jax.numpy as jnp\ndef phi(observation):\n    return jnp.eye(2) * (observation[0] + {})"
    (tmp_path / "mine.py").write_text(source.format(2.5))
    assert command(tmp_path, 'kind = "mine.py:phi"').exit_code == 0
    (tmp_path / "mine.py").write_text(source.format(3.5))
    assert "has changed, so lsvi is played again" in command(tmp_path, 'kind = "mine.py:phi"').stderr
