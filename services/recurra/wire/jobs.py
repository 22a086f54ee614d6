"""Training jobs in protobuf."""

from operator import attrgetter
from typing import Any

from recurra.api.jobs import Job, JobSpec, JobState
from recurra.v1 import training_pb2 as pb


def write_job(job: Job) -> pb.Job:
    """Convert a job's status to its message."""
    fields: dict[str, Any] = job._asdict() | {"state": f"JOB_STATE_{job.state.name}"}
    return pb.Job(**fields)


def read_job(message: pb.Job) -> Job:
    """Convert a message to a job's status."""
    state = JobState[pb.JobState.Name(message.state).removeprefix("JOB_STATE_")]
    return Job._make(attrgetter(*Job._fields)(message))._replace(state=state)


def read_spec(message: pb.JobSpec) -> JobSpec:
    """Convert a message to the description of a job to submit."""
    spec = JobSpec._make(attrgetter(*JobSpec._fields)(message))
    return spec._replace(overrides=list(message.overrides))
