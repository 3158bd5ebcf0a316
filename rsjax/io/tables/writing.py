# MOVED
# ruff: noqa
from rsjax.io.files import *
