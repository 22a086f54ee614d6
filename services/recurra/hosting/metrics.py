"""The Prometheus endpoint, and the metrics that both services keep."""

from collections.abc import Callable, Iterable

import prometheus_client as prometheus
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from recurra.core.errors import SetupError
from recurra.hosting.port import split

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """A registry of metrics, served over HTTP from the moment that it is created."""

    def __init__(self, address: str, port_offset: int = 0) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.errors = prometheus.Counter(
            "recurra_errors", "Calls and streams that failed.", ["code"], registry=registry
        )
        self.calls = prometheus.Histogram(
            "recurra_call_seconds", "Unary calls.", ["method"], buckets=SECONDS, registry=registry
        )
        host, port = split(address)
        try:
            prometheus.start_http_server(port + port_offset, host, registry)
        except OSError as error:
            raise SetupError(f"cannot serve metrics on {address}: {error.strerror}") from error

    def add_gauges(self, read: Callable[[], Iterable[Metric]]) -> None:
        """Register metrics that `read` computes at each scrape, on another thread."""

        class Gauges(Collector):
            def collect(self) -> Iterable[Metric]:
                return read()

        self.registry.register(Gauges())
