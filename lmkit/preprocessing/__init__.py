"""From a user's files to a data folder."""
