# MOVED
# ruff: noqa
from rsjax.operators.outcomes import *
