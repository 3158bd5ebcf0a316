"""Which settings would make a sweep on a large problem faster, or its learners quicker to learn."""

from rsjax.agents import Uniform
from rsjax.agents.replan import learner_of
from rsjax.mdp import MDP
from rsjax.mdp.reach import reachable_returns
from rsjax.sweep.plan.jobs import PreparedSweep

_LEAST_LARGE_PAIRS, _LEAST_COSTLY_WORK, _LEAST_REPLANNED_EPISODES = 1000, 1e9, 1000


def advice(sweep: PreparedSweep) -> list[str]:
    """One sentence for each setting that is off and would help. Each changes the algorithm, so none is a default."""
    replan: dict[str, int] = {}
    pool: dict[str, int] = {}
    narrow: dict[str, tuple[int, int]] = {}
    request, problems = sweep.request, list(sweep.request.problems.items())
    for job in sweep.problem_jobs:
        for row, index, _ in job.cells:
            entry, (label, problem) = request.entries[row], problems[index]
            task, learner = job.shared.task, learner_of(entry.agent)
            keeps_history = "dropped_transitions" in job.resources.variables  # A plan then reads all of it.
            if keeps_history and learner is entry.agent and request.episodes >= _LEAST_REPLANNED_EPISODES:
                replan[entry.label] = True
            if not isinstance(problem.mdp, MDP) or job.shared.menu is not None or isinstance(learner, Uniform):
                continue  # A plan is then a look-up, or there is nothing to learn.
            pairs = task.horizon * task.num_states * task.num_actions
            costly = pairs * task.lattice.size * request.episodes >= _LEAST_COSTLY_WORK
            if learner is entry.agent and costly and request.episodes >= _LEAST_REPLANNED_EPISODES:
                replan[entry.label] = True
            if pairs >= _LEAST_LARGE_PAIRS and task.stationary and getattr(learner, "pooled", None) is False:
                pool[entry.label] = task.horizon
            if pairs >= _LEAST_LARGE_PAIRS and problem.return_range is None and label not in narrow:
                low, high = reachable_returns(problem.mdp)
                narrow[label] = round((high - low) / task.lattice.step) + 1, task.lattice.size
    lines = []
    if replan:
        lines.append(f"replan = 1.01 in {_tables(replan)} would plan only when the episodes have grown by 1%.")
    if pool:
        lines.append(
            f"pooled = true in {_tables(pool)} would give each estimate the data of all {max(pool.values())} steps."
        )
    for label, (reachable, size) in [item for item in narrow.items() if 3 * item[1][0] <= 2 * item[1][1]][:1]:
        lines.append(
            f'return_range = "reachable" in [env] would tell the learners that the returns of {label} span only '
            f"{reachable / size:.0%} of the range that they assume."
        )
    return lines


def _tables(labels: dict[str, int]) -> str:
    return ", ".join(f"[agents.{label}]" for label in labels)
