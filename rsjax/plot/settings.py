# MOVED
from rsjax.plot.swept import *
