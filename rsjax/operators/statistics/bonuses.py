# MOVED
# ruff: noqa
from rsjax.operators.statistics.counts import *
