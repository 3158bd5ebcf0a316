# MOVED
# ruff: noqa
from rsjax.sweep.grids import *
