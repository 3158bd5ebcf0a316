# MOVED
# ruff: noqa
from rsjax.bellman.solvers.chains import *
