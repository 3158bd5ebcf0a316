# MOVED
# ruff: noqa
from rsjax.cli.config import *
