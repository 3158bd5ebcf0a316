"""The learners, and the protocol for writing another."""

import importlib
from typing import TYPE_CHECKING, Any

from rsjax.agents.baselines.cvar_ucbvi import CVaRUCBVI
from rsjax.agents.baselines.lsvi_ucb import LSVIUCB
from rsjax.agents.baselines.optimistic_mdp import OptimisticMDP
from rsjax.agents.baselines.posterior_sampling import PosteriorSampling
from rsjax.agents.baselines.rodi import RODI
from rsjax.agents.baselines.rsvi2 import RSVI2
from rsjax.agents.baselines.ucbvi import UCBVI
from rsjax.agents.baselines.uniform import Uniform
from rsjax.agents.confidence import ModelEstimator, ModelLSR, ModelMLE, ValueEstimator, ValueLSR, ValueMLE
from rsjax.agents.confidence.sets import Ellipsoid, LikelihoodRegion
from rsjax.agents.linear_cvar import LinearCVaR
from rsjax.agents.objectives import cvar_objective, entropic_objective
from rsjax.agents.protocol import Agent, Audit, Context, Decision, Task, Truth
from rsjax.agents.replan import Replan
from rsjax.agents.rs_disrl_low_rank import RSDisRLLowRank
from rsjax.agents.rs_disrl_m import RSDisRLM
from rsjax.agents.rs_disrl_v import RSDisRLV

if TYPE_CHECKING:
    from rsjax.agents.neural import NeuralDisRL, NeuralPolicy

__all__ = [
    "LSVIUCB", "RODI", "RSVI2", "UCBVI", "Agent", "Audit", "CVaRUCBVI", "Context", "Decision", "Ellipsoid",
    "LikelihoodRegion", "LinearCVaR", "ModelEstimator", "ModelLSR", "ModelMLE", "NeuralDisRL", "NeuralPolicy",
    "OptimisticMDP", "PosteriorSampling", "RSDisRLLowRank", "RSDisRLM", "RSDisRLV", "Replan", "Task", "Truth",
    "Uniform", "ValueEstimator", "ValueLSR", "ValueMLE", "cvar_objective", "entropic_objective",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rsjax.agents' has no attribute {name!r}")
    return getattr(importlib.import_module("rsjax.agents.neural"), name)  # flax takes over a second to import.


def __dir__() -> list[str]:
    return __all__
