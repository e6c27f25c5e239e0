"""Readers of users' files, writers of results, and the rule for replacing a file."""
