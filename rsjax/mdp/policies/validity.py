"""OLD: import from rsjax.mdp.policies.base and rsjax.mdp.policies.table."""

from rsjax.mdp.policies.base import FLAWS, _check_answer as check_answer, check_form, flaw_error, flaws_of  # noqa: F401
from rsjax.mdp.policies.table import check_policy, reached_flaw  # noqa: F401


def check_endless(mdp, policy):  # OLD: use policy._check_before_push(mdp)
    policy._check_before_push(mdp)


def is_flawless(mdp, table):  # OLD: use policy._check_before_push(mdp)
    return table._is_flawless(mdp)
