# MOVED
# ruff: noqa
from rsjax.bellman.solvers.shortfall import *
