"""The learners, and the protocol for writing another."""

import importlib
from typing import Any

from rsjax.agents.base import Agent, Audit, Context, Decision, Task, Truth
from rsjax.agents.entropic import RODI, RSVI2
from rsjax.agents.linear_cvar import LinearCVaR
from rsjax.agents.lsvi_ucb import LSVIUCB
from rsjax.agents.optimistic_mdp import OptimisticMDP
from rsjax.agents.ucbvi import UCBVI, CVaRUCBVI
from rsjax.agents.uniform import Uniform


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name in ("neural", "confidence", "posterior_sampling"):
        raise AttributeError(name)
    home = "posterior_sampling" if name == "PosteriorSampling" else "neural" if "Neural" in name else "confidence"
    return getattr(importlib.import_module("rsjax.agents." + home), name)
