# MOVED
# ruff: noqa
from rsjax.operators.induction import *
