"""Runs of agents on problems: the episode loop, batching, devices, checkpoints and results."""

from rsjax.sweep.driver import estimate, run
from rsjax.sweep.episode.environment_trial import check_environment
from rsjax.sweep.plan.resources import Estimate
from rsjax.sweep.play.dask_tasks import Dask
from rsjax.sweep.play.executors import Executor
from rsjax.sweep.play.submitit_jobs import Submitit
from rsjax.sweep.request.grid import Grid
from rsjax.sweep.request.problem_grid import ProblemGrid
from rsjax.sweep.results_file import open_policy, open_results
from rsjax.sweep.results.tuning_record import tuning_runs
from rsjax.sweep.simulation import Simulation, simulate
from rsjax.sweep.tuning import tune

__all__ = [
    "Dask", "Estimate", "Executor", "Grid", "ProblemGrid", "Simulation", "Submitit", "check_environment", "estimate",
    "open_policy", "open_results", "run", "simulate", "tune", "tuning_runs",
]  # fmt: skip
