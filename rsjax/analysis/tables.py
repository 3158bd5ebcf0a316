"""A table for a paper: agents by risk measures, with the best marked."""

import dataclasses
from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from rsjax.analysis.accuracy import at_most, errors_beside
from rsjax.analysis.markup import Cell, Layout
from rsjax.analysis.notes import caveats, quantity, spread
from rsjax.analysis.samples import cells, ends, sample_unit, select
from rsjax.analysis.significance import LEVEL, TIE, against, paired_within_error, within_error
from rsjax.analysis.statistics import summary
from rsjax.core import TooLargeError, check_choice
from rsjax.sweep.episode.scoring import SAMPLED_NAMES
from rsjax.sweep.names import GAP, REGRET_ERROR

MOST_AGENTS = 1000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `table` returns. A notebook shows it as a table, and `print` as Markdown.

    Attributes:
        frame: The rows of `summary`, with three more columns. `best` marks the best mean of each problem and risk
            measure, `p_value` is the corrected p-value against that agent, and `tied` marks the other agents that the
            test does not find worse. A margin within the two agents' `regret_error` has a p-value of 1. Then no agent
            is `best`, and the one with the best mean is `tied` too.
        caption: What the numbers and the marks mean, as plain text.
    """

    frame: pd.DataFrame
    caption: str

    def to_latex(self) -> str:
        """A `table` environment that needs no package. A long table goes on in further ones."""
        return self._layout().latex()

    def to_markdown(self) -> str:
        """The caption, and a Markdown table for each problem."""
        return self._layout().markdown()

    def _repr_html_(self) -> str:
        return self._layout().html()

    def __repr__(self) -> str:
        return self.to_markdown()

    def _layout(self) -> Layout:
        risks, tested = self.frame.risk.unique().tolist(), _is_tested(self.frame)
        blocks: dict[str, dict[str, list[Cell | None]]] = {}
        for row in self.frame.to_dict("records"):
            remarks = [text for text in (row.get("chosen"), row["note"]) if text]
            if row.get(REGRET_ERROR, 0) > 0:
                remarks.insert(0, f"regret error ≤ {at_most(row[REGRET_ERROR])}")
            if row["samples"] < self.frame.samples.max():
                remarks.append(f"n = {row['samples']:,}")
            cell = Cell(row["mean"], (row["high"] - row["low"]) / 2, row["best"], row["tied"] and tested, remarks)
            line = blocks.setdefault(row["problem"], {}).setdefault(row["agent"], [None] * len(risks))
            line[risks.index(row["risk"])] = cell
        return Layout(self.caption, risks, blocks)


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
    last, unit = ends(select(results, variable)), sample_unit(results, over)
    if better is not None:
        check_choice("better", better, ["lower", "higher"])
    if last.sizes["agent"] > MOST_AGENTS:
        raise TooLargeError(
            f"the table has {last.sizes['agent']:,} agents, and the limit is {MOST_AGENTS:,}; select some."
        )
    better, frame = better or _better(str(last.name)), summary(results, variable=variable, over=over, seed=seed)
    frame = frame.assign(best=False, tied=False, p_value=np.nan)
    if better:
        _mark(frame, last, errors_beside(results, last), unit, 1.0 if better == "lower" else -1.0)
    return Table(frame, _caption(results, frame, last, unit, better))


def _better(variable: str) -> str | None:
    if variable in SAMPLED_NAMES:  # A problem with no table pays rewards, so its costs are negative.
        return "higher"
    return "lower" if variable == GAP or variable.endswith("_regret") else None


def _mark(frame: pd.DataFrame, last: xr.DataArray, errors: xr.DataArray | None, unit: str, sign: float) -> None:
    """Fill in the marks of each column. An agent whose mean is not a number takes no part."""
    finals, bounds = _finals(last, unit), _finals(xr.zeros_like(last) if errors is None else errors, unit)
    for (problem, risk), column in frame[np.isfinite(frame["mean"])].groupby(["problem", "risk"]):
        keys, means = [(problem, risk, name) for name in column.agent], sign * column["mean"].to_numpy()
        losses, leader = sign * np.array([finals[key] for key in keys]), int(means.argmin())
        # An error with no bound is that of the optimum, which is the same for all agents.
        own = column[REGRET_ERROR].fillna(0).to_numpy() if REGRET_ERROR in column else np.zeros(len(column))
        near = within_error(means - means[leader], own + own[leader])
        near |= paired_within_error(losses, np.nan_to_num([bounds[key] for key in keys]), leader)
        near[leader] = False
        if unit == "problem" and losses.shape[1] == 1:  # It is one sample, however many seeds it has.
            losses = means[:, None, None]
        best, (p_values, worse) = np.isclose(means, means.min(), rtol=TIE, atol=0), against(losses, leader)
        best &= ~near.any()
        marks = {"best": best, "tied": ~best & (near | ~worse), "p_value": np.where(near, 1, p_values)}
        for name, values in marks.items():
            frame.loc[column.index, name] = values


def _finals(last: xr.DataArray, unit: str) -> dict[tuple[Hashable, ...], np.ndarray]:
    """Each cell's [problems, seeds] values at the last episode, with NaN for a missing run."""
    return {
        tuple(labels.values()): np.array([np.ma.filled(runs[:, -1].astype(float), np.nan) for runs in problems])
        for labels, problems in cells(last, unit)
    }


def _is_tested(frame: pd.DataFrame) -> bool:
    return bool(frame.samples.max() > 1)


def _caption(results: xr.Dataset, frame: pd.DataFrame, last: xr.DataArray, unit: str, better: str | None) -> str:
    name, problems = quantity(str(last.name)), frame.problem.unique()
    place = f" on {problems[0]}" if len(problems) == 1 and problems[0] not in ("all", "problem") else ""
    over = spread(frame, unit)
    how = f"the mean over {over} ± half the width of its 95% bootstrap interval" if frame.low.notna().any() else over
    sentences = [f"{name[0].upper()}{name[1:]} after {int(last.episode[-1]):,} episodes{place}: {how}."]
    if better and frame.agent.nunique() > 1:
        unless = ", unless its margin over another is within the sum of their regret errors" * (REGRET_ERROR in frame)
        sentences.append(f"The {better.removesuffix('er')}est mean is bold{unless}.")
        sentences.append(
            f"† marks the agents that paired t-tests at {LEVEL:.0%} cannot tell from it, with Holm's correction over "
            f"all pairs of agents for that risk measure{' and problem' * (len(problems) > 1)}."
            if _is_tested(frame)
            else f"One {unit} allows no test of significance."
        )
        if REGRET_ERROR in frame and _is_tested(frame):
            sentences.append("† also marks both agents of such a margin.")
    if "chosen" in frame and frame.chosen.any():
        sentences.append("The settings given with a number were tuned on other seeds.")
    if len(frame) < len(frame[["problem", "agent"]].drop_duplicates()) * frame.risk.nunique():
        sentences.append("A dash stands for runs that were not played.")
    return " ".join([*sentences, *(note[0].upper() + note[1:] for note in caveats(results, frame, str(last.name)))])
