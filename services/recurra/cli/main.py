"""The entry point. Commands import what they need when they run, so that starting is quick."""

import gc
import io
import os
import sys

import typer

from recurra.cli import (
    bench,
    console,
    evaluate,
    gradients,
    health,
    importing,
    jobs,
    models,
    predict,
    serve,
    stream,
    train,
    trainer,
)
from recurra.core.errors import RecurraError
from recurra.core.limits import GC_THRESHOLD

# Which extra installs each optional package, by its import name.
_EXTRA_WITH = {
    **dict.fromkeys(
        ["onnxruntime", "onnx", "regex", "sentencepiece", "sacrebleu", "jiwer", "PIL"], "cpu"
    ),
    **dict.fromkeys(["grpc_health", "grpc_reflection", "prometheus_client"], "cpu"),
    **dict.fromkeys(["torch", "onnxscript", "safetensors"], "train"),
    **dict.fromkeys(["transformers", "huggingface_hub"], "caption"),
    "matplotlib": "plot",
    "s3fs": "s3",
}

app = typer.Typer(
    help="Train recurrent networks and serve them to live streams.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train.command)
app.command("import")(importing.command)
app.command("eval")(evaluate.command)
app.command("gradients")(gradients.command)
app.command("predict")(predict.command)
app.command("stream")(stream.command)
app.command("serve")(serve.command)
app.command("trainer")(trainer.command)
app.command("console")(console.command)
app.command("health")(health.command)
app.add_typer(models.app, name="models")
app.add_typer(jobs.app, name="jobs")
app.command("bench")(bench.command)


def main() -> None:
    """Run the command line, and report an error that a user can act on without a traceback."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as exceptions
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="recurra")
    except RecurraError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename or 'system'}: {error.strerror}")
    except ModuleNotFoundError as error:
        extra = _EXTRA_WITH.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        which = "`cpu` or `gpu`" if extra == "cpu" else f"`{extra}`"
        sys.exit(
            f"error: this needs the {which} extra; in Recurra's folder, pip install '.[{extra}]'"
        )
