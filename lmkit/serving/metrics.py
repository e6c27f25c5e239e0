"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_SIZES = tuple(1 << power for power in range(12))


class Metrics:
    """The Prometheus metrics. No label holds a client's text, so their number is bounded."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter(
            "lmkit_requests", "Requests that have ended.", ["route", "status"], registry=own
        )
        self.seconds = Histogram(
            "lmkit_request_seconds",
            "Latency, to the last byte.",
            ["route"],
            buckets=_SECONDS,
            registry=own,
        )
        self.in_flight = Gauge("lmkit_requests_in_flight", "Waiting or running.", registry=own)
        self.queue_length = Gauge(
            "lmkit_queue_length",
            "Inputs that wait for a place in a batch.",
            ["model"],
            registry=own,
        )
        self.batch_size = Histogram(
            "lmkit_batch_size",
            "Inputs in a step or a pass.",
            ["model"],
            buckets=_SIZES,
            registry=own,
        )
        self.tokens = Counter(
            "lmkit_tokens", "Tokens read and written.", ["model", "kind"], registry=own
        )
