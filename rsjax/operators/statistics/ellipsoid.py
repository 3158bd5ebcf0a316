# MOVED
# ruff: noqa
from rsjax.operators.statistics.ridge import *
