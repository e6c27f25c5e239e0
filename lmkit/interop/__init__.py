"""Models in other toolkits' files."""
