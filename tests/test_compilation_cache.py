"""JAX's cache of compiled programs, after a kill has cut an entry short."""

import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from rsjax import RsjaxWarning
from rsjax.compilation_cache import healing_cache


@pytest.fixture
def folder(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(str(tmp_path))
    compilation_cache.reset_cache()
    yield tmp_path
    compilation_cache.set_cache_dir(before)
    compilation_cache.reset_cache()


def warnings_of_a_run():
    def doubled(x):
        return 2 * x

    with warnings.catch_warnings(record=True, action="always") as said, healing_cache():
        assert jax.jit(doubled)(np.float32(3)) == 6
    return [(warning.category, str(warning.message)) for warning in said]


@pytest.mark.parametrize("kept", [0, 100])
def test_an_entry_that_was_cut_short_heals(folder, kept):
    assert not warnings_of_a_run()
    (entry,) = folder.glob("*doubled*-cache")
    entry.write_bytes(entry.read_bytes()[:kept])
    (other := folder / "jit_other-0-cache").touch()
    ((category, text),) = warnings_of_a_run()
    assert category is RsjaxWarning
    assert f"in {folder} was damaged" in text
    assert not warnings_of_a_run()
    assert entry.stat().st_size > kept
    assert other.exists()


def test_an_entry_that_cannot_be_replaced_is_reported_with_its_folder(folder):
    warnings_of_a_run()
    (entry,) = folder.glob("*doubled*-cache")
    entry.unlink()
    entry.mkdir()
    ((_, text),) = warnings_of_a_run()
    assert f"reading the compiled programs in {folder}" in text
