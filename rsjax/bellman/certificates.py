# MOVED
# ruff: noqa
from rsjax.bellman.solvers.base import *
