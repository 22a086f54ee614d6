"""Importing an outside ONNX model as a verified bundle, ready to publish.

A model seldom declares its batch axes, so each candidate assignment is run. The one that is kept
gives, in a batch and in the served form, what the untouched model gives each stream alone.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_STATE_BYTES
from recurra.export.compare import gap
from recurra.export.outside import reading, running
from recurra.export.outside.pairing import with_state
from recurra.export.outside.recurrences import Recurrences
from recurra.export.outside.roles import Roles, candidate_roles, check_hints
from recurra.export.outside.running import STREAMS, Chunks
from recurra.export.outside.wrapping import wrap
from recurra.kinds.signature import FREE, TASK, Hints, Port, Signature
from recurra.runtime.device import Device
from recurra.runtime.loader import has_int8
from recurra.runtime.optimize.convolutions import as_products
from recurra.runtime.optimize.recurrent import optimize
from recurra.runtime.session import Array, Graph
from recurra.store.manifest import Bundle, Manifest, checksum

_TOLERANCE = {"float16": 1e-2}  # and 1e-4 for the rest
INT8_MAX_ERROR = 0.01


class _Trial(NamedTuple):
    """A candidate assignment of batch axes that runs, with each stream's outputs when alone."""

    roles: Roles
    chunks: Chunks
    alone: list[list[dict[str, Array]]]  # by stream, and then by step


def import_model(
    model: onnx.ModelProto,
    hints: Hints,
    report: Callable[[str], object],
    sample: Mapping[str, Array] | None = None,
    int8_max_error: float = INT8_MAX_ERROR,
) -> Bundle:
    """Find the model's state and batch axes, wrap it for serving, and verify the result.

    Findings are passed to `report`, a line each. With a `sample` of real chunks, int8 is turned on
    if its error there is within `int8_max_error`.
    """
    try:
        original = Graph(model, Device())
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot load the model: {_cause(error)}") from error
    check_hints(*reading.declared(model), hints)
    model, hints = with_state(model, hints, report)
    if hints.exposed:
        original = Graph(model, Device())
    inner, failures, first = reading.relaxed(model), list[str](), None
    relaxed = Graph(inner, Device())
    for roles in candidate_roles(*reading.declared(model), hints):
        if (trial := _try_alone(original, roles, sample or {}, failures)) is None:
            continue
        first = first or trial
        with suppress(Exception):
            ports = _batched_ports(relaxed, trial)
            if _matches_original(wrapped := wrap(inner, roles, ports), trial, ports, STREAMS):
                batched = True
                break
    else:
        if first is None:
            raise BadInput(
                f"the model does not run: {failures[0]}; --shape, --constant or --sample may help"
            )
        trial, ports, batched = first, _single_ports(first), False
        if not _matches_original(wrapped := wrap(inner, first.roles, ports), first, ports, 1):
            raise BadInput("the model does not give the same answer twice, so it cannot be checked")
        report("in a batch the model does not answer as it does alone, so it is served unbatched")

    roles = trial.roles
    if hints.exposed:
        _check_against_whole(inner, relaxed, trial, report)
    signature = Signature(
        inputs=roles.sent,
        outputs=[_as_declared(port, roles) for port in ports[: len(roles.outputs)]],
        state=roles.pairs,
        stateful=roles.stateful,
        batched=batched,
        sample_shapes=[one.shape[2:] for one in trial.chunks],
    )
    int8 = False
    if sample:
        int8 = _int8_holds(as_products(wrapped), roles, signature, sample, int8_max_error, report)
    report(f"takes {', '.join(map(str, signature.inputs))}")
    report(f"gives {', '.join(map(str, signature.outputs))}")
    if (size := _state_bytes(wrapped)) > MAX_STATE_BYTES:
        report(
            f"its streams cannot be resumed: each has {size:,} bytes of state, and the limit for "
            f"a checkpoint is {MAX_STATE_BYTES:,}; open them with resume_timeout_s=0"
        )
    files = {"step.onnx": wrapped.SerializeToString()}
    checksums = {name: checksum(data) for name, data in files.items()}
    recipe = signature.model_dump(mode="json")
    return Bundle(Manifest(task=TASK, recipe=recipe, int8=int8, files=checksums), files)


def _state_bytes(wrapped: onnx.ModelProto) -> int:
    """Return the size of one stream's row of float32 state."""
    state = reading.declared(wrapped)[0].get("state")
    return 4 * state.shape[1] if state and state.shape else 0


def _cause(error: Exception) -> str:
    """Return an ONNX Runtime error's message on one short line, without its preamble."""
    return " ".join(str(error).rpartition("Status Message: ")[2].split())[:400]


def _try_alone(
    graph: Graph, roles: Roles, sample: Mapping[str, Array], failures: list[str]
) -> _Trial | None:
    """Run each trial stream alone. If no chunks run, add why to `failures` and return None."""
    try:
        for chunks in running.trial_chunks(roles, sample):
            try:
                streams = ([one[:, n : n + 1] for one in chunks] for n in range(STREAMS))
                alone = [running.run_original(graph, roles, stream) for stream in streams]
                return _Trial(roles, chunks, alone)
            except Exception as error:
                failures.append(_cause(error))
        failures.append("its inputs are too large to try")
    except BadInput as error:
        failures.append(str(error))
    return None


def _port(name: str, value: Array, axis: int | None) -> Port:
    """Describe one stream's part of an output, given its value and its batch axis."""
    shape = tuple(size for at, size in enumerate(value.shape) if at != axis)
    return Port(name=name, dtype=value.dtype.name, shape=shape, batch_axis=axis)


def _batched_ports(graph: Graph, trial: _Trial) -> list[Port]:
    """Describe the outputs for batching. Raise unless just one axis of each grows with it."""
    roles, ports = trial.roles, []
    if any(port.batch_axis is None for port in (*roles.sent, *roles.state, *roles.controls)):
        raise ValueError("an input has no batch axis")
    together = running.run_original(graph, roles, [one[:1] for one in trial.chunks])[0]
    for name, value in trial.alone[0][0].items():
        (axis,) = np.flatnonzero(np.array(value.shape) != together[name].shape).tolist()
        ports.append(_port(name, value, axis))
    return ports


def _single_ports(trial: _Trial) -> list[Port]:
    """Describe the outputs for unbatched serving.

    Without a hint, an output's batch axis is taken to be that of its state, or of the first input.
    """
    roles, ports = trial.roles, []
    like = {roles.pairs[port.name]: port for port in roles.state}
    for name, value in trial.alone[0][0].items():
        axis = roles.hints.batch_axes.get(name, like.get(name, roles.sent[0]).batch_axis)
        single = axis is not None and value.shape[axis : axis + 1] == (1,)
        ports.append(_port(name, value, axis if single else None))
    return ports


def _matches_original(model: onnx.ModelProto, trial: _Trial, ports: list[Port], batch: int) -> bool:
    """Return whether the wrapped model, `batch` streams at a time, gives the trial's outputs."""
    graph = Graph(as_products(model), Device())
    for first in range(0, STREAMS, batch):
        chunks = [one[:, first : first + batch] for one in trial.chunks]
        for port, got in zip(ports, running.run_wrapped(graph, trial.roles, chunks), strict=False):
            streams = trial.alone[first : first + batch]
            wanted = [[step[port.name].reshape(port.shape) for step in steps] for steps in streams]
            if not _close(got, np.array(wanted).swapaxes(0, 1)):
                return False
    return True


def _close(got: Array, wanted: Array) -> bool:
    return gap(*map(np.nan_to_num, (got, wanted))) <= _TOLERANCE.get(wanted.dtype.name, 1e-4)


def _check_against_whole(
    model: onnx.ModelProto, graph: Graph, trial: _Trial, report: Callable[[str], object]
) -> None:
    """Refuse a model whose exposed state does not make a stream equal to the whole sequence."""
    steps, wholes = trial.alone[0], []
    for chunks in running.joined_chunks([one[:, :1] for one in trial.chunks]):
        with suppress(Exception):  # that axis is not time, or the model fixes its length
            wholes += running.run_original(graph, trial.roles, chunks)
    for whole in wholes:
        if all(_continues([step[name] for step in steps], whole[name]) for name in whole):
            return
    if wholes or not all(slot.forward for slot in Recurrences(model.graph, ()).slots):
        raise BadInput(
            "even with its recurrent state kept, a stream would not equal the whole sequence: the "
            "model also looks across time in another way, such as a backward layer, a convolution "
            "or pooling. For a convolution over its input, --context may help. Otherwise export it "
            "with all of its state as inputs and outputs, or add --state none"
        )
    report("the model does not run on joined chunks, so a stream was not checked against the whole")


def _continues(parts: list[Array], whole: Array) -> bool:
    """Return whether a whole sequence's output is the chunks' outputs joined, or the last one."""
    grown = [axis for axis, size in enumerate(whole.shape) if (size,) != parts[0].shape[axis:][:1]]
    if whole.ndim != parts[0].ndim or len(grown) > 1:
        return False
    return _close(np.concatenate(parts, grown[0]) if grown else parts[-1], whole)


def _as_declared(port: Port, roles: Roles) -> Port:
    """Free the axes of an output that the model declares dynamic, if any input has a free axis."""
    (one,) = [one for one in roles.outputs if one.name == port.name]
    if not any(FREE in sent.shape for sent in roles.sent):
        return port
    sizes = [size for at, size in enumerate(one.shape or ()) if at != port.batch_axis]
    known = len(sizes) == len(port.shape)
    return port.model_copy(update={"shape": tuple(sizes) if known else (FREE,) * len(port.shape)})


def _int8_holds(
    model: onnx.ModelProto,
    roles: Roles,
    signature: Signature,
    sample: Mapping[str, Array],
    max_error: float,
    report: Callable[[str], object],
) -> bool:
    """Return whether int8 stays within `max_error` on the sample. Also set `signature.one_step`."""
    chunks = running.sample_chunks(roles, sample)
    wanted = running.run_wrapped(Graph(model, Device()), roles, chunks)

    def error(tuned: onnx.ModelProto) -> float:
        got = running.run_wrapped(Graph(tuned, Device()), roles, chunks)
        return float(np.max(list(map(gap, got, wanted))))

    with suppress(Exception):  # its recurrent nodes take several steps
        fixed = not any(FREE in port.shape for port in roles.sent)
        signature.one_step = fixed and error(optimize(model, one_step=True, int8=False)) <= 1e-4
    with suppress(Exception):
        if has_int8((small := optimize(model, one_step=signature.one_step, int8=True)).graph):
            holds = (found := error(small)) <= max_error
            report(
                f"on the sample, int8 errs by {found:.2g}; serving {'int8' if holds else 'float'}"
            )
            return holds
    report("no part of the model can be int8; serving float")
    return False
