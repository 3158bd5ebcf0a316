# MOVED
# ruff: noqa
from rsjax.sweep.driver import advice
