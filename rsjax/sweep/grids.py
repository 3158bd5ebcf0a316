# MOVED
# ruff: noqa
from rsjax.sweep.arguments import *
