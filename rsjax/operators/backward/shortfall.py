# MOVED
# ruff: noqa
from rsjax.operators.shortfall import *
