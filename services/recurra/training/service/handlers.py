"""The handlers of `recurra.v1.Training`."""

import asyncio
import uuid
from pathlib import Path

import grpc

from recurra import tasks
from recurra.api.jobs import Job, JobSpec, JobState
from recurra.core.errors import BadInput, ServerFull, SetupError, Unavailable
from recurra.hosting.handlers import Context, Handlers
from recurra.io.files import within
from recurra.recipes.base import shipped_values
from recurra.store.store import Store, check_name
from recurra.training.plan import choose_recipe, find_base
from recurra.training.service.queue import Plan, Queue
from recurra.training.service.runs import Runs
from recurra.training.service.settings import Settings
from recurra.training.service.uploads import Uploads, check_path
from recurra.v1 import training_pb2 as pb
from recurra.wire.jobs import read_spec, write_job

SERVICE = pb.DESCRIPTOR.services_by_name["Training"].full_name
_POLL_EVERY_S = 0.2
_POLLS_PER_HEARTBEAT = 50  # a proxy would cut a watch that stayed quiet


class Training:
    """The gRPC service that takes uploads and jobs. `Runner` starts the jobs that it queues."""

    def __init__(self, settings: Settings, queue: Queue, uploads: Uploads) -> None:
        self._data, self._store = settings.data, Store(settings.store)
        self._queue, self._uploads, self._runs = queue, uploads, Runs(settings.runs)
        self._stopping = False

    def add_to(self, handlers: Handlers) -> Handlers:
        """Register the service's methods, and return `handlers`."""
        handlers.streaming("Upload", pb.UploadRequest, self._upload)
        handlers.unary("Submit", pb.JobSpec, self._submit)
        handlers.streaming("Watch", pb.WatchRequest, self._watch)
        handlers.unary("ListJobs", pb.ListJobsRequest, self._list)
        handlers.unary("Cancel", pb.CancelRequest, self._cancel)
        handlers.unary("Retry", pb.RetryRequest, self._retry)
        handlers.unary("GetCurves", pb.GetCurvesRequest, self._curves)
        return handlers

    def stop(self) -> None:
        """End the open `Watch` calls, because the trainer is shutting down."""
        self._stopping = True

    async def _upload(self, context: Context) -> None:
        with self._uploads.receiving() as (upload, partial):
            while (request := await context.read()) is not grpc.aio.EOF:
                await asyncio.to_thread(partial.add, request.name, request.data)
                if request.end:
                    break
            else:
                raise BadInput("the upload was cut short: its last message must have `end`")
            if not partial.files:
                raise BadInput("the upload has no file")
            await asyncio.to_thread(partial.close)
        await context.write(pb.UploadResponse(upload=upload).SerializeToString())

    async def _submit(self, request: pb.JobSpec) -> pb.Job:
        spec = read_spec(request)
        plan = await asyncio.to_thread(self._plan, spec)
        return write_job(self._queue.add(spec.task, spec.name, plan))

    def _plan(self, spec: JobSpec) -> Plan:
        """Resolve a submitted job, refusing any fault that shows without reading its data."""
        check_name(spec.name)
        tasks.get(spec.task)
        base = find_base(self._store, spec.task, spec.base) if spec.base else None
        values = shipped_values(spec.task, spec.recipe) if spec.recipe else None
        recipe = choose_recipe(spec.task, values, spec.overrides, base)
        root = self._uploads.folder(spec.upload) if spec.upload else self._data
        if root is None:
            raise BadInput("this trainer has no data folder, so upload the files")
        recipe_files = () if base else recipe.files.values()
        for source in spec.train, *filter(None, [spec.dev]), *recipe_files:
            _check_source(source, root)
        self._check_store(spec.name)
        return Plan(
            upload=spec.upload,
            train=spec.train,
            dev=spec.dev,
            recipe=recipe.model_dump(),
            base=base.reference if base else "",
            promote=not spec.no_promote,
            key=uuid.uuid4().hex,
        )

    def _check_store(self, name: str) -> None:
        try:
            self._store.check_writable(name)
        except (SetupError, Unavailable) as error:
            # As for an upload that the disk refuses. Unavailable would mean the trainer is down.
            raise ServerFull(str(error)) from error

    def _has_kept_run(self, job: Job) -> bool:
        """Whether the job failed and left a checkpoint that a retry can resume from."""
        return job.state == JobState.FAILED and self._runs.has_checkpoint(job.id)

    def _message(self, job: Job) -> pb.Job:
        return write_job(job._replace(run_kept=self._has_kept_run(job)))

    async def _watch(self, context: Context) -> None:
        """Stream the job's state and new messages until it is over."""
        request = await context.read()
        if request is grpc.aio.EOF:
            raise BadInput("Watch takes one request")
        sent, last, polls = request.skip, None, 0
        while not self._stopping:
            job = self._queue.get(request.id)
            messages, polls = self._queue.messages(job.id, sent), polls + 1
            if messages or job != last or polls > _POLLS_PER_HEARTBEAT:
                response = pb.WatchResponse(job=self._message(job), messages=messages)
                await context.write(response.SerializeToString())
                sent, last, polls = sent + len(messages), job, 0
            elif job.state.over:
                return
            else:
                await asyncio.sleep(_POLL_EVERY_S)
        raise Unavailable("the trainer is shutting down; the job resumes when it is back")

    async def _list(self, _: pb.ListJobsRequest) -> pb.ListJobsResponse:
        return pb.ListJobsResponse(jobs=map(self._message, self._queue.latest()))

    async def _curves(self, request: pb.GetCurvesRequest) -> pb.Curves:
        answer = pb.Curves()
        for name, done, value in self._queue.points(self._queue.get(request.id).id):
            answer.curves[name].done.append(done)
            answer.curves[name].values.append(value)
        return answer

    async def _cancel(self, request: pb.CancelRequest) -> pb.Job:
        """Cancel an unfinished job, or delete the checkpoint that a failed one left."""
        job = self._queue.get(request.id)
        if self._has_kept_run(job):
            self._runs.discard(job.id)  # first, since the disk may be too full to write the queue
            self._queue.abandon(job.id)
        else:
            self._queue.move(job.id, JobState.CANCELLED)
        job = self._queue.get(request.id)
        if job.state != JobState.CANCELLED:
            raise BadInput(f"it is too late to cancel job {job.id}, whose state is {job.state}")
        return write_job(job)

    async def _retry(self, request: pb.RetryRequest) -> pb.Job:
        job = self._queue.get(request.id)
        if job.state == JobState.FAILED:
            await asyncio.to_thread(self._check_store, job.name)
            if not self._has_kept_run(job) and (upload := self._queue.plan(job.id).upload):
                self._uploads.folder(upload)  # refuses one that has expired
        if not self._queue.retry(job.id):
            state = self._queue.get(job.id).state
            raise BadInput(f"only a failed job can be retried, and job {job.id}'s state is {state}")
        start = "its kept run" if self._runs.has_checkpoint(job.id) else "the beginning"
        self._queue.say(job.id, f"retrying from {start}, after this error: {job.error}")
        return write_job(self._queue.get(job.id))


def _check_source(source: str, root: Path) -> None:
    """Raise unless `source` names a file under `root`, or several joined by commas."""
    whole = within(root, check_path(source))
    for name in [source] if whole.is_file() else source.split(","):
        if not within(root, check_path(name)).is_file():
            raise BadInput(f"the trainer has no file {name!r}")
