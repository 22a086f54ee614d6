"""The trainer's main process: the gRPC service, its metrics, and the runner of jobs."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import closing

import uvloop
from prometheus_client.core import GaugeMetricFamily

from recurra.api.jobs import JobState
from recurra.core.errors import SetupError
from recurra.hosting.access import Access
from recurra.hosting.handlers import Handlers
from recurra.hosting.host import host
from recurra.hosting.metrics import Metrics
from recurra.training.service.handlers import SERVICE, Training
from recurra.training.service.queue import Queue
from recurra.training.service.runner import Runner
from recurra.training.service.settings import Settings
from recurra.training.service.uploads import Uploads


def run(
    settings: Settings,
    address: str,
    access: Access,
    metrics_address: str | None,
    on_ready: Callable[[], None],
) -> None:
    """Serve until SIGINT or SIGTERM. Jobs that are running then resume at the next start."""

    def gauges() -> Iterator[GaugeMetricFamily]:
        jobs = GaugeMetricFamily("recurra_jobs", "Training jobs.", None, ["state"])
        with closing(Queue(settings.queue)) as own:  # a connection belongs to one thread
            counts = own.counts()
        for state in JobState:
            jobs.add_metric([state.value], counts.get(state, 0))
        yield jobs

    settings.state.mkdir(0o700, parents=True, exist_ok=True)
    with (settings.state / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another trainer is using {settings.state}") from None
        with closing(Queue(settings.queue)) as queue:
            uploads = Uploads(settings.uploads, settings.max_upload_bytes)
            training, metrics = Training(settings, queue, uploads), None
            if metrics_address:
                (metrics := Metrics(metrics_address)).add_gauges(gauges)
            serving = host(
                [training.add_to(Handlers(SERVICE, access, metrics))],
                address,
                access,
                max_calls=1000,
                chores=[Runner(settings, queue, uploads).run_forever],
                on_ready=on_ready,
                on_stop=training.stop,
            )
            uvloop.run(serving)
