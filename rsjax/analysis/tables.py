"""A table for a paper: which agents can be told from the best, and what a reader must be told beside a summary."""

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from rsjax.analysis.formats import Table
from rsjax.analysis.results import REGRET, is_bracketed, quantity, rounding, values_at
from rsjax.analysis.samples import SAMPLED, Runs
from rsjax.analysis.statistics import TIE, summary, within_error
from rsjax.core import TooLargeError, check_choice
from rsjax.sweep.results_file import GAP, REGRET_ERROR

_LEVEL, _MOST_AGENTS = 0.05, 1000
_FEW_SAMPLES = 8  # A 95% percentile interval misses a normal mean one time in 8 with 7 samples, and one in 5 with 4.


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
    return " ".join(text[0].upper() + text[1:] for text in sentences + caveats(runs.results, frame, runs.name))


def caveats(results: xr.Dataset, frame: pd.DataFrame, variable: str) -> list[str]:
    """Sentences that qualify the summary `frame` of this variable."""
    notes = few_samples(frame) + regret_error(frame)
    if variable == GAP:
        notes.append(
            "the gap is the optimum less the Monte Carlo value of the policy at that episode. It is not cumulative "
            "regret, and the errors of both terms can take it below 0."
        )
    bracketed = is_bracketed(results)
    if loose := [risk for risk in values_at(results.risk) if any(values_at(bracketed, risk=risk))]:
        notes.append(f"the optimum of {', '.join(loose)} is only bracketed, and the regret error includes that.")
    notes += rounded(results, variable)
    if frame["mean"].isna().any() and variable == REGRET:
        no_table = ", or that the problem has no table" * bool(results.optimum_lower.isnull().any())
        notes.append(
            f"NaN means that an agent's policy held NaN, or took an action that its state does not have{no_table}."
        )
    elif frame["mean"].isna().any():
        notes.append(f"NaN means that the runs do not record the {quantity(variable)}, or that one of them failed.")
    return notes


def spread(frame: pd.DataFrame, unit: str) -> str:
    """What the intervals of a summary are over."""
    least, most = frame.samples.min(), frame.samples.max()
    if most == 1:
        return f"the rollouts of one {unit}" if frame.low.notna().any() else f"one {unit}"
    return f"{'up to ' * int(least < most)}{most:,} {unit}s"


def few_samples(frame: pd.DataFrame) -> list[str]:
    """A sentence, if some interval of this frame is from too few samples to be trusted."""
    few = frame.samples.between(2, _FEW_SAMPLES - 1).any()
    return [f"with fewer than {_FEW_SAMPLES} samples, a bootstrap interval is too narrow."] if few else []


def regret_error(frame: pd.DataFrame) -> list[str]:
    """A sentence, if this frame has a `regret_error`."""
    sentence = (
        "the regret error is a proved bound on how far a figure is from its exact value for these runs. It is no part "
        "of the 95% interval, and more seeds do not shrink it."
    )
    return [sentence] * (REGRET_ERROR in frame)


def rounded(results: xr.Dataset, variable: str) -> list[str]:
    """A sentence, if the rewards of some problem were rounded."""
    words = rounding(results, values_at(results.problem)) if "problem" in results.coords else ""
    error = float(results.rounding_error.max()) if "rounding_error" in results else 0
    if not words:
        return [f"these figures are for rounded rewards, which move a return by at most {error:.3g}."] * bool(error)
    subject = "the regret is that" if variable == REGRET else "these figures are those"
    moved = f" Rounding moves a return by at most {error:.3g}." * bool(error)
    return [f"{subject} of the problem with {words}.{moved}"]
