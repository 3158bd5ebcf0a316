"""JAX's cache of compiled programs, after a kill has cut an entry short."""

import click
import jax
import numpy as np
import pytest
from click.testing import CliRunner
from jax.experimental.compilation_cache import compilation_cache

from rsjax.cli import main


@click.command()
def double():
    def doubled(x):
        return 2 * x

    assert jax.jit(doubled)(np.float32(3)) == 6


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(main.commands, "double", double)
    before = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(str(tmp_path))
    compilation_cache.reset_cache()
    yield tmp_path
    compilation_cache.set_cache_dir(before)
    compilation_cache.reset_cache()


def warnings_of_a_run():
    return CliRunner().invoke(main, ["double"], catch_exceptions=False).stderr.splitlines()


@pytest.mark.parametrize("kept", [0, 100])
def test_an_entry_that_was_cut_short_heals(folder, kept):
    assert not warnings_of_a_run()
    (entry,) = folder.glob("*doubled*-cache")
    entry.write_bytes(entry.read_bytes()[:kept])
    (other := folder / "jit_other-0-cache").touch()
    (text,) = warnings_of_a_run()
    assert f"in {folder} was damaged" in text
    assert not warnings_of_a_run()
    assert entry.stat().st_size > kept
    assert other.exists()


def test_an_entry_that_cannot_be_replaced_is_reported_with_its_folder(folder):
    warnings_of_a_run()
    (entry,) = folder.glob("*doubled*-cache")
    entry.unlink()
    entry.mkdir()
    (text,) = warnings_of_a_run()
    assert f"reading the compiled programs in {folder}" in text
