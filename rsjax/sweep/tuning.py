"""`tune`: choose each agent's settings on some seeds, and report the best on others."""

import dataclasses
import numbers
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from rsjax.core import InputError, RsjaxWarning, check_choice, check_count
from rsjax.mdp import MDP
from rsjax.sweep.driver import driving, execute, rehearse
from rsjax.sweep.names import TUNING_FOLDER
from rsjax.sweep.play.executors import Executor
from rsjax.sweep.play.remaining import RunOptions
from rsjax.sweep.request.arguments import Agents, Choices, Problems, Request, Risks, checked_seeds
from rsjax.sweep.request.grid import AgentEntry, show, show_settings
from rsjax.sweep.request.record import Record
from rsjax.sweep.request.reference import Reference
from rsjax.sweep.results.tuning_record import tuning_record

FIRST_TUNING_SEED = 10**9
"""A count of tuning seeds starts here, so that no count of reported seeds ever reaches them."""


def tune(
    problems: Problems,
    agents: Agents,
    risks: Risks,
    *,
    episodes: int,
    seeds: int | Iterable[int],
    tuning_seeds: int | Iterable[int] = 16,
    tuning_episodes: int | None = None,
    over: str | None = None,
    record: Record = None,
    dtype: str = "float32",
    rollouts: int = 1000,
    block_size: int | None = None,
    reference: Reference = None,
    out: str | Path | None = None,
    memory: int | str | None = None,
    executor: Executor | None = None,
    checkpoint_seconds: float = 30.0,
    keep_policies: bool = False,
    progress: bool | None = None,
) -> xr.Dataset:
    """Try every setting of each `Grid` on the tuning seeds, and then run only the best on `seeds`.

    The best has the least mean regret at the last episode, or with no table the highest Monte Carlo value. It is chosen
    for each problem and risk measure. A best value at the edge of its grid gives a warning. A setting is chosen even
    if another is within their `regret_error` of it.

    Args:
        tuning_seeds: A count, which stands for the seeds from 10⁹ up, or the seeds themselves. None may be in `seeds`.
        tuning_episodes: The episodes of each tuning run. By default, `episodes`.
        over: "seed" chooses for each problem. "problem" takes the problems as instances of one, and chooses once for
            all of them, or once for each variant of a `ProblemGrid`. That is the default if the grid has a `seed`.
        out: As in `rsjax.run`, like the other arguments. The tuning runs are an ordinary sweep in its folder `tuning`.

    Returns:
        Results like those of `rsjax.run`, with one agent for each label. ``chosen(agent, problem, risk)`` holds the
        settings, and `rsjax.sweep.tuning_runs` gives the scores from which they were chosen.
    """
    with driving(executor):
        request = Request.of(
            problems, agents, risks, episodes, seeds, record, dtype, rollouts, block_size, reference=reference
        )
    options = RunOptions(out, memory, executor, checkpoint_seconds, keep_policies, progress)
    return Tuning.of(request, tuning_seeds, tuning_episodes, over).execute(options, {})


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The two sweeps of a tuned study: the trials of all the settings, and the report, before any choice is made."""

    trials: Request
    report: Request
    groups: list[list[int]]  # The problems that share one choice.

    @classmethod
    def of(cls, request: Request, seeds: int | Iterable[int], episodes: int | None, over: str | None) -> "Tuning":
        """Check the arguments of `tune`."""
        check_choice("over", over := over or ("problem" if request.instances else "seed"), ["seed", "problem"])
        entries = [request.entries[row] for rows in request.rows_by_label.values() if len(rows) > 1 for row in rows]
        if not entries:
            raise InputError(
                "there is nothing to tune. Give an agent several values of a setting, as in bonus = {sweep = [0.1, 1]} "
                "or rsjax.Grid(agent, bonus=[0.1, 1])."
            )
        cells = len(entries) * len(request.problems) * len(request.risks)
        listed = checked_seeds(seeds, cells, "the tuning seeds", FIRST_TUNING_SEED)
        for seed in sorted(request.seed_set.intersection(listed)):
            raise InputError(f"seed {seed} would both choose a setting and report on it; give other tuning seeds.")
        episodes = request.episodes if episodes is None else check_count("the tuning episodes", episodes, at_most=10**9)
        trials = dataclasses.replace(request, entries=entries, seeds=listed, episodes=episodes, grid_optima=False)
        groups: dict[Any, list[int]] = {}
        for index in range(len(request.problems)):
            variant = show_settings(request.variants[index]) if request.variants else ""
            groups.setdefault(variant if over == "problem" else index, []).append(index)
        first = np.array([rows[0] for rows in request.rows_by_label.values()])[:, None, None]
        rows = np.broadcast_to(first, (len(first), *request.shape[1:3]))
        return cls(trials, dataclasses.replace(request, choices=Choices(rows, xr.Dataset())), list(groups.values()))

    def execute(self, options: RunOptions, attributes: Mapping[str, Any]) -> xr.Dataset:
        """Play the trials, choose, and play the report."""
        rehearse(self.report, options)  # A mistake in an agent that is not tuned must not wait for the trials.
        out = None if options.out is None else Path(options.out) / TUNING_FOLDER
        with execute(self.trials, dataclasses.replace(options, out=out, keep_policies=False), attributes) as trials:
            choices = Choices(self._best_rows(trials), tuning_record(trials))
        return execute(dataclasses.replace(self.report, choices=choices), options, attributes)

    def _best_rows(self, trials: xr.Dataset) -> np.ndarray:
        """[labels, problems, risks], the entry of the report's request that is chosen for each."""
        request, losses, rows = self.report, self._losses(trials), self.report.rows.copy()
        labels, edges = list(request.problems), dict[tuple[str, str, str, bool], list[str]]()
        errors = _errors(trials)
        for index, (label, own) in enumerate(request.rows_by_label.items()):
            entries = [request.entries[row] for row in own]
            for group in self.groups if len(own) > 1 else ():
                means, bounds = (each[self.trials.rows_by_label[label]][:, group].mean(1) for each in (losses, errors))
                shared = len(group) > 1 and request.variants
                problem = show_settings(request.variants[group[0]]) if shared else labels[group[0]]
                for column, risk in enumerate(request.risks):
                    where = risk.spec + f" on {problem}" * (len(self.groups) > 1)
                    if np.isnan(means[:, column]).all():
                        raise InputError(f"every setting of {label} scores NaN under {where}, so none can be chosen.")
                    tied = np.flatnonzero(means[:, column] == np.nanmin(means[:, column])).tolist()
                    best = next((position for position in tied if not _edges(entries, position)), tied[0])
                    rows[index, group, column] = own[best]
                    reach = bounds[:, column] + bounds[best, column]
                    near = means[:, column] - means[best, column] <= reach
                    unclear = bool(np.delete(near & (reach > 0), best).any())
                    for edge in () if near.all() else _edges(entries, best):
                        edges.setdefault((label, *edge, unclear), []).append(where)
        for (label, setting, side, unclear), places in edges.items():
            shown = "; ".join(places[:3]) + f"; and {len(places) - 3} more" * (len(places) > 3)
            warnings.warn(
                f"the {'chosen' if unclear else 'best'} setting of {label} is {setting}, at the edge of its grid, "
                f"under {shown}.{' Its margin over another is within the regret error.' * unclear} Add a {side} value "
                "to the grid: only the new runs will be played.",
                RsjaxWarning,
                stacklevel=4,
            )
        return rows

    def _losses(self, trials: xr.Dataset) -> np.ndarray:
        """[settings, problems, risks], the mean over the tuning seeds of a score that is better if lower."""
        last = trials.isel(episode=-1)
        losses = last.cumulative_regret.values.mean(-1)
        sampled = [not isinstance(problem.mdp, MDP) for problem in self.report.originals]
        if any(sampled):
            losses[:, sampled] = -last.monte_carlo_value.values.mean(-1)[:, sampled]
        return losses


def _errors(trials: xr.Dataset) -> np.ndarray:
    """[settings, problems, risks], the most by which a loss can be off. One with no bound is common to all, so is 0."""
    last = trials.isel(episode=-1)
    errors = last.get("regret_error", xr.zeros_like(last.cumulative_regret))
    return np.nan_to_num(errors.values, posinf=0).mean(-1)


def _edges(entries: list[AgentEntry], position: int) -> list[tuple[str, str]]:
    """The settings of one entry that are the least or the greatest of their grid, and on which side values are lacking.

    A least value of 0 turns a term off, and has nothing below it.
    """
    edges = []
    for name, value in entries[position].swept.items():
        values = {entry.swept[name] for entry in entries if _is_number(entry.swept[name])}
        if _is_number(value) and len(values) > 1 and (value == max(values) or value == min(values) != 0):
            edges.append((f"{name}={show(value)}", "larger" if value == max(values) else "smaller"))
    return edges


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
