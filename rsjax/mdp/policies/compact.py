"""OLD: import from rsjax.mdp.policies.table."""

from rsjax.mdp.policies.table import CompactPolicy, TablePolicy, full_form, with_offset  # noqa: F401


def compact_form(policy):  # OLD: use table._as_compact()
    return policy._as_compact() if isinstance(policy, TablePolicy) else None
