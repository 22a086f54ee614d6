"""The inference service's Prometheus metrics. `docs/deployment.md` lists them."""

from collections.abc import Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from recurra.core.errors import RecurraError
from recurra.engine.streams import Model
from recurra.hosting.metrics import SECONDS, Metrics
from recurra.inference.driver import Driver
from recurra.wire.status import status_of

_HISTOGRAMS = (
    ("recurra_batch_streams", "Streams in a batch.", (1, 2, 4, 8, 16, 32, 64, 128)),
    ("recurra_queue_seconds", "The wait of a batch's oldest input.", SECONDS),
    ("recurra_latency_seconds", "That wait, and the batch's run.", SECONDS),
)


class InferenceMetrics(Metrics):
    """One worker's metrics. It implements the engine's `Observer`."""

    def __init__(self, address: str, worker: int, driver: Driver) -> None:
        super().__init__(address, worker)
        self._driver, registry = driver, self.registry

        self._histograms = [
            Histogram(name, meaning, ["model"], buckets=buckets, registry=registry)
            for name, meaning, buckets in _HISTOGRAMS
        ]
        self._by_name: dict[str, list[Histogram]] = {}
        self._resumes = Counter("recurra_resumes", "Streams resumed.", registry=registry)
        self.add_gauges(self._gauges)

    def ran(self, model: Model, streams: int, queued_s: float, ran_s: float) -> None:
        name = model.info.name
        if name not in self._by_name:
            self._by_name[name] = [histogram.labels(name) for histogram in self._histograms]
        sizes, waits, latencies = self._by_name[name]
        sizes.observe(streams)
        waits.observe(queued_s)
        latencies.observe(queued_s + ran_s)

    def failed(self, error: RecurraError) -> None:
        self.errors.labels(status_of(error)[0].name).inc()

    def resumed(self) -> None:
        self._resumes.inc()

    def _gauges(self) -> Iterator[GaugeMetricFamily]:
        """Read the current counts of streams and calls, for a scrape."""
        engine = self._driver.engine
        yield GaugeMetricFamily("recurra_streams", "Open streams.", engine.stream_permits.taken)
        yield GaugeMetricFamily("recurra_calls", "Open calls.", len(engine.calls))
        labels = ["model", "version", "device", "precision"]
        models = GaugeMetricFamily(
            "recurra_model_streams", "Streams and Predict inputs of a loaded version.", None, labels
        )
        for model in self._driver.catalog.models():
            info = model.info
            values = [info.name, str(info.version), info.device, info.precision]
            models.add_metric(values, model.arena.in_use)
        yield models
