# MOVED
# ruff: noqa
from rsjax.core.numerics.arrays import *
