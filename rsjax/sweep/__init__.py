"""The episode loop, batching, devices, checkpoints and results."""

from rsjax.sweep.driver import estimate, run
from rsjax.sweep.executors import Dask, Executor, Submitit
from rsjax.sweep.grid import Grid
from rsjax.sweep.needs import Estimate
from rsjax.sweep.policies import open_policy
from rsjax.sweep.results import open_results
from rsjax.sweep.simulation import Simulation, simulate

__all__ = [
    "Dask",
    "Estimate",
    "Executor",
    "Grid",
    "Simulation",
    "Submitit",
    "estimate",
    "open_policy",
    "open_results",
    "run",
    "simulate",
]
