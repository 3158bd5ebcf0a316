# MOVED
# ruff: noqa
from rsjax.operators.grid_shortfall import *
