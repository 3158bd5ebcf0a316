"""Readers and writers of users' problems and policies."""
