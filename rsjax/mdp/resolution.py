# MOVED
# ruff: noqa
from rsjax.mdp.lattice import *
