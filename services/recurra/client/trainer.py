"""The training service's client."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc

from recurra.api.jobs import Job, JobSpec
from recurra.client.endpoint import Endpoint
from recurra.client.retry import FIRST_TIMEOUT_S, Backoff, is_connection_loss
from recurra.core.limits import DEFAULT_TRAINER_ADDRESS
from recurra.io.files import open_bytes
from recurra.v1 import training_pb2 as pb
from recurra.v1.training_pb2_grpc import TrainingStub
from recurra.wire.jobs import read_job
from recurra.wire.tokens import TRAINING_TOKEN

_BLOCK_BYTES = 1 << 20
_RESTART_S = 120.0  # how long a watch waits for its trainer to come back


class Trainer:
    """A blocking client of the training service.

    `timeout_s` bounds each call except `upload` and `watch`. `token` and `ca`, the file of a
    certificate authority, default to RECURRA_TRAINING_TOKEN and RECURRA_TLS_CA.
    """

    def __init__(
        self,
        address: str = DEFAULT_TRAINER_ADDRESS,
        *,
        timeout_s: float | None = 60.0,
        token: str | None = None,
        ca: str | Path | None = None,
    ) -> None:
        self._endpoint, self._timeout_s = Endpoint(address, token, TRAINING_TOKEN, ca), timeout_s
        self._channel = self._endpoint.connect()
        self._stub = TrainingStub(self._channel)

    def upload(self, files: Iterable[tuple[str, str | bytes]]) -> str:
        """Upload files, each a name with its bytes, path or URL, and return the upload's id."""
        failures: list[Exception] = []

        def requests() -> Iterator[pb.UploadRequest]:
            try:
                for name, content in files:
                    blocks = _blocks(content)
                    yield pb.UploadRequest(name=name, data=next(blocks, b""))
                    yield from (pb.UploadRequest(data=block) for block in blocks)
                yield pb.UploadRequest(end=True)
            except Exception as error:
                failures.append(error)

        try:
            with self._endpoint.translating_errors():
                return self._stub.Upload(requests(), metadata=self._endpoint.metadata).upload
        finally:
            if failures:  # which is why the trainer found the upload cut short
                raise failures[0]

    def submit(self, spec: JobSpec) -> Job:
        """Queue a training job, and return it."""
        return read_job(self._call(self._stub.Submit, pb.JobSpec(**spec._asdict())))

    def jobs(self) -> list[Job]:
        """List the trainer's jobs."""
        return list(map(read_job, self._call(self._stub.ListJobs, pb.ListJobsRequest()).jobs))

    def cancel(self, job: int) -> Job:
        """Stop a job, or delete the run that a failed one has kept."""
        return read_job(self._call(self._stub.Cancel, pb.CancelRequest(id=job)))

    def retry(self, job: int) -> Job:
        """Queue a failed job again. If it had finished training, it only publishes."""
        return read_job(self._call(self._stub.Retry, pb.RetryRequest(id=job)))

    def curves(self, job: int) -> dict[str, list[tuple[float, float]]]:
        """Return a job's training curves so far: `loss`, `gradient_norm` and the dev `score`.

        Each is a list of (fraction of the job done, value).
        """
        curves = self._call(self._stub.GetCurves, pb.GetCurvesRequest(id=job)).curves
        return {name: list(zip(one.done, one.values, strict=True)) for name, one in curves.items()}

    def watch(self, job: int) -> Iterator[tuple[Job, list[str]]]:
        """Yield the job each time that it changes, with its new messages, until it is over.

        It reconnects if the trainer restarts.
        """
        seen, backoff = 0, Backoff(FIRST_TIMEOUT_S)
        while True:
            request = pb.WatchRequest(id=job, skip=seen)
            try:
                for response in self._stub.Watch(request, metadata=self._endpoint.metadata):
                    seen, backoff = seen + len(response.messages), Backoff(_RESTART_S)
                    yield read_job(response.job), response.messages[:]
                return
            except grpc.RpcError as error:
                ours = self._endpoint.error_of(error)
                if not is_connection_loss(ours, answered_before=False):
                    raise ours from None
                if (delay_s := backoff.delay_s()) is None:
                    raise ours from None
                time.sleep(delay_s)

    def close(self) -> None:
        """Close the connection. Jobs go on running."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any) -> Any:
        """Make a unary call, and raise its failure as Recurra's error."""
        with self._endpoint.translating_errors(request):
            return method(request, timeout=self._timeout_s, metadata=self._endpoint.metadata)


def _blocks(content: str | bytes) -> Iterator[bytes]:
    """Yield bytes, or the file at a path or URL, in blocks that each fit in a message."""
    if isinstance(content, bytes):
        yield from (content[at : at + _BLOCK_BYTES] for at in range(0, len(content), _BLOCK_BYTES))
        return
    with open_bytes(content) as file:
        yield from iter(partial(file.read, _BLOCK_BYTES), b"")
