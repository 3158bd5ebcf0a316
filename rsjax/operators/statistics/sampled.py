# MOVED
# ruff: noqa
from rsjax.operators.statistics.history import *
