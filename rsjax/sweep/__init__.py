"""The episode loop, batching, devices, checkpoints and results."""

from rsjax.sweep.simulation import Simulation, simulate

__all__ = ["Simulation", "simulate"]
