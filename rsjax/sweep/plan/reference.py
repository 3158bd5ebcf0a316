"""The values against which Monte Carlo scores are set: the user's own, or those from a built-in problem's grid."""

import contextlib

import numpy as np

from rsjax.core import TooLargeError
from rsjax.core.user_code import is_built_in
from rsjax.envs.grid import GridEnvironment, tau_of
from rsjax.sweep.request.arguments import Request

_MOST_SECONDS = 10  # By the grid's own estimate, so that the machine's speed does not decide what is recorded.


def references(request: Request) -> tuple[np.ndarray, np.ndarray]:
    """[problems, risks] each: the optimum or NaN, and where it is from: "given", "grid" or ""."""
    optima = request.given_optima.copy()
    sources = np.where(np.isnan(optima), "", "given")
    for index, problem in enumerate(request.originals) if request.grid_optima else ():
        env = problem.mdp
        # A subclass may have changed the rules that the grid assumes.
        if not isinstance(env, GridEnvironment) or not is_built_in(type(env)):
            continue
        for level, risk in enumerate(request.risks):
            if not sources[index, level] and tau_of(risk) and env._size(env._spacings[1]).seconds <= _MOST_SECONDS:
                with contextlib.suppress(TooLargeError):
                    optima[index, level], sources[index, level] = env.optimum(risk), "grid"
    return optima, sources
