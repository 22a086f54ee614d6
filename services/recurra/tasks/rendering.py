"""The lines that `recurra predict` prints for results that several tasks give."""

from recurra.kinds.objects import json_line
from recurra.kinds.results import Result
from recurra.kinds.tensors import TENSOR_RESULTS


def verdict_line(result: Result) -> str:
    """Return the class and its probability, or an empty line for an empty input."""
    return f"{result.label}\t{result.score:.4f}\n" if result.verdicts else "\n"


def tensors_line(result: Result) -> str:
    """Return the output tensors as one line of JSON."""
    return json_line(TENSOR_RESULTS.as_object(result.items, ())) + "\n"
