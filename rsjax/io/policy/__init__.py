"""Policies outside the library: their files, users' own rules, readable tables, and acting step by step."""
