# MOVED
from rsjax.plot.curves import *
