import jax
import pytest
from jax._src import compiler


@pytest.fixture
def light_compile(monkeypatch):
    """Halve the time to compile, for tests that train for seconds. Under `quick_compile` they would take a minute."""
    options, light = compiler.get_compile_options, {"xla_backend_optimization_level": 1}
    if jax.__version_info__ < (0, 11):
        light["xla_cpu_use_fusion_emitters"] = False

    def lightly(*arguments, env_options_overrides=None, **others):
        return options(*arguments, env_options_overrides=(env_options_overrides or {}) | light, **others)

    monkeypatch.setattr(compiler, "get_compile_options", lightly)
