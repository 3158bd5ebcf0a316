# MOVED
# ruff: noqa
from rsjax.core.numerics.loops import *
