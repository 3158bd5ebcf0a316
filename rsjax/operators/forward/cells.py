# MOVED
# ruff: noqa
from rsjax.operators.cells import *
