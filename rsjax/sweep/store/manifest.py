# MOVED
from rsjax.sweep.manifest import *
