"""One process plays in both precisions, since a run that leaps is always in float64."""

import importlib
import pkgutil

import numpy as np

import rsjax


def test_no_module_holds_an_array_whose_first_precision_jax_would_remember():
    found = pkgutil.walk_packages(rsjax.__path__, "rsjax.")
    names = [module.name for module in found if "__main__" not in module.name and "kernels-" not in module.name]
    constants = {f"{name}.{key}": value for name in names for key, value in vars(importlib.import_module(name)).items()}
    assert len(names) > 100
    assert not [name for name, value in constants.items() if isinstance(value, np.ndarray) and value.itemsize == 8]
