# MOVED
from rsjax.sweep import loop, program
