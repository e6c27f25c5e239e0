"""From a name to a model that answers requests."""
