"""A table for a paper: which agents can be told from the best, and the caption that says how."""

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from rsjax.analysis.formats import Table
from rsjax.analysis.reports import caveats, spread
from rsjax.analysis.results import quantity
from rsjax.analysis.samples import SAMPLED, Runs
from rsjax.analysis.statistics import TIE, summary, within_error
from rsjax.core import TooLargeError, check_choice
from rsjax.sweep.results_file import GAP, REGRET_ERROR

_LEVEL, _MOST_AGENTS = 0.05, 1000


def table(
    results: xr.Dataset,
    *,
    variable: str | None = None,
    over: str | None = None,
    better: str | None = None,
    seed: int = 0,
) -> Table:
    """Agents by risk measures, with a block for each problem or variant, in LaTeX, in Markdown or in a notebook.

    A cell has the mean at the last episode ± half the width of its 95% bootstrap interval, the settings that tuning
    chose, and what the agent optimised if that is not the column's measure. The best mean is bold. A dagger marks the
    agents that paired t-tests at 5% do not find worse, with Holm's correction over all the pairs of that column and
    block. A table has at most 1,000 agents.

    A `regret_error` that is not 0 stands with its number. If some agent is behind the best mean by no more than the sum
    of their errors, nothing in that column is bold, and both have a dagger.

    Args:
        results: What `rsjax.run`, `rsjax.tune` or `combine` returned, or a selection of it.
        variable: As in `summary`, like `over` and `seed`.
        better: "lower" or "higher". It is known for the regrets, the Monte Carlo value and its gap. For another
            variable nothing is marked without it.
    """
    runs = Runs.of(results, variable, over).final()
    if better is not None:
        check_choice("better", better, ["lower", "higher"])
    elif runs.name == GAP or runs.name.endswith("_regret"):
        better = "lower"
    elif runs.name in SAMPLED:  # A problem with no table pays rewards, so its costs are negative.
        better = "higher"
    if (count := runs.data.sizes["agent"]) > _MOST_AGENTS:
        raise TooLargeError(f"the table has {count:,} agents, and the limit is {_MOST_AGENTS:,}; select some.")
    frame = summary(results, variable=variable, over=over, seed=seed).assign(best=False, tied=False, p_value=np.nan)
    if better:
        _mark(frame, runs, 1.0 if better == "lower" else -1.0)
    return Table(frame, _caption(frame, runs, better))


def _mark(frame: pd.DataFrame, runs: Runs, sign: float) -> None:
    """Fill in the marks of each column. An agent whose mean is not a number takes no part."""
    finals, pools = runs.data[["value", "error"]].isel(episode=0).astype(float).where(runs.data.played), runs.pools()
    for (problem, risk), column in frame[np.isfinite(frame["mean"])].groupby(["problem", "risk"]):
        block = finals.sel(agent=list(column.agent), problem=pools[problem], risk=risk)
        losses, means = sign * block.value.values, sign * column["mean"].to_numpy()
        leader = int(means.argmin())
        # A margin must exceed the errors both over all runs and over the shared ones. An error with no bound is that
        # of the optimum, which is the same for all agents.
        own = column[REGRET_ERROR].fillna(0).to_numpy() if REGRET_ERROR in column else np.zeros(len(column))
        margins, errors = losses[leader] - losses, np.nan_to_num(block.error.values, posinf=0)
        near = within_error(means - means[leader], own + own[leader])
        near |= within_error(_mean(_mean(margins)), _mean(_mean(errors[leader] + errors + 0 * margins)))
        near[leader] = False
        if runs.unit == "problem" and losses.shape[1] == 1:  # It is one sample, however many seeds it has.
            losses = means[:, None, None]
        p_values, worse = against(losses, leader)
        best = np.isclose(means, means.min(), rtol=TIE, atol=0) & ~near.any()
        frame.loc[column.index, ["best", "tied"]] = np.stack([best, ~best & (near | ~worse)], 1)
        frame.loc[column.index, "p_value"] = np.where(near, 1, p_values)


def against(losses: np.ndarray, leader: int) -> tuple[np.ndarray, np.ndarray]:
    """Each agent's corrected p-value against the leader, and whether it is significantly worse.

    `losses` is [agents, problems, seeds], with NaN for a missing run. The samples are the seeds of a lone problem, or
    with several problems, the means over the seeds that both agents have. The correction is for every pair of agents,
    and not only for those with the leader, since the data have picked the leader.
    """
    tests = [_paired_t_tests(ours, losses) for ours in losses]
    p_values, pairs = np.ones((len(losses), len(losses))), np.triu_indices(len(losses), 1)
    raw = np.array([p for p, _ in tests])[pairs]
    order = np.argsort(raw)
    holm = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
    p_values[pairs[0][order], pairs[1][order]] = np.minimum(holm, 1)
    corrected = np.minimum(p_values[leader], p_values[:, leader])
    return corrected, (corrected < _LEVEL) & (tests[leader][1] < 0)


def _paired_t_tests(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two-sided p-values of one agent against each of the others, and the mean differences.

    A p-value is 1 for fewer than two pairs or a mean of 0, and else 0 if the differences are all the same.
    """
    differences = np.where(abs(ours - theirs) <= TIE * abs(ours), 0, ours - theirs)
    differences = _mean(differences) if len(ours) > 1 else differences[:, 0]
    count, mean = (~np.isnan(differences)).sum(-1), _mean(differences)
    with np.errstate(divide="ignore", invalid="ignore"):
        t = mean / np.sqrt(_mean((differences - mean[..., None]) ** 2) / (count - 1))
    return np.where((count < 2) | (mean == 0), 1, 2 * scipy.special.stdtr(count - 1, -abs(t))), mean


def _mean(values: np.ndarray) -> np.ndarray:
    """`np.nanmean` along the last axis, without its warning."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, -1) / (~np.isnan(values)).sum(-1)


def _caption(frame: pd.DataFrame, runs: Runs, better: str | None) -> str:
    problems, over, tested = frame.problem.unique(), spread(frame, runs.unit), frame.samples.max() > 1
    where = f" on {problems[0]}" if len(problems) == 1 and problems[0] not in ("all", "problem") else ""
    how = f"the mean over {over} ± half the width of its 95% bootstrap interval" if frame.low.notna().any() else over
    sentences = [f"{quantity(runs.name)} after {int(runs.episodes[-1]):,} episodes{where}: {how}."]
    if better and frame.agent.nunique() > 1:
        unless = ", unless its margin over another is within the sum of their regret errors" * (REGRET_ERROR in frame)
        sentences.append(f"The {better.removesuffix('er')}est mean is bold{unless}.")
        sentences.append(
            f"† marks the agents that paired t-tests at {_LEVEL:.0%} cannot tell from it, with Holm's correction over "
            f"all pairs of agents for that risk measure{' and problem' * (len(problems) > 1)}."
            if tested
            else f"One {runs.unit} allows no test of significance."
        )
        if REGRET_ERROR in frame and tested:
            sentences.append("† also marks both agents of such a margin.")
    if "chosen" in frame and frame.chosen.any():
        sentences.append("The settings given with a number were tuned on other seeds.")
    if len(frame) < len(frame[["problem", "agent"]].drop_duplicates()) * frame.risk.nunique():
        sentences.append("A dash stands for runs that were not played.")
    return " ".join(text[0].upper() + text[1:] for text in [*sentences, *caveats(frame, runs)])
