# MOVED
from rsjax.mdp.problem import *
