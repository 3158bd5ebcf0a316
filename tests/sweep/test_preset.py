"""The preset turns on what applies, and leaves what the user has set."""

from pathlib import Path

import numpy as np
import pytest

import rsjax
from rsjax import Grid, agents, envs
from rsjax.agents import Replan
from rsjax.cli.config import read_config, sweep_of
from rsjax.mdp import from_outcomes
from rsjax.sweep.arguments import SweepRequest
from rsjax.sweep.cells import prepare_sweep
from tests.sweep.toys import bandit

CHANGING = from_outcomes([0, 0], [0, 0], [0, 0], [1, 1], [0, 1], step=[0, 1], horizon=2)


def settings(request):
    return {entry.name: (entry.agent.growth, getattr(entry.agent.agent, "pooled", None)) for entry in request.entries}


def test_every_agent_gets_what_its_user_has_left_open():
    learners = {
        "linear": agents.LinearCVaR(),
        "apart": agents.UCBVI(pooled=False),
        "rare": Replan(agents.CVaRUCBVI(), 2),
        "both": Grid(agents.OptimisticMDP(), pooled=[False, True]),
        "uniform": agents.Uniform(),
    }
    problems = {"open": bandit(), "stated": rsjax.Problem(bandit(), return_range=(-1, 2))}
    request = SweepRequest(problems, learners, "cvar:0.5", 10, 1, preset="practical")
    assert settings(request) == {
        "linear": (1.01, True),
        "apart": (1.01, False),
        "rare[replan=2]": (2, True),
        "both[pooled=False]": (1.01, False),
        "both[pooled=True]": (1.01, True),
        "uniform": (1.01, None),
    }
    assert [problem.return_range for problem in request.problems.values()] == ["reachable", (-1, 2)]


def test_steps_are_pooled_only_on_problems_that_are_known_not_to_change():
    request = SweepRequest({"a": bandit(), "b": CHANGING}, agents.UCBVI(), "mean", 10, 1, preset="practical")
    assert [cell.parameters.agent.agent.pooled for cell in prepare_sweep(request).cells.flat] == [True, False]
    sampled = SweepRequest(envs.trading(), agents.LinearCVaR(), "mean", 10, 1, preset="practical")
    assert settings(sampled) == {"LinearCVaR": (1.01, False)}


@pytest.mark.slow
def test_a_preset_plays_as_its_settings_do_and_is_recorded_once():
    problem, options = envs.riverswim(states=3, horizon=3), {"episodes": 1e4, "seeds": 2}
    short = rsjax.run(problem, agents.UCBVI(), "mean", preset="practical", **options)
    long = rsjax.run(
        rsjax.Problem(problem, return_range="reachable"), Replan(agents.UCBVI(pooled=True)), "mean", **options
    )
    np.testing.assert_array_equal(short.cumulative_regret, long.cumulative_regret)
    assert (short.agent.item(), short.preset) == ("UCBVI", "practical")
    assert (long.agent.item(), long.attrs.get("preset")) == ("UCBVI[replan=1.01]", None)


def from_file(folder, top, agent):
    (path := folder / "sweep.toml").write_text(
        f'{top}\nseeds = 1\nrisk = "mean"\nenv.source = "riverswim"\nagents.a = {{kind = "ucbvi", {agent}}}'
    )
    return sweep_of(read_config(path)[0], path, out=Path())[0]


def test_a_file_gives_the_preset_leap_and_episodes_with_an_exponent(tmp_path):
    request = from_file(tmp_path, 'episodes = 1e12\nrecord = 2.5e11\npreset = "practical"', "leap = false")
    assert settings(request) == {"a": (1.01, True)}
    assert not request.entries[0].agent.leap
    assert request.points.tolist() == [250_000_000_000 * quarter for quarter in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("top", "agent", "message"),
    [
        ('episodes = 9\npreset = "practicle"', "bonus = 1", "Did you mean 'practical'"),
        ("episodes = 9", "leap = false", "add replan = 1.01"),
        ("episodes = 9", 'replan = 2, leap = "no"', "leap is 'no'"),
        *(
            (f"episodes = {count}", "bonus = 1", "whole number from 1 to")
            for count in ("2.5", "2e15", "inf", "nan", "true")
        ),
    ],
)
def test_bad_values_are_refused(tmp_path, top, agent, message):
    with pytest.raises(rsjax.InputError, match=message):
        from_file(tmp_path, top, agent)
