import pytest
from click.testing import CliRunner

import rsjax
from rsjax.cli import main
from tests.sweep.commands import write_sweep


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The results of the commands' sweep, run in one go in this process."""
    folder = tmp_path_factory.mktemp("unbroken")
    outcome = CliRunner().invoke(main, ["run", str(write_sweep(folder)), "--out", str(folder / "out")])
    assert outcome.exit_code == 0, outcome.output
    return rsjax.open_results(folder / "out")


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")
