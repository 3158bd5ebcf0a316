# MOVED
# ruff: noqa
from rsjax.operators.statistics.likelihood import *
