# MOVED
# ruff: noqa
from rsjax.io.actor import *
