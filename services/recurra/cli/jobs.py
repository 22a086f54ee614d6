"""`recurra jobs`: lists and controls a training service's jobs."""

from typing import TYPE_CHECKING, Annotated

import typer

from recurra.cli import options
from recurra.core.errors import TrainingFailed
from recurra.core.limits import DEFAULT_TRAINER_ADDRESS

if TYPE_CHECKING:
    from recurra.client.trainer import Trainer

Address = Annotated[
    str | None,
    options.option(
        "HOST:PORT",
        f"The training service's address; {DEFAULT_TRAINER_ADDRESS} if not given.",
        "--server",
    ),
]
Number = Annotated[
    int, typer.Argument(metavar="JOB", min=1, max=2**63 - 1, help="The job's number.")
]

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def command(context: typer.Context, as_json: options.Json = False, server: Address = None) -> None:
    """List a trainer's jobs, or watch, cancel or retry one."""
    context.obj = server
    if context.invoked_subcommand:
        return
    from recurra.kinds.objects import json_line

    with _trainer(context, None) as trainer:
        for job in trainer.jobs():
            outcome = job.model or " ".join(job.error.split()) or f"{job.done:.0%}"
            state = f"{job.state} (run kept)" if job.run_kept else job.state
            line = f"{job.id}  {job.task}  {job.name}  {state}  {outcome}"
            print(json_line(job._asdict()) if as_json else line)


@app.command()
def watch(context: typer.Context, job: Number, server: Address = None) -> None:
    """Show a job's progress until it is over."""
    with _trainer(context, server) as trainer:
        follow(trainer, job)


@app.command()
def cancel(context: typer.Context, job: Number, server: Address = None) -> None:
    """Stop a job, take it out of the queue, or delete a failed one's kept run."""
    with _trainer(context, server) as trainer:
        print(f"{job}  {trainer.cancel(job).state}")


@app.command()
def retry(
    context: typer.Context,
    job: Number,
    server: Address = None,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the job.")] = False,
) -> None:
    """Resume a failed job. If it had finished training, publish its model."""
    with _trainer(context, server) as trainer:
        state = trainer.retry(job).state
        if detach:
            print(f"{job}  {state}")
        else:
            follow(trainer, job)


def follow(trainer: "Trainer", number: int) -> None:
    """Show a job's progress until it is over. Then print its model, or raise why it has none."""
    from recurra.cli.progress import ProgressBar

    with ProgressBar(f"job {number}") as bar:
        state = ""
        try:
            for job, messages in trainer.watch(number):
                if job.state != state and job.state in ("queued", "running"):
                    bar.say(f"job {number} is {(state := job.state)}")
                for message in messages:
                    bar.say(message)
                bar.advanced(job.done, job.loss)
        except KeyboardInterrupt:
            bar.say(f"the job goes on; `recurra jobs cancel {number}` stops it")
            raise
    if job.run_kept:
        raise TrainingFailed(
            f"job {number} failed: {job.error}\nIts run is kept: `recurra jobs retry {number}` "
            f"goes on from there, and `recurra jobs cancel {number}` deletes it"
        )
    if not job.model:
        raise TrainingFailed(f"job {number} {job.state}: {job.error}".removesuffix(": "))
    print(job.model)


def _trainer(context: typer.Context, server: str | None) -> "Trainer":
    """Connect to the address given after the subcommand, or before it, or else the default."""
    from recurra.client.trainer import Trainer

    return Trainer(server or context.obj or DEFAULT_TRAINER_ADDRESS)
