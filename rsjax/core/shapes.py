# MOVED
# ruff: noqa
from rsjax.core.checks import *
