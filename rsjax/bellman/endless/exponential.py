# MOVED
# ruff: noqa
from rsjax.bellman.solvers.markov import *
