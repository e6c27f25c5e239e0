"""Fast paths, each beside the plain reference that it is tested against."""
