# MOVED
from rsjax.mdp.policies.true_rewards import *
