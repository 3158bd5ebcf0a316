# MOVED
from rsjax.referee.monte_carlo import *
