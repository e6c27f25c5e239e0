"""Turns a user's files into a data folder."""
