# MOVED
# ruff: noqa
from rsjax.operators.push import *
