# MOVED
from rsjax.mdp.policies.linear import *
