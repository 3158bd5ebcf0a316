# MOVED
# ruff: noqa
from rsjax.cli import *
