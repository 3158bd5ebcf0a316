# MOVED
# ruff: noqa
from rsjax.operators.optimistic_models import *
