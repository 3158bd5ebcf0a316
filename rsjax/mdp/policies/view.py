"""OLD: use stack._entry(index) and policy._detached()."""

from rsjax.mdp.policies.table import PolicyView  # noqa: F401


def view_of(stack, index):  # OLD: use stack._entry(index)
    return stack._entry(index)
