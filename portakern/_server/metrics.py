"""What Prometheus is told."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "portakern_requests", "Requests that ended.", ["path", "status"], registry=registry
        )
        self.tokens = Counter(
            "portakern_tokens", "Tokens read and made.", ["kind"], registry=registry
        )
        self.open = Gauge(
            "portakern_open_sequences", "Those running or waiting.", registry=registry
        )
        self.free = Gauge(
            "portakern_free_cache_tokens", "Those that no request holds.", registry=registry
        )
        self.first_token = Histogram(
            "portakern_first_token_seconds", "From the queue to the first token.", registry=registry
        )
