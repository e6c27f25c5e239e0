"""HTTP over the queues of `inference`."""
