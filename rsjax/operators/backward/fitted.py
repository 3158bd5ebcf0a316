# MOVED
# ruff: noqa
from rsjax.operators.fitted import *
