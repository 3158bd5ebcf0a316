# MOVED
# ruff: noqa
from rsjax.operators.statistics.finite import *
