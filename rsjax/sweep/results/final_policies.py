"""The last policy of every run of a stored sweep."""

import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rsjax import io
from rsjax.core import InputError, unknown
from rsjax.core.user_code import attributed
from rsjax.io.policy.file import check_savable, kind_of
from rsjax.mdp import GridPolicy, Policy
from rsjax.mdp.policies.validity import check_policy
from rsjax.sweep.episode import program
from rsjax.sweep.plan.jobs import Block, Job, Run
from rsjax.sweep.request.arguments import Request
from rsjax.sweep.results.dataset import open_results
from rsjax.sweep.results.outline import places_in, played_as
from rsjax.sweep.store.checkpoint import Checkpoint

_MOST_RUNS_AT_ONCE = 64  # A block may have been sized for a GPU that the driver does not have.


def check_storable(jobs: list[Job]) -> None:
    """Refuse, before any work, policies that can neither be saved as they are nor turned into tables."""
    for job in {job.kind: job for job in jobs}.values():
        batch = job.batch([(*(cell := next(iter(job.cells))), 0)], 1)
        with jax.enable_x64(job.dtype == "float64"), attributed(job.names[cell]):
            carry = jax.eval_shape(program.begin, job.shared, batch)
            policies = jax.eval_shape(program.final_policies, job.shared, batch, carry, np.int32(0))
            if not job.shared.task.tabular:
                check_savable(policies)


def write_policies(folder: Path, request: Request, blocks: list[Block]) -> None:
    """Store each run's final policy, from its checkpoint."""
    (folder / "policies").mkdir(exist_ok=True)
    labels = list(request.problems)
    for block in blocks:
        for run, episode, policy in _final_policies(folder, block):
            if block.job.shared.task.tabular and not isinstance(policy, GridPolicy):
                with attributed(f"{block.job.name(run)}, final policy after episode {episode:,}"):
                    table = check_policy(request.problems[labels[run[1]]].mdp, policy)
                    referee = block.job.shared.referee
                    policy = referee.stored(policy, table) if kind_of(policy) is None else referee.handed_over(policy)
            io.save_policy(_path(folder, block.places.stored(run)), policy, request.originals[run[1]], overwrite=True)


def _final_policies(folder: Path, block: Block) -> Iterator[tuple[Run, int, Policy]]:
    """Each run of a block, with its finished episodes and its policy."""
    job, width = block.job, min(block.width, _MOST_RUNS_AT_ONCE)
    with jax.enable_x64(job.dtype == "float64"):
        like = jax.eval_shape(program.begin, job.shared, job.batch(block.runs[:width], width))
    header, carry = Checkpoint.of(folder, block).restore(like)
    for first in range(0, len(block.runs), width):
        runs, places = block.runs[first : first + width], np.arange(first, first + width).clip(max=len(block.runs) - 1)
        part, episode = jax.tree.map(operator.itemgetter(places), carry), np.int32(header.episode)
        with jax.enable_x64(job.dtype == "float64"):
            policies = jax.device_get(program.final_policies(job.shared, job.batch(runs, width), part, episode))
        for row, run in enumerate(runs):
            yield run, header.episode, jax.tree.map(operator.itemgetter(row), policies)


def open_policy(
    folder: str | Path,
    *,
    agent: str | None = None,
    problem: str | None = None,
    risk: str | None = None,
    seed: int | None = None,
) -> Policy:
    """The final policy of one run of a sweep that was stored with ``keep_policies=True``.

    The run is named as in the results. A dimension with a single entry may be left out, and an agent with one
    setting may be named by its label.
    """
    run: dict[str, Any] = {"agent": agent, "problem": problem, "risk": risk, "seed": seed}
    with open_results(folder) as results:
        for name, wanted in run.items():
            choices = results[name].values.tolist()
            if name == "agent" and wanted not in choices and (results.label == wanted).sum() == 1:
                wanted = choices[results.label.values.tolist().index(wanted)]
            if wanted not in choices and (wanted is not None or len(choices) > 1):
                raise unknown(name, wanted, choices)
            run[name] = choices[0 if wanted is None else choices.index(wanted)]
        places, entry = places_in(results), played_as(results, run["agent"], run["problem"], run["risk"])
    cell = places["agent"][entry], places["problem"][run["problem"]], places["risk"][run["risk"]]
    path = _path(Path(folder), (*cell, run["seed"]))
    if not path.exists():
        raise InputError(f"{folder} holds no policy for this run; run the sweep again with keep_policies set to true.")
    return io.load_policy(path)


def _path(folder: Path, run: Run) -> Path:
    return folder / "policies" / "agent{}-problem{}-risk{}-seed{}.npz".format(*run)
