"""Built-in problems."""

from rsjax.envs.classic import *  # noqa: F403
from rsjax.envs.linear import *  # noqa: F403
from rsjax.envs.trading import *  # noqa: F403
from rsjax.envs.with_classes import *  # noqa: F403
