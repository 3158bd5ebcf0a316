"""Features of observations, with which Linear-CVaR and LSVI-UCB learn on a problem that has no table."""

from rsjax.features.basis import Basis, RadialBases, RandomFourier, Tiles

__all__ = ["Basis", "RadialBases", "RandomFourier", "Tiles"]
