"""Results that are made by hand, with the variables of a sweep's."""

import json

import numpy as np
import xarray as xr

from rsjax.sweep.results_file import RUN_DIMENSIONS


def made(final, agents="ab", problems=("p",), risks=("cvar:0.1",), seeds=None, episodes=(5, 10), optimised=None):
    """Results whose regret grows linearly to `final`, which is [agent, problem, risk, seed] or [agent, seed]."""
    final = np.asarray(final, float)
    final = final[:, None, None] if final.ndim == 2 else final
    final = np.broadcast_to(final, (len(agents), len(problems), len(risks), final.shape[-1]))
    seeds, optimum = list(seeds or range(final.shape[-1])), (("problem", "risk"), np.ones(final.shape[1:3]))
    variables = {
        "cumulative_regret": (RUN_DIMENSIONS, final[..., None] * np.array(episodes) / 10),
        "optimum_lower": optimum,
        "optimum_upper": optimum,
        "rounding_error": ("problem", np.zeros(len(problems))),
        "optimised": (("agent", "risk"), optimised or [list(risks)] * len(agents)),
    }
    labels = dict(zip(RUN_DIMENSIONS, map(list, (agents, problems, risks, seeds, episodes)), strict=True))
    labels["label"] = "agent", [name.partition("[")[0] for name in agents]
    described = {"agents": dict.fromkeys(agents, "Toy()"), "problems": dict.fromkeys(problems, "Problem()")}
    attributes = {"format_version": 1, "configuration": json.dumps({**described, "episodes": episodes[-1]})}
    return xr.Dataset(variables, labels, attributes)


def with_error(results, final):
    """The results with a `regret_error` that grows linearly to `final`, which is one number or one for each agent."""
    each = xr.DataArray(np.broadcast_to(final, results.sizes["agent"]), dims="agent")
    return results.assign(regret_error=0 * results.cumulative_regret + each * results.episode / results.episode[-1])


def rounded(results, *steps):
    """The results with this `rounding_step` for each problem. NaN stands for the true problem."""
    return results.assign(rounding_step=("problem", list(steps)), rounding_error=("problem", np.nan_to_num(steps) * 2))
