"""One file a task: records, then examples, a head and a loss, predictions and metrics."""
