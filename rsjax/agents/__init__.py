"""The learners, and the protocol for writing another."""

import importlib
from typing import TYPE_CHECKING, Any

from rsjax.agents.base import Agent, Audit, Context, Decision, Task, Truth
from rsjax.agents.confidence import (
    ModelEstimator,
    ModelLSR,
    ModelMLE,
    RSDisRLLowRank,
    RSDisRLM,
    RSDisRLV,
    ValueEstimator,
    ValueLSR,
    ValueMLE,
)
from rsjax.agents.entropic import RODI, RSVI2
from rsjax.agents.linear_cvar import LinearCVaR
from rsjax.agents.lsvi_ucb import LSVIUCB
from rsjax.agents.optimistic_mdp import OptimisticMDP
from rsjax.agents.posterior_sampling import PosteriorSampling
from rsjax.agents.replan import Replan
from rsjax.agents.ucbvi import UCBVI, CVaRUCBVI
from rsjax.agents.uniform import Uniform

if TYPE_CHECKING:
    from rsjax.agents.neural import NeuralDisRL, NeuralPolicy

__all__ = [
    "LSVIUCB",
    "RODI",
    "RSVI2",
    "UCBVI",
    "Agent",
    "Audit",
    "CVaRUCBVI",
    "Context",
    "Decision",
    "LinearCVaR",
    "ModelEstimator",
    "ModelLSR",
    "ModelMLE",
    "NeuralDisRL",
    "NeuralPolicy",
    "OptimisticMDP",
    "PosteriorSampling",
    "RSDisRLLowRank",
    "RSDisRLM",
    "RSDisRLV",
    "Replan",
    "Task",
    "Truth",
    "Uniform",
    "ValueEstimator",
    "ValueLSR",
    "ValueMLE",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rsjax.agents' has no attribute {name!r}")
    return getattr(importlib.import_module("rsjax.agents.neural"), name)  # flax takes over a second to import.


def __dir__() -> list[str]:
    return __all__
