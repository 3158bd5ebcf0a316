"""The two promises: programs written against a release keep working, and what it stored still opens."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import rsjax
from tests.release import interface, sweeps

FIXTURES = Path(__file__).parents[1] / "fixtures" / "0.1.0"
RELEASED = json.loads((FIXTURES / "interface.json").read_text(encoding="utf-8"))


def test_every_released_name_takes_its_parameters_in_their_order_with_their_defaults():
    for path, released in RELEASED["names"].items():
        current = interface.parameters(interface.resolve(path))
        if released is None:
            continue
        kept = [parameter for parameter in current if parameter[0] in {name for name, _, _ in released}]
        assert kept == released, path
        positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
        assert current[: len(positional)] == positional, path
        added = [parameter for parameter in current if parameter not in kept]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), path


def test_every_released_command_keeps_its_arguments_and_flags():
    current = interface.commands()
    for name, released in RELEASED["commands"].items():
        assert current[name]["arguments"] == released["arguments"], name
        assert {flag: current[name]["flags"][flag] for flag in released["flags"]} == released["flags"], name
        assert not any(now[0] for flag, now in current[name]["flags"].items() if flag not in released["flags"]), name


def test_every_released_configuration_key_keeps_its_default():
    current = interface.configuration()
    for table, released in RELEASED["configuration"].items():
        assert {key: current[table][key] for key in released} == released
        assert "required" not in [default for key, default in current[table].items() if key not in released]


@pytest.mark.parametrize("name", sweeps.SWEEPS)
@pytest.mark.filterwarnings("ignore:.*not Bellman complete:rsjax.RsjaxWarning")
@pytest.mark.usefixtures("quick_compile")
def test_a_released_sweep_opens_and_goes_on_as_the_release_would(name, tmp_path):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder, unbroken = tmp_path / "sweep", rsjax.open_results(tmp_path / "unbroken.nc")
    stored = rsjax.open_results(folder)
    xr.testing.assert_allclose(stored, unbroken.sel(episode=stored.episode))
    assert stored.episode[-1] == sweeps.FINISHED

    problem = sweeps.SWEEPS[name]()[0]
    for agent in stored.agent.values.tolist():
        policy = rsjax.sweep.open_policy(folder, agent=agent, seed=1)
        value = rsjax.risk.parse(sweeps.CVAR)(rsjax.evaluate(problem, policy))
        assert value <= stored.optimum_upper.item() + 1e-5, agent

    resumed = sweeps.run(name, sweeps.EPISODES, out=folder)
    assert resumed.played_episodes == resumed.agent.size * 2 * (sweeps.EPISODES - sweeps.INTERRUPTED)
    for variable, values in unbroken.data_vars.items():
        if "episode" in values.dims:
            before = {"episode": slice(sweeps.INTERRUPTED)}
            np.testing.assert_array_equal(resumed[variable].sel(before), values.sel(before), err_msg=variable)
            np.testing.assert_allclose(resumed[variable], values, rtol=1e-4, atol=1e-4, err_msg=variable)
