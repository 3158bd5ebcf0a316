"""RS-DisRL-V with an ensemble of networks in place of the version space."""

from rsjax.agents.neural.agent import NeuralDisRL
from rsjax.agents.neural.policy import NeuralPolicy

__all__ = ["NeuralDisRL", "NeuralPolicy"]
