"""Policies, and the forms in which their tables are kept."""
