# MOVED
# ruff: noqa
from rsjax.core.memory import tree_bytes
